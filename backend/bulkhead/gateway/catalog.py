"""Which Bulkhead models the server has, and the state of each.

Triton's repository index is among the calls that `serve` restricts, so names come from its statistics.
Those leave out a model that has unloaded itself, which is why a name, once seen, is kept.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.client import AsyncClient
from bulkhead.client.wire import read_chunk, streaming_method, transport_error
from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.gateway.api_errors import ApiError, is_stub_dead, is_unloaded
from bulkhead.settings.generation import SamplingDefaults
from bulkhead.values import show

ANSWER_TIMEOUT_S = 5.0
LOST_AFTER_S = 30.0
_CACHE_S = 0.2

T = TypeVar("T")


class ModelCard(msgspec.Struct):
    state: str
    """The engine's; or `unavailable`, `unloaded`, `dead`, `unresponsive` or `unreachable`."""
    max_model_len: int = 0
    adapters: list[str] = []
    tool_format: str | None = None
    reason: str = ""
    special_markers: dict[str, int] = {}
    chat: ChatTraits = ChatTraits()
    sampling_defaults: SamplingDefaults = msgspec.field(default_factory=SamplingDefaults)
    tasks: list[str] = msgspec.field(default_factory=lambda: ["generate", "embed"])
    labels: list[str] = []
    max_images: int = 0
    outputs: frozenset[str] = frozenset()
    """From Triton's metadata. An older server has fewer, as may a `config.pbtxt` that is not completed."""

    def offered(self, *outputs: str) -> list[str]:
        return [name for name in outputs if name in self.outputs]

    @property
    def is_serving(self) -> bool:
        """True during a recovery too, as requests then only wait."""
        return self.state in ("ready", "recovering")


@dataclass(frozen=True, slots=True)
class ServedModel:
    model: str
    adapter: str | None = None

    @property
    def id(self) -> str:
        return self.model if self.adapter is None else f"{self.model}:{self.adapter}"


class _CachedQuery(Generic[T]):
    """Callers share one call to the server, and its result for `_CACHE_S`."""

    def __init__(self, fetch: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._fetch = fetch
        self._task: asyncio.Task[T] | None = None
        self._fetched_at = 0.0

    async def get(self) -> T:
        if self._task is None or (self._task.done() and time.monotonic() > self._fetched_at + _CACHE_S):
            self._task, self._fetched_at = asyncio.create_task(self._fetch()), time.monotonic()
        return await asyncio.shield(self._task)


class Catalog:
    def __init__(self, client: AsyncClient, only: Sequence[str]) -> None:
        """With no names in `only`, it lists every Bulkhead model that it discovers."""
        self._client = client
        self._triton = service_pb2_grpc.GRPCInferenceServiceStub(client.channel)
        self._infer = streaming_method(client.channel)
        self._models = {name: _CachedQuery(partial(self._describe, name)) for name in only}
        self._discovery = None if only else _CachedQuery(self._discover_models)
        self._unresponsive_since: dict[str, float] = {}
        self._last_described: dict[str, ModelCard] = {}

    async def names(self) -> list[str]:
        """Raises only if the server has never shown a model and cannot be asked."""
        if self._discovery and (error := await self._discovery.get()) and not self._models:
            raise Unavailable(error.reason)
        return sorted(self._models)

    async def describe(self, model: str) -> ModelCard:
        return await self._models[model].get()

    async def describe_all(self) -> dict[str, ModelCard]:
        names = await self.names()
        return dict(zip(names, await asyncio.gather(*map(self.describe, names)), strict=True))

    async def describe_serving(self, model: str) -> ModelCard:
        card = await self.describe(model)
        if not card.is_serving:
            raise Unavailable(f"the model {show(model)} is {card.state}: {card.reason}")
        return card

    async def card_for_request(self, model: str) -> ModelCard:
        """A model that is slow to describe itself may still serve. If not, the request gets the reason."""
        await self.describe(model)
        return self._last_described.get(model) or await self.describe_serving(model)

    async def find(self, name: str) -> ServedModel:
        """A model that has been seen before costs no call."""
        model, colon, adapter = name.partition(":")
        if name not in self._models and model not in self._models:
            await self.names()
        if name in self._models:
            return ServedModel(name)
        known = sorted(self._models)
        if colon and model in self._models:
            adapters = (await self.describe_serving(model)).adapters
            if adapter in adapters:
                return ServedModel(model, adapter)
            known = [model, *(ServedModel(model, each).id for each in adapters)]
        listed = ", ".join(map(show, known[:10])) or "none"
        raise ApiError(
            404, "model_not_found", f"there is no model {show(name)}; this server has {listed}", "model"
        )

    async def is_lost(self, model: str) -> bool:
        """Whether its stub has died. Triton leaves such a model's streams open for ever."""
        card = await self.describe(model)
        unresponsive_s = time.monotonic() - self._unresponsive_since.get(model, time.monotonic())
        return unresponsive_s > LOST_AFTER_S or card.state == "dead"

    async def _discover_models(self) -> BulkheadError | None:
        try:
            statistics = await self._triton.ModelStatistics(
                service_pb2.ModelStatisticsRequest(), timeout=ANSWER_TIMEOUT_S
            )
            for name in {entry.name for entry in statistics.model_stats} - self._models.keys():
                metadata = await self._triton.ModelMetadata(
                    service_pb2.ModelMetadataRequest(name=name), timeout=ANSWER_TIMEOUT_S
                )
                if {"describe", "messages"} <= {tensor.name for tensor in metadata.inputs}:
                    self._models[name] = _CachedQuery(partial(self._describe, name))
        except grpc.RpcError as error:
            return transport_error(error, self._client.address)
        return None

    async def _describe(self, model: str) -> ModelCard:
        message = service_pb2.ModelInferRequest(model_name=model, raw_input_contents=[b"\1"])
        message.inputs.add(name="describe", datatype="BOOL", shape=[1])
        unresponsive_since = self._unresponsive_since.get(model, time.monotonic())
        call = self._infer(message, timeout=ANSWER_TIMEOUT_S)
        try:
            (response,) = [response async for response in call]
            if response.error_message:
                read_chunk(response)
            # A string tensor starts with its length.
            found = msgspec.json.decode(response.infer_response.raw_output_contents[0][4:], type=ModelCard)
            metadata = await self._triton.ModelMetadata(
                service_pb2.ModelMetadataRequest(name=model), timeout=ANSWER_TIMEOUT_S
            )
            found.outputs = frozenset(tensor.name for tensor in metadata.outputs)
            self._last_described[model] = found
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._unresponsive_since[model] = unresponsive_since
                return ModelCard("unresponsive", reason=f"it did not answer in {ANSWER_TIMEOUT_S:g} s")
            found = ModelCard("unreachable", reason=transport_error(error, self._client.address).reason)
        except BulkheadError as error:
            state = "unloaded" if is_unloaded(error) else "dead" if is_stub_dead(error) else "unavailable"
            found = ModelCard(state, reason=error.reason)
        except (ValueError, IndexError):
            found = ModelCard("unavailable", reason="its answer is not that of a Bulkhead model")
        self._unresponsive_since.pop(model, None)
        return found
