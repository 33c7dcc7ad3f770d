"""One request's way over the replicas: where it goes, when it moves, and when it is given up.

It does no I/O and reads no clock. A client sends each attempt, and reports its responses and its error.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from bulkhead import limits
from bulkhead.client.answer import Chunk
from bulkhead.client.failures import Failure, failure_of
from bulkhead.client.replicas import TICK_S, Replica, ReplicaTable
from bulkhead.client.request import Request, resume_inputs
from bulkhead.client.routing import choose, conversation_key
from bulkhead.client.wire import Payload
from bulkhead.errors import BulkheadError, Cancelled, DeadlineExceeded, Unavailable
from bulkhead.resume import ResumeRecord
from bulkhead.values import show

log = logging.getLogger("bulkhead")

MAX_CRASHES = 8
MAX_CRASHES_WITHOUT_TOKEN = 3
MAX_ATTEMPTS_WITHOUT_TOKEN = 5
_BYTES_PER_ID = 8
_QUIET_S = 1.0
"""A stream that is being served has a response more often than this."""
_NOTICE_S = 1.0
"""A server that ends its streams sooner after it began to stop was interrupted, as by Ctrl-C."""


@dataclass(slots=True)
class Attempt:
    replica: Replica
    payload: Payload
    timeout_s: float
    sent_at: float
    heard_at: float
    tokens_before: int
    resumable: bool
    cancel: Callable[[], object] = lambda: None
    """The client sets it once the call exists."""
    verdict: tuple[Failure, BulkheadError] | None = None
    """Why it was cancelled, if that was to leave its replica."""
    given_up: bool = False
    """It has used up the time that a request may wait for a server."""
    stopping_since: float = math.inf


class Failover:
    def __init__(
        self, table: ReplicaTable, request: Request, model: str, timeout_s: float, now: float
    ) -> None:
        self._table, self._request, self._model = table, request, request.model or model
        self._message = request.message(model)
        self._arrived_at, self._timeout_s = now, timeout_s
        self._attempt: Attempt | None = None
        self._cancelled = False
        # What has been delivered.
        self._record = ResumeRecord()
        self._last: Chunk | None = None
        self._fingerprint = ""
        self._shows_ids = "token_ids" in request.returns
        # What has gone wrong.
        self._error: BulkheadError | None = None
        self._failed_at = self._cut_at = -math.inf
        self._accepted = self._moving = False
        self._moves = self._crashes = self._attempts_without_token = 0
        self._crashed: list[str] = []
        """The servers that have gone down with it since its last token."""
        self._awaited: set[str] = set()
        """Those that it was cut off from, and that may come back."""
        self._barred: dict[str, float] = {}
        """Those whose present copy of the model will not serve it, and since when."""
        self._full: set[str] = set()

    def next_attempt(self, now: float) -> Attempt | None:
        """None means: start the probes that are due, and ask again after the next report or tick."""
        table = self._table
        if self._cancelled or table.closed:
            raise Cancelled()
        replicas = table.replicas(self._model)
        if not table.probes:
            return self._begin(replicas[0], now)
        table.open[self._model].add(self)
        if self._error and now >= self._deadline:
            raise DeadlineExceeded(f"the request's time ran out before it could go on: {self._error.reason}")
        if now >= self._arrived_at + self._timeout_s:
            raise DeadlineExceeded(f"no server at {', '.join(table.targets)} answered in time")
        table.are_names_known_since(now)
        if not table.has_addresses:
            return None
        for replica in replicas:
            table.is_known_since(replica, max(self._failed_at, now - TICK_S))
        usable = self._usable(self._crashed)
        fitting = list(filter(self._fits, usable))
        since = max(self._arrived_at, self._failed_at)
        # The first replica to answer a new client would otherwise get all of its requests.
        if now < since + TICK_S and any(each.probing or each.wanted for each in replicas if _is_new(each)):
            return None
        if not fitting:
            # What is known may be out of date, so nothing is refused without a new look.
            unknown = [
                each
                for each in replicas
                if not (
                    each.address in self._full or table.is_known_since(each, since) or table.is_silent(each)
                )
            ]
            if (unknown or not table.are_names_known_since(since)) and not self._has_waited_enough(now):
                return None
        if usable:
            # If none seems to fit, the server is the judge.
            replica = self._choose(fitting or usable)
            # What took one replica down may have taken this one too.
            return self._begin(replica, now) if replica.known_at >= self._failed_at else None
        if self._error is None:
            if untold := [each for each in replicas if table.is_untold(each)]:
                return self._begin(choose(untold, None), now)
            raise max(replicas, key=lambda each: each.card.state != "unreachable").refusal()
        if not (self._accepted and any(map(self._may_serve_later, replicas))):
            raise self._error
        if self._has_waited_enough(now):
            waited = f"no server took the request over in {table.resume_timeout_s:g} s"
            raise Unavailable(f"{self._error.reason}; {waited}")
        if now >= self._failed_at + _QUIET_S:
            self._full.clear()
        return None

    def take(self, chunk: Chunk) -> Chunk:
        """Note a response, and make it fit the stream so far. It runs for every token, without a lock."""
        attempt = self._attempt
        assert attempt
        attempt.heard_at, attempt.replica.silent_s = chunk.time, 0.0
        if attempt.resumable:
            self._record.add_samples(chunk.resume_token, chunk.samples)
            if not self._shows_ids:
                for sample in chunk.samples:
                    sample.token_ids = []
        if self._moves:
            chunk.moves = self._moves
            if self._last:
                chunk.drop_first_only()
        self._last = chunk
        return chunk

    def fail(self, error: BulkheadError, now: float) -> bool:
        """The attempt has ended with `error`. Raises if that is final. False if nothing was missing."""
        attempt, self._attempt = self._attempt, None
        assert attempt
        address = attempt.replica.address
        attempt.replica.requests.discard(self)
        verdict = attempt.verdict if isinstance(error, Cancelled) and not self._cancelled else None
        failure, error = verdict or (failure_of(error), error)
        if failure is Failure.FINAL or not self._table.resume:
            raise error
        if self._last and (not self._streams or all(each.finish_reason for each in self._last.samples)):
            return False
        if self._last and not self._record.token:
            raise error

        progressed = self._num_tokens > attempt.tokens_before
        if progressed:
            self._attempts_without_token, self._crashed = 0, []
        elif failure is not Failure.QUEUE_FULL:
            self._attempts_without_token += 1
        drained = failure is Failure.STOPPING and now - attempt.stopping_since > _NOTICE_S
        # Triton itself reports a dead stub only to a request that the stub never took.
        went_down = failure.is_crash and failure is not Failure.STUB_DEAD
        if progressed or went_down or drained or verdict:
            self._accepted = self._moving = True
            self._cut_at = -math.inf if attempt.given_up else now
            self._full.clear()
        if failure.is_crash:
            self._crashes += 1
            self._crashed.append(address)
        if failure is Failure.QUEUE_FULL:
            self._full.add(address)
        elif drained or (failure.is_crash and failure is not Failure.MODEL_FAILED):
            self._awaited.add(address)
        elif failure not in (Failure.NO_CONNECTION, Failure.NOT_RESUMABLE):
            self._barred[address] = now
        if self._accepted and not isinstance(error, Unavailable):
            error = Unavailable(f"the request was cut off, and {address} cannot go on: {error.reason}")
        self._error, self._failed_at = error, now
        if len(self._crashed) >= MAX_CRASHES_WITHOUT_TOKEN or self._crashes >= MAX_CRASHES:
            times = f"servers have gone down {self._crashes} times with this request on board"
            raise Unavailable(f"{error.reason}; {times}, so it is not sent again")
        if self._attempts_without_token >= MAX_ATTEMPTS_WITHOUT_TOKEN:
            raise error
        return True

    def review(self, now: float) -> None:
        """Leave the replica if probes show that it will not finish the request, or should not."""
        attempt, table = self._attempt, self._table
        if attempt is None or attempt.verdict:
            return
        replica, quiet_s = attempt.replica, now - attempt.heard_at
        reloaded = replica.started_after > attempt.sent_at
        if table.is_healthy(replica) and not reloaded:
            self._fingerprint = replica.card.fingerprint
        elif replica.card.state == "dead":
            if attempt.heard_at <= replica.known_at:
                self._leave(attempt, Failure.STUB_DEAD, "no longer answers: its stub has died")
        elif table.is_silent(replica):
            self._doubt(attempt, "no longer answers", replica.silent_s, now)
        elif replica.card.state == "unloaded":
            self._doubt(attempt, "has been unloaded", quiet_s, now)
        elif reloaded and quiet_s >= _QUIET_S:
            self._doubt(attempt, "was loaded again under the request", quiet_s, now)
        elif not replica.card.is_serving:
            attempt.stopping_since = min(attempt.stopping_since, now)
            # Any other request would lose the work that has been done for it.
            if attempt.resumable and self._can_move(attempt, crashed=False):
                self._leave(attempt, Failure.STOPPING, "is stopping")

    def cancel(self) -> None:
        self._cancelled = True
        if self._attempt:
            self._attempt.cancel()

    def close(self) -> None:
        self.cancel()
        self._table.open[self._model].discard(self)
        if self._attempt:
            self._attempt.replica.requests.discard(self)
        self._attempt = self._message = None

    @cached_property
    def _key(self) -> bytes | None:
        return conversation_key(self._request)

    @cached_property
    def _deadline(self) -> float:
        """A server counts the request's own `timeout_s` from each attempt's start, so it is kept here too."""
        timeout_s = self._timeout_s
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if (own := float(self._request.sampling["timeout_s"])) > 0:
                timeout_s = min(timeout_s, own)
        return self._arrived_at + timeout_s

    @property
    def _streams(self) -> bool:
        request = self._request
        return request.stream and not (request.task or request.embed) and request.tokenize is None

    @property
    def _num_tokens(self) -> int:
        return sum(len(sample.token_ids) for sample in self._record.samples)

    def _begin(self, replica: Replica, now: float) -> Attempt:
        card = replica.described
        resumable = self._table.resume and self._streams and card is not None and card.can_resume
        inputs = resume_inputs(self._record.to_json() if self._last else None) if resumable else b""
        timeout_s = self._deadline - now if self._error else self._arrived_at + self._timeout_s - now
        if self._moving and self._error:
            self._moves, self._moving = self._moves + 1, False
            where, why = replica.address, self._error.reason
            log.warning("A request goes on at %s after %d tokens, as %s", where, self._num_tokens, why)
        if card and not self._last:
            self._fingerprint = card.fingerprint
        payload = (self._message, inputs)
        self._attempt = Attempt(replica, payload, timeout_s, now, now, self._num_tokens, resumable)
        replica.requests.add(self)
        replica.used_at = now
        return self._attempt

    def _doubt(self, attempt: Attempt, finding: str, waited_s: float, now: float) -> None:
        """It may yet go on: a frozen server can thaw, and a replaced copy that lives finishes its streams."""
        attempt.given_up = waited_s > max(self._table.resume_timeout_s, _QUIET_S) or now >= self._deadline
        if attempt.given_up or self._can_move(attempt, crashed=True):
            self._leave(attempt, Failure.SILENT, finding)

    def _leave(self, attempt: Attempt, failure: Failure, finding: str) -> None:
        reason = f"the model {show(self._model)} at {attempt.replica.address} {finding}"
        attempt.verdict = failure, Unavailable(reason)
        attempt.cancel()

    def _can_move(self, attempt: Attempt, crashed: bool) -> bool:
        """Whether the request would go on at once if it left its replica."""
        if not self._table.resume or (self._last and not self._record.token):
            return False
        progressed = self._num_tokens > attempt.tokens_before
        on_board = [] if progressed else self._crashed.copy()
        if crashed:
            on_board.append(attempt.replica.address)
        return (
            len(on_board) < MAX_CRASHES_WITHOUT_TOKEN
            and self._num_tokens * _BYTES_PER_ID < limits.MAX_RESUME_BYTES
            and self._crashes + crashed < MAX_CRASHES
            and (progressed or self._attempts_without_token + 1 < MAX_ATTEMPTS_WITHOUT_TOKEN)
            and any(map(self._fits, self._usable(on_board)))
        )

    def _usable(self, crashed: list[str]) -> list[Replica]:
        return [
            replica
            for replica in self._table.replicas(self._model)
            if self._table.is_healthy(replica)
            and replica.address not in self._full
            and _is_allowed(replica, crashed)
            and not self._is_barred(replica)
            and (replica.card.can_resume or not self._last)
        ]

    def _fits(self, replica: Replica) -> bool:
        adapter = self._request.sampling.get("lora_name")
        has_adapter = not adapter or adapter in replica.card.adapters
        return has_adapter and (not self._last or replica.card.fingerprint == self._fingerprint)

    def _choose(self, replicas: list[Replica]) -> Replica:
        replicas = [replica for replica in replicas if replica.card.state == "ready"] or replicas
        return replicas[0] if len(replicas) == 1 else choose(replicas, self._key)

    def _is_barred(self, replica: Replica) -> bool:
        return replica.address in self._barred and replica.started_after <= self._barred[replica.address]

    def _may_serve_later(self, replica: Replica) -> bool:
        if self._is_barred(replica) or not _is_allowed(replica, self._crashed):
            return False
        if self._table.is_healthy(replica):
            return replica.address in self._full or replica.known_at < self._failed_at
        # A model that is being healed counts as unloaded for a while, and a new pod has never been seen.
        if replica.address in self._awaited or (self._awaited and _is_successor(replica, self._table)):
            return True
        return replica.described is not None and replica.card.state != "unloaded"

    def _has_waited_enough(self, now: float) -> bool:
        table = self._table
        return self._accepted and now - self._cut_at > max(table.resume_timeout_s, _QUIET_S)


def _is_new(replica: Replica) -> bool:
    return replica.known_at == -math.inf


def _is_successor(replica: Replica, table: ReplicaTable) -> bool:
    return replica.address not in table.targets and replica.card.state in ("unreachable", "unresponsive")


def _is_allowed(replica: Replica, crashed: list[str]) -> bool:
    """A request that has seen two crashes and no token may be their cause, so it gets no third server."""
    return len(crashed) < 2 or replica.address in crashed
