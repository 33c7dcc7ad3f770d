"""A drill's rounds: the same requests, first undisturbed and then with a fault in mid-stream."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Self, TypeVar

import psutil

from bulkhead.cli.drill_texts import TextStream
from bulkhead.cli.terminal import WaitIndicator
from bulkhead.client import Answer, Call, Client, Metrics, Request, fetch_metrics
from bulkhead.errors import BulkheadError, DeadlineExceeded, InvalidArgument, Unavailable
from bulkhead.launch import Server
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


@dataclass(frozen=True)
class Outcome:
    signal: Signals
    rank: int
    streams: int
    noticed_s: float
    """From the signal to the time in the incident's report."""
    pause_s: float
    """The longest gap between two responses of one stream, from the signal on."""
    action: str
    differing: int
    errors: list[BulkheadError]


class Drill:
    def __init__(self, server: Server, reports: Path, streams: int, context: int) -> None:
        (model,) = server.loaded()
        self._server, self._reports, self._name = server, reports, model.name
        self.info = model.info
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
        # Token ids give every model the exact length, and streams no prefix in common.
        draw, ids = random.Random(0), range(self.info.vocab_size // 2)
        self._prompts = [draw.choices(ids, k=context) for _ in range(streams)]
        self.tokens = min(_INITIAL_TOKENS, self._max_tokens) if self.generates else _INITIAL_TEXTS
        """In each stream. For a model that does not generate, these are texts."""
        page = self._wait("Waiting for the metrics", self._metrics_if_up, _REPORT_TIMEOUT_S)
        self.has_standbys = bool(page.rank_pids(model.name, "standby"))
        self._expected: list[Answer] = []
        self._client = Client(server.grpc_address, model.name, _ROUND_TIMEOUT_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def run_undisturbed(self) -> None:
        while True:
            calls = self._submit()
            self._finish("Running undisturbed", calls)
            self._expected = answers = [call.result() for call in calls]
            decode_s = max(a.chunks[-1].time for a in answers) - max(a.chunks[0].time for a in answers)
            if decode_s >= _MIN_DECODE_S or self.tokens == self._max_tokens:
                return
            self.tokens = min(self.tokens * (2 if decode_s > _MIN_DECODE_S / 2 else 4), self._max_tokens)

    def run_with_fault(self, signal: Signals, rank: int) -> Outcome:
        target = self._wait("Waiting for standbys" if self.has_standbys else "Waiting", self._ranks_if_ready)[
            rank
        ]
        known, calls = set(list_reports(self._reports)), self._submit()
        self._wait("Starting the streams", lambda: self._all_started(calls), poll_s=0.002)
        sent, sent_wall = time.monotonic(), time.time()
        try:
            target.send_signal(signal)
        except psutil.NoSuchProcess:
            raise Unavailable(f"rank {rank} ended before the drill's fault; see --incident-dir") from None
        self._finish(f"Sent {signal.name} to rank {rank}", calls)
        incident = self._wait(
            "Waiting for the report", lambda: self._report(known, target.pid), _REPORT_TIMEOUT_S
        )

        noticed_s = incident.noticed.timestamp() - sent_wall
        errors = [call.error for call in calls if call.error]
        answers = [call.answer for call in calls]
        if not errors and max(a.chunks[-1].time for a in answers) < sent + noticed_s + incident.duration_s:
            raise Unavailable(
                "the streams ended before the fault took hold; use more --streams or less --context"
            )
        return Outcome(
            signal=signal,
            rank=rank,
            streams=len(calls),
            noticed_s=noticed_s,
            pause_s=longest_pause_s(answers, sent),
            action=incident.action,
            differing=sum(
                (answer.text, answer.token_ids) != (expected.text, expected.token_ids)
                for answer, expected in zip(answers, self._expected, strict=True)
            ),
            errors=errors,
        )

    def _submit(self) -> list[Stream]:
        """Every second stream is greedy, and the others sample from a seed."""
        if not self.generates:
            return [TextStream(self._client, self._texts(prompt)) for prompt in self._prompts]
        shared = {"max_tokens": self.tokens, "ignore_eos": True}
        return [
            self._client.submit(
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

    def _finish(self, doing: str, calls: list[Stream]) -> None:
        self._wait(doing, lambda: all(call.done for call in calls))

    def _metrics_if_up(self) -> Metrics | None:
        try:
            return fetch_metrics(self._server.metrics_address)
        except Unavailable:
            # Triton opens this port a moment after it first answers that it is ready.
            return None

    def _ranks_if_ready(self) -> list[psutil.Process] | None:
        """The active ranks, once their standbys are warm. Only the server's own children count."""
        page = fetch_metrics(self._server.metrics_address)
        active, standby = page.rank_pids(self._name), page.rank_pids(self._name, "standby")
        ours = {process.pid: process for process in self._server.processes()}
        wanted = 2 * self.info.ranks if self.has_standbys else self.info.ranks
        if len(ours.keys() & {*active, *standby}) < wanted or page.state(self._name) != "ready":
            return None
        return [ours[pid] for pid in active]

    def _report(self, known: set[Path], pid: int) -> Incident | None:
        incidents = (read_report(path) for path in list_reports(self._reports) if path not in known)
        return next((found for found in incidents if any(rank.pid == pid for rank in found.ranks)), None)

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
                if self._server.process.poll() is not None:
                    raise self._server.exit_error()
                if progress.elapsed_s > timeout_s:
                    raise DeadlineExceeded(f"gave up after {timeout_s:g} s at: {doing}")
                progress.tick()
                time.sleep(poll_s)
            return value
        finally:
            progress.clear()


def longest_pause_s(answers: Sequence[Answer], since: float) -> float:
    gaps = (pair for answer in answers for pair in itertools.pairwise(answer.chunks))
    return max((later.time - earlier.time for earlier, later in gaps if later.time > since), default=0.0)
