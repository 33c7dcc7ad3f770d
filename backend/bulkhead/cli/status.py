"""`bulkhead status`: a server's models at a glance, from its metrics page."""

import contextlib
import sys
import time
from typing import NamedTuple

from bulkhead.cli.addresses import add_address, address
from bulkhead.cli.arguments import Parser
from bulkhead.cli.probe import serves, working_stubs
from bulkhead.cli.terminal import one_line, show, table
from bulkhead.client import Metrics, fetch_metrics
from bulkhead.errors import Unavailable

_INTERVAL_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_HEADINGS = ("model", "state", "ranks", "standbys", "running", "waiting", "KV use", "tokens/s", "restarts")
_NO_FIGURES = ("-",) * len(_HEADINGS[2:-1])


class Reading(NamedTuple):
    page: Metrics
    time: float
    stubs: list[list[str]] | None = None
    """Known only beside the server. A dead stub leaves its metrics as they were."""


def main(arguments: list[str]) -> None:
    parser = Parser("status")
    parser.add_argument("--watch", action="store_true", help="show it anew every second, until Ctrl-C")
    add_address(parser)
    options = parser.parse(arguments)
    where = address(options, "metrics")
    if not options.watch:
        before = _read(where)
        time.sleep(_INTERVAL_S)
        show(describe(before, _read(where)))
        return

    last: Reading | None = None
    while True:
        try:
            now = _read(where)
            text, last = describe(last, now), now
        except Unavailable as error:
            text, last = one_line(error.reason), None
        if sys.stdout.isatty():
            sys.stdout.write(_CLEAR_SCREEN)
        show(f"{time.strftime('%H:%M:%S')}  {where}\n{text}\n")
        time.sleep(_INTERVAL_S)


def _read(where: str) -> Reading:
    try:
        page, now = fetch_metrics(where), time.monotonic()
    except Unavailable as error:
        raise Unavailable(
            f"{error.reason}; start bulkhead serve, or check --host and --metrics-port"
        ) from None
    host, _, port = where.rpartition(":")
    if host in ("127.0.0.1", "localhost", "[::1]"):
        with contextlib.suppress(Unavailable):
            return Reading(page, now, working_stubs(int(port)))
    return Reading(page, now)


def describe(before: Reading | None, now: Reading) -> str:
    # Counters outlast an unload, so a model that has failed is still listed.
    models = sorted({labels.get("model", "") for labels, _ in now.page.series("bulkhead_steps_total")})
    if not models:
        return "This server has loaded no Bulkhead model."
    return table([_HEADINGS, *(_row(model, before, now) for model in models)])


def _row(model: str, before: Reading | None, now: Reading) -> tuple[str, ...]:
    page = now.page
    states = {labels.get("state", "") for labels, on in page.series("bulkhead_state", model=model) if on}
    if not states:
        return model, "unloaded", *_NO_FIGURES, _restarts(page, model)
    if now.stubs is not None and not any(serves(stub, model) for stub in now.stubs):
        return model, "stub dead", *_NO_FIGURES, _restarts(page, model)
    speed = "-"
    if before:
        counter = "vllm:prompt_tokens_total" if _is_encoder(page, model) else "vllm:generation_tokens_total"
        then, total = (seen.page.total(counter, model=model) for seen in (before, now))
        speed = f"{max(0.0, total - then) / (now.time - before.time):,.0f}"
    return (
        model,
        ", ".join(sorted(states)),
        *(
            str(len(page.series("bulkhead_rank_pid", model=model, role=role)))
            for role in ("active", "standby")
        ),
        *(f"{page.total(f'bulkhead_requests_{part}', model=model):,.0f}" for part in ("running", "waiting")),
        "-" if _is_encoder(page, model) else _cache_use(page, model),
        speed,
        _restarts(page, model),
    )


def _is_encoder(page: Metrics, model: str) -> bool:
    return [blocks for _, blocks in page.series("bulkhead_kv_cache_blocks", model=model)][:1] == [0]


def _cache_use(page: Metrics, model: str) -> str:
    """A hybrid's requests may wait for state slots while its KV cache is nearly empty."""
    blocks, slots = (
        max((usage for _, usage in page.series(f"bulkhead_{name}_usage", model=model)), default=0.0)
        for name in ("kv_cache", "recurrent_state")
    )
    is_hybrid = page.total("bulkhead_recurrent_state_slots", model=model)
    return f"{blocks:.0%}, states {slots:.0%}" if is_hybrid else f"{blocks:.0%}"


def _restarts(page: Metrics, model: str) -> str:
    series = page.series("bulkhead_restarts_total", model=model)
    causes = sorted({labels.get("cause", "") for labels, count in series if count})
    counts = (f"{page.total('bulkhead_restarts_total', model=model, cause=c):.0f} {c}" for c in causes)
    return ", ".join(counts) or "0"
