"""The servers that a client knows, and what probes have shown of each model on them.

It does no I/O and reads no clock. A client starts the probes and lookups that are due, and reports back.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from bulkhead import values
from bulkhead.client.addresses import is_name
from bulkhead.client.cards import ModelCard, card_for
from bulkhead.client.failures import Failure, failure_of
from bulkhead.errors import BulkheadError, DeadlineExceeded, InvalidArgument, Unavailable

TICK_S = 0.2
"""While a model has open requests, each of its replicas is probed this often."""
LOOKUP_S = 3.0
RESUME_TIMEOUT_S = 300.0
SILENCE_TIMEOUT_S = 5.0
_SAME_START_S = 1.0
"""A model takes longer to load, so cards whose uptimes agree this closely are of one copy."""
_NO_ANSWER = card_for(DeadlineExceeded(""))


class OpenRequest(Protocol):
    def review(self, now: float) -> None: ...

    def cancel(self) -> None: ...


@dataclass(eq=False, slots=True)
class Replica:
    """One model on one server."""

    address: str
    model: str
    listed: bool = True
    """False once its name no longer has this address. It gets no new requests, but may still stream."""
    card: ModelCard = field(default_factory=lambda: _NO_ANSWER)
    """From the last probe that did not time out, as is `error`."""
    error: BulkheadError | None = None
    described: ModelCard | None = None
    """The last card that the model itself gave."""
    started_after: float = -math.inf
    """The copy that answered last began to serve no earlier than this."""
    requests: set[OpenRequest] = field(default_factory=set)
    used_at: float = -math.inf
    silent_s: float = 0.0
    """How long it has left probes unanswered and sent no response, not counting the client's own pauses."""
    probing: bool = False
    wanted: bool = False
    """Someone waits for its next probe."""
    asked_at: float = -math.inf
    """When the last probe was sent."""
    known_at: float = -math.inf
    """When the last probe that has ended was sent."""
    reported_at: float = -math.inf

    def with_known_tensors(self, card: ModelCard, now: float) -> ModelCard | None:
        """A copy's tensors never change. None if this card, just read, may be of a new copy."""
        known, uptime_s = self.described, card.uptime_s
        if not known or uptime_s is None or abs(now - uptime_s - self.started_after) > _SAME_START_S:
            return None
        card.inputs, card.outputs = known.inputs, known.outputs
        return card

    def refusal(self) -> BulkheadError:
        """Why it takes no request."""
        reason = f"the model {values.show(self.model)} at {self.address} is {self.card.state}"
        return type(self.error)(self.error.reason) if self.error else Unavailable(reason)


class ReplicaTable:
    def __init__(
        self,
        address: str | Sequence[str],
        resume: bool = True,
        resume_timeout_s: float = RESUME_TIMEOUT_S,
        silence_timeout_s: float = SILENCE_TIMEOUT_S,
    ) -> None:
        self.targets = [address] if isinstance(address, str) else list(dict.fromkeys(address))
        if not self.targets:
            raise InvalidArgument("address is empty; give at least one HOST:PORT")
        self.resume = resume
        self.resume_timeout_s = values.number(0, 1e9)("resume_timeout_s", resume_timeout_s)
        self.silence_timeout_s = values.number(0, 1e9, above=True)("silence_timeout_s", silence_timeout_s)
        self.names = list(filter(is_name, self.targets))
        self.probes = resume or len(self.targets) > 1 or bool(self.names)
        """If false, requests are simply sent to the one server."""
        self.closed = False
        self.open: defaultdict[str, set[OpenRequest]] = defaultdict(set)
        """By model, with those that wait for a replica."""
        self._found = {target: [target] for target in self.targets}
        self._replicas: dict[str, dict[str, Replica]] = {}
        self._looking_up = self._lookup_wanted = False
        self._looked_up_at = self._ticked_at = -math.inf

    def always_probe(self) -> None:
        self.probes = True

    def limit_resume_timeout(self, timeout_s: float) -> None:
        """It holds for open requests too."""
        self.resume_timeout_s = min(self.resume_timeout_s, timeout_s)

    @property
    def addresses(self) -> list[str]:
        return list(dict.fromkeys(address for found in self._found.values() for address in found))

    @property
    def addresses_in_use(self) -> set[str]:
        return {*self.addresses, *(address for replicas in self._replicas.values() for address in replicas)}

    @property
    def is_busy(self) -> bool:
        """Whether it needs ticks. An idle client sends nothing."""
        replicas = (each for of_model in self._replicas.values() for each in of_model.values())
        pending = self._lookup_wanted or any(each.probing or each.wanted for each in replicas)
        return not self.closed and (pending or any(self.open.values()))

    def replicas(self, model: str) -> list[Replica]:
        if model not in self._replicas:
            self._replicas[model] = {address: Replica(address, model) for address in self.addresses}
        return [replica for replica in self._replicas[model].values() if replica.listed]

    def is_silent(self, replica: Replica) -> bool:
        return replica.silent_s >= self.silence_timeout_s

    def is_healthy(self, replica: Replica) -> bool:
        return replica.card.is_serving and not self.is_silent(replica)

    def is_untold(self, replica: Replica) -> bool:
        """Whether probes cannot tell: it is slow to answer, or its configuration forbids them."""
        refused = replica.error is not None and failure_of(replica.error) is Failure.FINAL
        return refused or self.card(replica).state == "unresponsive"

    def card(self, replica: Replica) -> ModelCard:
        return _NO_ANSWER if self.is_silent(replica) else replica.card

    def is_known_since(self, replica: Replica, since: float) -> bool:
        """Whether a probe sent since then has ended. If not, one becomes due."""
        replica.wanted |= replica.asked_at < since
        return replica.known_at >= since

    def is_reported_since(self, replica: Replica, since: float) -> bool:
        """Whether a probe has ended since then, whenever it was sent. If not, one runs or becomes due."""
        reported = replica.reported_at >= since
        replica.wanted |= not (reported or replica.probing)
        return reported

    def are_names_known_since(self, since: float) -> bool:
        """The same for the addresses of names, which stay good for `LOOKUP_S`."""
        known = not self.names or self._looked_up_at >= since - LOOKUP_S
        self._lookup_wanted |= not (known or self._looking_up)
        return known

    @property
    def has_addresses(self) -> bool:
        """False until the first lookup has ended."""
        return not self.names or self._looked_up_at > -math.inf

    def tick(self, now: float) -> None:
        # A longer gap means that this process was paused, and answers may be waiting to be read.
        elapsed_s, self._ticked_at = min(now - self._ticked_at, 2 * TICK_S), now
        for model, replicas in self._replicas.items():
            for replica in list(replicas.values()):
                if replica.probing:
                    replica.silent_s += min(elapsed_s, now - replica.asked_at)
                    if self.is_silent(replica):
                        _review(replica, now)
                elif not (replica.listed or replica.requests):
                    del replicas[replica.address]
                elif self.open[model]:
                    replica.wanted = True
        if any(self.open.values()):
            self.are_names_known_since(now)

    def start_probes(self, now: float) -> list[Replica]:
        """Those to probe now. Each must get a `report`."""
        replicas = (each for of_model in self._replicas.values() for each in of_model.values())
        due = [replica for replica in replicas if replica.wanted and not replica.probing]
        for replica in due:
            replica.probing, replica.wanted, replica.asked_at = True, False, now
        return due

    def report(self, replica: Replica, result: ModelCard | BulkheadError, now: float) -> None:
        replica.probing, replica.known_at, replica.reported_at = False, replica.asked_at, now
        if isinstance(result, DeadlineExceeded):
            return
        replica.silent_s = 0.0
        if isinstance(result, BulkheadError):
            replica.card, replica.error = card_for(result), result
        else:
            replica.card, replica.described, replica.error = result, result, None
            if result.uptime_s is not None:
                replica.started_after = replica.asked_at - result.uptime_s
        _review(replica, now)

    def start_lookup(self) -> bool:
        """Whether to resolve `names` now. That must end in `report_lookup`."""
        due, self._lookup_wanted = self._lookup_wanted, False
        self._looking_up |= due
        return due

    def report_lookup(self, found: Mapping[str, list[str]], now: float) -> None:
        """A name with no address keeps its last ones, since DNS may be down while the servers are not."""
        self._looking_up, self._looked_up_at = False, now
        self._found |= {name: addresses for name, addresses in found.items() if addresses}
        addresses = self.addresses
        for model, replicas in self._replicas.items():
            replicas |= {each: Replica(each, model) for each in addresses if each not in replicas}
            for replica in replicas.values():
                replica.listed = replica.address in addresses

    def close(self) -> None:
        self.closed = True
        for request in [each for requests in self.open.values() for each in requests]:
            request.cancel()


def _review(replica: Replica, now: float) -> None:
    for request in list(replica.requests):
        request.review(now)
