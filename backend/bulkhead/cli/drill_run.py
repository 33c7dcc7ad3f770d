"""A drill's rounds: the same requests, first undisturbed and then with a fault in mid-stream."""

import itertools
import random
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from bulkhead.cli.drill_faults import Fault
from bulkhead.cli.drill_replica import Replica
from bulkhead.cli.drill_texts import TextStream
from bulkhead.cli.terminal import WaitIndicator
from bulkhead.client import Answer, Call, Client, Request
from bulkhead.errors import BulkheadError, DeadlineExceeded, InvalidArgument, Unavailable
from bulkhead.supervisor.incidents.reports import Incident, list_reports, read_report
from bulkhead.tasks import PoolingTask

T = TypeVar("T")
Stream = Call | TextStream

_INITIAL_TOKENS = 64
_MIN_TOKENS = 16
_INITIAL_TEXTS, _MAX_TEXTS = 4, 1 << 14
_MIN_DECODE_S = 1.0
"""Streams must last this long, so that a signal surely finds them open."""
_ROUND_TIMEOUT_S = 1800.0
_REPORT_TIMEOUT_S = 30.0
_RETRY_S = 300.0
_ROLES = {"stub": "stub", "tritonserver": "server"}
"""In the incident of a fault in that part."""


@dataclass(frozen=True)
class Outcome:
    fault: Fault
    rank: int
    streams: int
    noticed_s: float | None
    """From the signal to the time in the incident's report. A replica that is hit whole writes none."""
    pause_s: float
    """The longest gap between two responses of one stream, from the signal on."""
    action: str
    resumed: list[int]
    """For each stream that the client resumed, the tokens in its context at the cut."""
    differing: int
    incomplete: int
    """Streams with more or fewer tokens than they asked for."""
    errors: list[BulkheadError]

    @property
    def passed(self) -> bool:
        # Fewer ranks add their partial sums in another order, which can tip a close choice.
        return not (self.errors or self.incomplete or (self.differing and self.action != "shrink"))


class Drill:
    def __init__(self, replica: Replica, reports: Path, streams: int, context: int) -> None:
        self.replicas, self._reports, self._name = [replica], reports, replica.model
        """Those that run now."""
        self.info = self._wait("Waiting for the model", replica.loaded, _REPORT_TIMEOUT_S).info
        self.generates = "generate" in self.info.tasks
        self._max_tokens = self.info.max_model_len - context if self.generates else _MAX_TEXTS
        if not self.generates and context > self.info.max_model_len:
            raise InvalidArgument(
                f"this model takes {self.info.max_model_len:,} tokens; lower --context to that"
            )
        if self._max_tokens < _MIN_TOKENS:
            raise InvalidArgument(
                f"this model takes {self.info.max_model_len:,} tokens and the streams need {_MIN_TOKENS} "
                f"of them; lower --context to {self.info.max_model_len - _MIN_TOKENS}"
            )
        self._draw = random.Random(0)
        self._prompts = [self._random_prompt(context) for _ in range(streams)]
        self.tokens = min(_INITIAL_TOKENS, self._max_tokens) if self.generates else _INITIAL_TEXTS
        """In each stream. For a model that does not generate, these are texts."""
        self.has_standbys = bool(replica.metrics().rank_pids(self._name, "standby"))
        self._expected: list[Answer] = []

    def run_undisturbed(self) -> None:
        with self._client(resume=False) as client:
            while True:
                calls = self._submit(client)
                self._finish("Running undisturbed", calls)
                self._expected = answers = [call.result() for call in calls]
                decode_s = max(a.chunks[-1].time for a in answers) - max(a.chunks[0].time for a in answers)
                if decode_s >= _MIN_DECODE_S or self.tokens == self._max_tokens:
                    return
                self.tokens = min(self.tokens * (2 if decode_s > _MIN_DECODE_S / 2 else 4), self._max_tokens)

    def run_with_fault(self, fault: Fault) -> Outcome:
        self._wait(
            "Waiting for standbys" if self.has_standbys else "Waiting",
            lambda: all(replica.is_settled(self.has_standbys) for replica in self.replicas),
        )
        rank = 0 if fault.effect == "killed" else self.info.ranks - 1
        victims = {replica: fault.victims(replica, rank) for replica in self.replicas}
        known = set(list_reports(self._reports))
        # A rank's fault is for the server to mend, and a client that resumed would hide its failure.
        with self._client(resume=fault.part != "rank") as client:
            calls = self._submit(client, _RETRY_S if fault.part in _ROLES else 0.0)
            self._wait("Starting the streams", lambda: self._all_started(calls), poll_s=0.002)
            target = self._wait("Starting the streams", lambda: self._busiest(calls), poll_s=0.002)
            if fault.part == "replica":
                self.replicas.remove(target)
            sent, sent_wall = time.monotonic(), time.time()
            with fault.injected(victims[target]):
                self._finish(f"Sent {fault.signal.name} to the {fault.part}", calls)

        errors = [call.error for call in calls if call.error]
        answers = [call.answer for call in calls]
        resumed = [
            len(prompt) + sum(chunk.num_tokens for chunk in answer.chunks if not chunk.moves) * self.generates
            for prompt, answer in zip(self._prompts, answers, strict=True)
            if answer.moves
        ]
        noticed_s, action, took_hold = None, "", bool(resumed) or not self.generates
        if fault.part != "replica":
            pid = victims[target][0].pid
            incident = self._wait(
                "Waiting for the report", lambda: self._report(known, fault, pid), _REPORT_TIMEOUT_S
            )
            noticed_s, action = incident.noticed.timestamp() - sent_wall, incident.action
            if fault.part == "rank" and not errors:
                took_hold = max(a.chunks[-1].time for a in answers) >= sent + noticed_s + incident.duration_s
        if not (errors or took_hold):
            raise Unavailable(
                "the streams ended before the fault took hold; use more --streams or less --context"
            )
        return Outcome(
            fault=fault,
            rank=rank,
            streams=len(calls),
            noticed_s=noticed_s,
            pause_s=longest_pause_s(answers, sent),
            action=action,
            resumed=resumed,
            differing=sum(
                (answer.text, answer.token_ids) != (expected.text, expected.token_ids)
                for answer, expected in zip(answers, self._expected, strict=True)
            ),
            incomplete=sum(answer.num_tokens != self.tokens for answer in answers),
            errors=errors,
        )

    def time_recomputing(self, contexts: Sequence[int]) -> float:
        """How long an idle replica takes for new prompts of these lengths, up to their first tokens."""
        with Client(self.replicas[0].grpc_address, self._name, _ROUND_TIMEOUT_S, resume=False) as client:
            prompts = [self._random_prompt(length) for length in contexts]
            requests = [
                Request(prompt, {"max_tokens": 1}) if self.generates else next(self._texts(prompt))
                for prompt in prompts
            ]
            started = time.monotonic()
            for call in list(map(client.submit, requests)):
                call.result()
            return time.monotonic() - started

    def _client(self, resume: bool) -> Client:
        addresses = [replica.grpc_address for replica in self.replicas]
        return Client(
            addresses, self._name, _ROUND_TIMEOUT_S, resume=resume, resume_timeout_s=_ROUND_TIMEOUT_S
        )

    def _random_prompt(self, length: int) -> list[int]:
        """Token ids give every model the exact length, and streams no prefix in common."""
        return self._draw.choices(range(self.info.vocab_size // 2), k=length)

    def _submit(self, client: Client, retry_s: float = 0.0) -> list[Stream]:
        """Every second stream is greedy, and the others sample from a seed."""
        if not self.generates:
            return [TextStream(client, self._texts(prompt), retry_s) for prompt in self._prompts]
        # A replica that had the contexts in its cache from an earlier round would shorten the pause.
        shared = {"max_tokens": self.tokens, "ignore_eos": True, "cache_salt": secrets.token_hex(8)}
        return [
            client.submit(
                Request(prompt, {**shared, "temperature": index % 2, "seed": index}, returns=("token_ids",))
            )
            for index, prompt in enumerate(self._prompts)
        ]

    def _texts(self, prompt: list[int]) -> Iterator[Request]:
        task: PoolingTask = "embed" if "embed" in self.info.tasks else "classify"
        for turn in range(self.tokens):
            yield Request(prompt[turn % len(prompt) :] + prompt[: turn % len(prompt)], task=task)

    def _all_started(self, calls: list[Stream]) -> bool:
        # Where there is no room for all streams at once, the first must not end while we wait for the last.
        counts = [call.answer.num_tokens for call in calls]
        return min(counts) >= 2 or max(counts) >= self.tokens // 2 or any(call.done for call in calls)

    def _busiest(self, calls: list[Stream]) -> Replica | None:
        """None until the gauges show the streams."""
        if len(self.replicas) == 1 or not self.generates or all(call.done for call in calls):
            return self.replicas[0]
        running = {each: each.metrics().total("bulkhead_requests_running") for each in self.replicas}
        return max(running, key=running.__getitem__) if any(running.values()) else None

    def _finish(self, doing: str, calls: list[Stream]) -> None:
        self._wait(doing, lambda: all(call.done for call in calls))

    def _report(self, known: set[Path], fault: Fault, pid: int) -> Incident | None:
        for incident in (read_report(path) for path in list_reports(self._reports) if path not in known):
            if any(rank.pid == pid for rank in incident.ranks) or incident.role == _ROLES.get(fault.part):
                return incident
        return None

    def _wait(
        self,
        doing: str,
        condition: Callable[[], T | None],
        timeout_s: float = _ROUND_TIMEOUT_S,
        poll_s: float = 0.1,
    ) -> T:
        progress = WaitIndicator(doing)
        try:
            while not (value := condition()):
                for replica in self.replicas:
                    replica.raise_if_ended()
                if progress.elapsed_s > timeout_s:
                    raise DeadlineExceeded(f"gave up after {timeout_s:g} s at: {doing}")
                progress.tick()
                time.sleep(poll_s)
            return value
        finally:
            progress.clear()


def longest_pause_s(answers: Sequence[Answer], since: float) -> float:
    gaps = (pair for answer in answers for pair in itertools.pairwise(answer.chunks))
    return max([0.0, *(later.time - max(earlier.time, since) for earlier, later in gaps)])
