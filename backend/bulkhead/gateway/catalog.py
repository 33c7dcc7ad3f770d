"""Which Bulkhead models the servers have, and the state of each.

Triton's repository index is among the calls that `serve` restricts, so names come from its statistics.
Those leave out a model that has unloaded itself, which is why a name, once seen, is kept.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc
from msgspec import structs
from tritonclient.grpc import service_pb2

from bulkhead.client import AsyncClient
from bulkhead.client.cards import PROBE_TIMEOUT_S, ModelCard
from bulkhead.client.replicas import Replica
from bulkhead.client.wire import transport_error
from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.gateway.api_errors import ApiError
from bulkhead.values import show

_CACHE_S = 0.2
_STRAGGLER_S = 0.3
"""Once one server has answered, the others have this long. A frozen one must not hold up the rest."""


@dataclass(frozen=True, slots=True)
class ServedModel:
    model: str
    adapter: str | None = None

    @property
    def id(self) -> str:
        return self.model if self.adapter is None else f"{self.model}:{self.adapter}"


@dataclass(frozen=True, slots=True)
class _Discovery:
    task: asyncio.Task[BulkheadError | None]
    started: float


class Catalog:
    def __init__(self, client: AsyncClient, only: Sequence[str]) -> None:
        """With no names in `only`, it lists every Bulkhead model that it discovers."""
        self._monitor, self._table = client.monitor, client.monitor.table
        # Even a request that is not resumed must not wait for a dead stub.
        self._table.always_probe()
        self._models, self._discovers = set(only), not only
        self._discoveries: dict[str, _Discovery] = {}

    async def names(self) -> list[str]:
        """Raises only if no server has ever shown a model, and none can be asked."""
        if self._discovers and (error := await self._discover()) and not self._models:
            raise Unavailable(error.reason)
        return sorted(self._models)

    async def describe(self, model: str) -> ModelCard:
        """The card of all its replicas together: it serves if one of them does."""
        replicas = await self._probe(model, _STRAGGLER_S)
        return _joined([self._table.card(replica) for replica in replicas])

    async def describe_all(self) -> dict[str, ModelCard]:
        names = await self.names()
        return dict(zip(names, await asyncio.gather(*map(self.describe, names)), strict=True))

    def replica_states(self, model: str) -> dict[str, str]:
        """By address, as of the last `describe`."""
        replicas = self._table.replicas(model) if model in self._models else []
        return {replica.address: self._table.card(replica).state for replica in replicas}

    async def describe_serving(self, model: str) -> ModelCard:
        card = await self.describe(model)
        if not card.is_serving:
            raise Unavailable(f"the model {show(model)} is {card.state}: {card.reason}")
        return card

    async def card_for_request(self, model: str) -> ModelCard:
        """A model that is slow to describe itself may still serve. If not, the request gets the reason."""
        replicas = await self._probe(model, 0.0)
        cards = [replica.card for replica in replicas if self._table.is_healthy(replica)]
        cards = cards or [replica.described for replica in replicas if replica.described]
        return _joined(cards) if cards else await self.describe_serving(model)

    async def find(self, name: str) -> ServedModel:
        """A model that has been seen before costs no call."""
        model, colon, adapter = name.partition(":")
        if name not in self._models and model not in self._models:
            await self.names()
        if name in self._models:
            return ServedModel(name)
        known = sorted(self._models)
        if colon and model in self._models:
            if adapter in (await self.card_for_request(model)).adapters:
                return ServedModel(model, adapter)
            adapters = (await self.describe_serving(model)).adapters
            if adapter in adapters:
                return ServedModel(model, adapter)
            known = [model, *(ServedModel(model, each).id for each in adapters)]
        listed = ", ".join(map(show, known[:10])) or "none"
        raise ApiError(
            404, "model_not_found", f"there is no model {show(name)}; this server has {listed}", "model"
        )

    async def _resolve_names(self) -> None:
        self._table.are_names_known_since(time.monotonic())
        self._monitor.keep_ticking()
        while not self._table.has_addresses:
            await self._monitor.changed()

    async def _probe(self, model: str, straggler_s: float) -> list[Replica]:
        """Its replicas, once their cards are at most `_CACHE_S` old or one of them is known to serve."""
        await self._resolve_names()
        table, since = self._table, time.monotonic() - _CACHE_S
        while True:
            replicas, now = table.replicas(model), time.monotonic()
            late = [replica for replica in replicas if not table.is_reported_since(replica, since)]
            served = any(table.is_healthy(replica) for replica in replicas if replica not in late)
            if all(
                replica.probing
                and now - replica.asked_at >= straggler_s
                and (served or table.is_silent(replica))
                for replica in late
            ):
                return replicas
            await self._monitor.changed()

    async def _discover(self) -> BulkheadError | None:
        """Callers share one call to each server, and its result for `_CACHE_S`."""
        await self._resolve_names()
        known, self._discoveries, now = self._discoveries, {}, time.monotonic()
        for address in self._table.addresses:
            last = known.get(address)
            if last is None or (last.task.done() and now > last.started + _CACHE_S):
                last = _Discovery(asyncio.create_task(self._discover_at(address)), now)
            self._discoveries[address] = last
        discoveries = list(self._discoveries.values())
        while running := [each for each in discoveries if not each.task.done()]:
            timeout_s = None
            if any(each.task.done() and each.task.result() is None for each in discoveries):
                timeout_s = max(each.started for each in running) + _STRAGGLER_S - time.monotonic()
                if timeout_s <= 0:
                    return None
            tasks = [each.task for each in running]
            await asyncio.wait(tasks, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        errors = [each.task.result() for each in discoveries]
        return errors[0] if all(errors) else None

    async def _discover_at(self, address: str) -> BulkheadError | None:
        connection = self._monitor.connection(address)
        try:
            request = service_pb2.ModelStatisticsRequest()
            statistics = await connection.triton.ModelStatistics(request, timeout=PROBE_TIMEOUT_S)
            for name in {entry.name for entry in statistics.model_stats} - self._models:
                metadata = await connection.metadata(name, PROBE_TIMEOUT_S)
                if {"describe", "messages"} <= {tensor.name for tensor in metadata.inputs}:
                    self._models.add(name)
        except grpc.RpcError as error:
            return transport_error(error, address)
        except asyncio.CancelledError:
            # Its address has left the name, and its channel was closed.
            return Unavailable(f"{address} is no longer a replica")
        return None


def _joined(cards: list[ModelCard]) -> ModelCard:
    best = max(cards, key=lambda card: (card.state == "ready", card.is_serving, card.state != "unreachable"))
    serving = [card for card in cards if card.is_serving]
    if len(serving) < 2:
        return best
    adapters = list(dict.fromkeys(adapter for card in serving for adapter in card.adapters))
    # During an upgrade, a request may go to either version.
    outputs = best.outputs.intersection(*(card.outputs for card in serving))
    return structs.replace(best, adapters=adapters, outputs=outputs)
