"""Each stated limit at its maximum, alone and in pairs, beside two small streams. See docs/performance.md.

    python load_tests/costly_requests.py                      # everything
    python load_tests/costly_requests.py alone 'pair:*+n' queue:choices

The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import combinations, count
from pathlib import Path
from typing import Any

from harness.costly_cases import (
    ENDLESS_TEMPLATE,
    LIMITS,
    PAIRED,
    PROMPTS,
    CostlyRequest,
    ModelLimits,
    combine,
)
from harness.systems import BulkheadServer

from bulkhead import hub, limits
from bulkhead.cli.terminal import say
from bulkhead.client import AsyncClient, Request
from bulkhead.client.wire import streaming_method
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import BulkheadError
from bulkhead.prompts import Chat
from bulkhead.settings import parse_settings

MAX_EXTRA_WAIT_S = 1.0
MAX_STUB_MB = 1000
_LONG_CONTEXT = 131_072
_TIMEOUT_S = 120.0
_MAX_QUEUED = 12_000
_QUEUED = ("text", "context", "answer", "lists", "n+allowed-ids", "choices")
_SMALL = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}
_SMALL_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_HEADER = "| Case | Outcome | Chat waits | Grammar waits | Stub | Met |\n|---|---|---|---|---|---|"

CASES = [
    *(f"alone:{name}" for name in LIMITS),
    *(f"pair:{one}+{other}" for one, other in combinations(PAIRED, 2)),
    "pair:embedding+context",
    *(f"queue:{name}" for name in _QUEUED),
    *(f"long:{name}" for name in PROMPTS),
    *(f"long:{name}+context" for name in ("text", "token-ids", "messages")),
    "long:characters+messages",
]


@dataclass(frozen=True)
class CaseResult:
    case: str
    outcome: str
    expected: bool
    extra_waits_s: tuple[float, ...]
    """Of the small chat and the small grammar stream. Behind a full queue they wait their turn."""
    stub_mb: float
    restarts: int

    @property
    def met(self) -> bool:
        in_time = all(wait <= MAX_EXTRA_WAIT_S for wait in self.extra_waits_s)
        return self.expected and in_time and self.stub_mb < MAX_STUB_MB and not self.restarts

    def line(self) -> str:
        waits = [f"{wait:+.2f} s" for wait in self.extra_waits_s] or ["", ""]
        outcome = f"{self.outcome}; {self.restarts} restarts" if self.restarts else self.outcome
        cells = [self.case, outcome, *waits, f"{self.stub_mb:,.0f} MB", "yes" if self.met else "NO"]
        return f"| {' | '.join(cells)} |"


class CaseRunner:
    """The cases on one server. Each kind of client has its own connection."""

    def __init__(self, system: BulkheadServer, model_limits: ModelLimits, watch_s: float) -> None:
        self._system, self._model_limits, self._watch_s = system, model_limits, watch_s
        self._stub = system.stub()
        self._small, self._costly = (AsyncClient(system.address, resume=False) for _ in range(2))
        self._numbers, self._rng = count(), random.Random(0)
        self._usual_s = [0.0, 0.0]
        self._peak_mb = 0.0

    async def run(self, cases: list[str]) -> list[CaseResult]:
        async with self._small, self._costly:
            watching = asyncio.create_task(self._watch_memory())
            # The first round starts the sandboxes and indexes the vocabulary.
            rounds = [await asyncio.gather(*map(self._small_wait, (0, 1))) for _ in range(8)][1:]
            self._usual_s = list(map(statistics.median, zip(*rounds, strict=True)))
            say("Alone, the small chat waits {:.2f} s and the grammar stream {:.2f} s".format(*self._usual_s))
            results = []
            for case in cases:
                started = time.monotonic()
                results.append(await self._run(case))
                say(f"{results[-1].line()} {time.monotonic() - started:.1f} s")
            watching.cancel()
        return results

    async def _run(self, case: str) -> CaseResult:
        kind, _, names = case.partition(":")
        restarts, self._peak_mb = self._restarts(), 0.0
        waits: list[float] = []
        if kind == "queue":
            outcome, expected = await self._fill_queue(names)
        else:
            requests = self._make(names)
            # Encoding takes this process long enough to be mistaken for the server's delay.
            messages = [self._encode(each) for each in requests]
            to_the_end = kind == "alone" and names != "embedding"
            sent = self._send_all(requests, messages, _TIMEOUT_S if to_the_end else self._watch_s)
            (outcome, expected), waits = await self._beside_small_streams(sent)
        return CaseResult(case, outcome, expected, tuple(waits), self._peak_mb, self._restarts() - restarts)

    def _make(self, names: str) -> list[CostlyRequest]:
        return combine([LIMITS[name](self._model_limits, self._rng) for name in names.split("+")])

    def _encode(self, costly: CostlyRequest) -> Any:
        return costly.request(self._model_limits).message(self._costly.model)

    async def _beside_small_streams(self, work: Coroutine[Any, Any, Any]) -> tuple[Any, list[float]]:
        task = asyncio.create_task(work)

        async def repeat(which: int) -> float:
            waits = [await self._small_wait(which)]
            while not task.done():
                waits.append(await self._small_wait(which))
            return max(waits) - self._usual_s[which]

        waits = await asyncio.gather(*map(repeat, (0, 1)))
        return await task, waits

    async def _small_wait(self, which: int) -> float:
        """The longest that a new small request waits for a response, be it the first or a later one."""
        number = next(self._numbers)
        if which:
            # A new schema each time, so that it is compiled too.
            structure = {"json": _SMALL_SCHEMA | {"title": str(number)}}
            request = Request(f"{number}. A city, as JSON:", _SMALL | {"structured_outputs": structure})
        else:
            request = Request(Chat([{"role": "user", "content": f"{number}. Name a city."}]), _SMALL)
        answer = await self._small.generate(request)
        return max(answer.first_token_s, answer.longest_pause_s)

    async def _send_all(
        self, requests: list[CostlyRequest], messages: list[Any], timeout_s: float
    ) -> tuple[str, bool]:
        errors = await asyncio.gather(*(self._send(message, timeout_s) for message in messages))
        await self._until_idle(small_ones=2)
        expected = all(
            not error or any(part in error for part in each.expected_errors)
            for each, error in zip(requests, errors, strict=True)
        )
        words = {None: f"cancelled after {timeout_s:g} s", "": "served"}
        return "; ".join(words.get(error) or str(error)[:110] for error in errors), expected

    async def _send(self, message: Any, timeout_s: float) -> str | None:
        """Its error, which is empty if it was served, or None if it was still running."""
        call = streaming_method(self._costly.channel)(message)
        try:
            async with asyncio.timeout(timeout_s):
                return "".join([response.error_message async for response in call])
        except TimeoutError:
            return None
        finally:
            call.cancel()

    async def _fill_queue(self, name: str) -> tuple[str, bool]:
        calls: list[asyncio.Task[str | None]] = []
        errors: list[str] = []
        message = None
        while not errors and len(calls) < _MAX_QUEUED:
            if message is None or name == "choices":
                (costly,) = self._make(name)
                # Long answers keep the rows taken.
                lasting = ({} if costly.fills_context else {"max_tokens": 1000}) | costly.sampling
                message = self._encode(replace(costly, sampling=lasting))
            calls.append(asyncio.create_task(self._send(message, _TIMEOUT_S)))
            calls[-1].add_done_callback(
                lambda call: call.cancelled() or errors.extend(filter(None, [call.result()]))
            )
            # The stub takes requests in turn, so rejecting this one means that it has taken the other.
            await self._send(Request("a", {"n": 0}).message(self._costly.model), _TIMEOUT_S)
        held = sum(not call.done() for call in calls)
        await asyncio.sleep(1)
        for call in calls:
            call.cancel()
        await self._until_idle(small_ones=0)
        full = bool(errors) and all("the queue is full" in error for error in errors)
        return f"full with {held:,} requests" if full else (errors or ["never full"])[0][:110], full

    async def _until_idle(self, small_ones: int) -> None:
        async with asyncio.timeout(_TIMEOUT_S):
            while True:
                page = await asyncio.to_thread(self._system.metrics)
                if (
                    sum(page.total(f"bulkhead_requests_{kind}") for kind in ("running", "waiting"))
                    <= small_ones
                ):
                    return
                await asyncio.sleep(0.1)

    def _restarts(self) -> int:
        return int(self._system.metrics().total("bulkhead_restarts_total"))

    async def _watch_memory(self) -> None:
        while True:
            self._peak_mb = max(self._peak_mb, self._stub.memory_info().rss / 1e6)
            await asyncio.sleep(0.02)


@contextmanager
def _checkpoint(model: str, length: int | None) -> Iterator[tuple[Path, ModelLimits]]:
    """The model's own files, with a template that a client can keep busy, and perhaps a longer context."""
    settings = parse_settings({"model": model})
    source = hub.fetch_metadata(settings)
    hub.fetch_tokenizer(settings)
    hub.fetch_weights(settings, False)
    tokenizer = Tokenizer.load(source)
    config = json.loads((source / "config.json").read_text())
    config["max_position_embeddings"] = length or config["max_position_embeddings"]
    template = source / "chat_template.jinja"
    own = template.read_text() if template.exists() else tokenizer.files.config["chat_template"]
    changed = {"config.json": json.dumps(config), template.name: ENDLESS_TEMPLATE + own}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in changed.items():
            Path(folder, name).write_text(text)
        for file in source.iterdir():
            if file.name not in changed:
                Path(folder, file.name).symlink_to(file.resolve())
        yield Path(folder), ModelLimits(config["max_position_embeddings"], tokenizer.size)


def run(options: argparse.Namespace, length: int | None, cases: list[str]) -> list[CaseResult]:
    async def run_cases() -> list[CaseResult]:
        return await CaseRunner(system, model_limits, options.seconds).run(cases)

    with _checkpoint(options.model, length) as (folder, model_limits):
        system = BulkheadServer(
            {"model": str(folder), "max_model_len": model_limits.length, "max_logprobs": limits.MAX_LOGPROBS}
        )
        try:
            with system.running():
                return asyncio.run(run_cases())
        finally:
            system.stop()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"limits: {', '.join(LIMITS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="alone, pair, queue, long, or a pattern of cases (default: all)",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--seconds",
        type=float,
        default=2.5,
        help="after which a pair or a long case is cancelled (default: 2.5)",
    )
    options = parser.parse_args()
    chosen: set[str] = set()
    for pattern in options.cases or ["*"]:
        if not (found := [c for c in CASES if fnmatchcase(c, pattern) or c.startswith(f"{pattern}:")]):
            parser.error(f"no case matches {pattern!r}; they are named as alone:n and pair:n+biases are")
        chosen.update(found)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: list[CaseResult] = []
    for length in (None, _LONG_CONTEXT):
        if cases := [case for case in CASES if case in chosen and case.startswith("long:") == bool(length)]:
            results += run(options, length, cases)
    print(_HEADER, *(result.line() for result in results), sep="\n")
    return int(not all(result.met for result in results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BulkheadError, OSError) as error:
        say(str(error) or "the server did not become idle")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
