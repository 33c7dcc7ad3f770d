"""One request's way over the replicas: where it goes, when it moves, and when it is given up.

It does no I/O and reads no clock. A client sends each attempt, and reports its responses and its error.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from bulkhead.client.answer import Chunk
from bulkhead.client.delivered import Delivered
from bulkhead.client.failure_history import FailureHistory
from bulkhead.client.failures import Failure, failure_of
from bulkhead.client.replicas import TICK_S, Replica, ReplicaTable
from bulkhead.client.request import Request, resume_inputs
from bulkhead.client.routing import choose, conversation_key
from bulkhead.client.wire import Payload
from bulkhead.errors import BulkheadError, Cancelled, DeadlineExceeded, Unavailable
from bulkhead.values import show

log = logging.getLogger("bulkhead")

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
        self._cancelled = self._moving = False
        self._delivered, self._history = Delivered("token_ids" in request.returns), FailureHistory()

    def next_attempt(self, now: float) -> Attempt | None:
        """None means: start the probes that are due, and ask again after the next report or tick."""
        table, history = self._table, self._history
        if self._cancelled or table.closed:
            raise Cancelled()
        replicas = table.replicas(self._model)
        if not table.probes:
            return self._begin(replicas[0], now)
        table.open[self._model].add(self)
        self._check_deadline(now)
        table.are_names_known_since(now)
        if not table.has_addresses:
            return None
        for replica in replicas:
            table.is_known_since(replica, max(history.failed_at, now - TICK_S))
        usable = self._usable(history.crashed)
        fitting = list(filter(self._fits, usable))
        if self._awaits_probes(replicas, bool(fitting), now):
            return None
        if usable:
            # If none seems to fit, the server is the judge.
            replica = self._choose(fitting or usable)
            # What took one replica down may have taken this one too.
            return self._begin(replica, now) if replica.known_at >= history.failed_at else None
        if history.error:
            self._wait_or_raise(history.error, replicas, now)
            return None
        if untold := [each for each in replicas if table.is_untold(each)]:
            return self._begin(choose(untold, None), now)
        raise max(replicas, key=lambda each: each.card.state != "unreachable").refusal()

    def take(self, chunk: Chunk) -> Chunk:
        """The response as the caller gets it. This runs for every token, without a lock."""
        attempt = self._attempt
        assert attempt
        attempt.heard_at, attempt.replica.silent_s = chunk.time, 0.0
        return self._delivered.add(chunk, attempt.resumable)

    def fail(self, error: BulkheadError, now: float) -> bool:
        """The attempt has ended with `error`. Raises if that is final. False if nothing was missing."""
        attempt, self._attempt, last = self._attempt, None, self._delivered.last
        assert attempt
        attempt.replica.requests.discard(self)
        verdict = attempt.verdict if isinstance(error, Cancelled) and not self._cancelled else None
        failure, error = verdict or (failure_of(error), error)
        if failure is Failure.FINAL or not self._table.resume:
            raise error
        if last and (not self._streams or all(each.finish_reason for each in last.samples)):
            return False
        if not self._delivered.can_go_on:
            raise error

        progressed = self._delivered.num_tokens > attempt.tokens_before
        drained = failure is Failure.STOPPING and now - attempt.stopping_since > _NOTICE_S
        # Triton itself reports a dead stub only to a request that the stub never took.
        went_down = failure.is_crash and failure is not Failure.STUB_DEAD
        if progressed or went_down or drained or verdict:
            self._moving = True
            self._history.note_cut(-math.inf if attempt.given_up else now)
        self._history.note(failure, error, attempt.replica.address, now, progressed, drained)
        return True

    def review(self, now: float) -> None:
        """Leave the replica if probes show that it will not finish the request, or should not."""
        attempt, table = self._attempt, self._table
        if attempt is None or attempt.verdict:
            return
        replica, quiet_s = attempt.replica, now - attempt.heard_at
        reloaded = replica.started_after > attempt.sent_at
        if table.is_healthy(replica) and not reloaded:
            self._delivered.fingerprint = replica.card.fingerprint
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

    def _check_deadline(self, now: float) -> None:
        if (error := self._history.error) and now >= self._deadline:
            raise DeadlineExceeded(f"the request's time ran out before it could go on: {error.reason}")
        if now >= self._arrived_at + self._timeout_s:
            raise DeadlineExceeded(f"no server at {', '.join(self._table.targets)} answered in time")

    def _awaits_probes(self, replicas: list[Replica], any_fits: bool, now: float) -> bool:
        table, since = self._table, max(self._arrived_at, self._history.failed_at)
        # The first replica to answer a new client would otherwise get all of its requests.
        if now < since + TICK_S and any(each.probing or each.wanted for each in replicas if _is_new(each)):
            return True
        if any_fits:
            return False
        # What is known may be out of date, so nothing is refused without a new look.
        with_room = (each for each in replicas if each.address not in self._history.full)
        unknown = [
            each for each in with_room if not (table.is_known_since(each, since) or table.is_silent(each))
        ]
        return (bool(unknown) or not table.are_names_known_since(since)) and not self._has_waited_enough(now)

    def _wait_or_raise(self, error: BulkheadError, replicas: list[Replica], now: float) -> None:
        """No replica takes it now. Only a request that was cut off waits for one."""
        table, history = self._table, self._history
        if history.cut_at is None or not any(history.may_serve_later(each, table) for each in replicas):
            raise error
        if self._has_waited_enough(now):
            raise Unavailable(
                f"{error.reason}; no server took the request over in {table.resume_timeout_s:g} s"
            )
        if now >= history.failed_at + _QUIET_S:
            history.full.clear()

    def _begin(self, replica: Replica, now: float) -> Attempt:
        card, delivered, error = replica.described, self._delivered, self._history.error
        resumable = self._table.resume and self._streams and card is not None and card.can_resume
        inputs = resume_inputs(delivered.record_json()) if resumable else b""
        timeout_s = self._deadline - now if error else self._arrived_at + self._timeout_s - now
        tokens = delivered.num_tokens
        if self._moving and error:
            delivered.moves, self._moving = delivered.moves + 1, False
            log.warning(
                "A request goes on at %s after %d tokens, as %s", replica.address, tokens, error.reason
            )
        if card and not delivered.last:
            delivered.fingerprint = card.fingerprint
        self._attempt = Attempt(replica, (self._message, inputs), timeout_s, now, now, tokens, resumable)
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
        delivered = self._delivered
        if not (self._table.resume and delivered.can_go_on and delivered.fits_a_request):
            return False
        progressed = delivered.num_tokens > attempt.tokens_before
        down = self._history.crashed_if_left(attempt.replica.address, crashed, progressed)
        return down is not None and any(map(self._fits, self._usable(down)))

    def _usable(self, crashed: list[str]) -> list[Replica]:
        return [
            replica
            for replica in self._table.replicas(self._model)
            if self._table.is_healthy(replica)
            and replica.address not in self._history.full
            and not self._history.rules_out(replica, crashed)
            and (replica.card.can_resume or not self._delivered.last)
        ]

    def _fits(self, replica: Replica) -> bool:
        adapter, delivered = self._request.sampling.get("lora_name"), self._delivered
        has_adapter = not adapter or adapter in replica.card.adapters
        return has_adapter and (not delivered.last or replica.card.fingerprint == delivered.fingerprint)

    def _choose(self, replicas: list[Replica]) -> Replica:
        replicas = [replica for replica in replicas if replica.card.state == "ready"] or replicas
        return replicas[0] if len(replicas) == 1 else choose(replicas, self._key)

    def _has_waited_enough(self, now: float) -> bool:
        cut_at = self._history.cut_at
        return cut_at is not None and now - cut_at > max(self._table.resume_timeout_s, _QUIET_S)


def _is_new(replica: Replica) -> bool:
    return replica.known_at == -math.inf
