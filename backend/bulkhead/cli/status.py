"""`bulkhead status`: a server's models at a glance, from its metrics page."""

import contextlib
import sys
import time
from typing import NamedTuple

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bulkhead.cli.addresses import PORTS, add_address, metrics_addresses, port
from bulkhead.cli.arguments import Parser
from bulkhead.cli.probe import serves, working_stubs
from bulkhead.cli.terminal import one_line, show, table
from bulkhead.client import Metrics, fetch_metrics
from bulkhead.client.wire import CHANNEL_OPTIONS
from bulkhead.errors import Unavailable

_INTERVAL_S = 1.0
_READY_TIMEOUT_S = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_HEADINGS = ("model", "state", "ranks", "standbys", "running", "waiting", "KV use", "tokens/s", "restarts")
_NO_FIGURES = ("-",) * len(_HEADINGS[2:-1])


class Reading(NamedTuple):
    page: Metrics
    time: float
    stubs: list[list[str]] | None = None
    """Known only beside the server. A dead stub leaves its metrics as they were."""
    refusing: frozenset[str] = frozenset()
    """Models that Triton sends no more requests to. It does not tell their stubs."""


def main(arguments: list[str]) -> None:
    parser = Parser("status")
    parser.add_argument("--watch", action="store_true", help="show it anew every second, until Ctrl-C")
    parser.add_argument("--name", help="show only this model")
    add_address(parser)
    options = parser.parse(arguments)
    # With only --metrics-port changed, the usual gRPC port would be another server's.
    knows_grpc = (
        options.servers or options.grpc_port != PORTS["grpc"] or port(options, "metrics") == PORTS["metrics"]
    )
    watchers = [
        _Watcher(where, server if knows_grpc else None, options.name)
        for server, where in metrics_addresses(options).items()
    ]
    if not options.watch:
        for watcher in watchers:
            watcher.describe()
        time.sleep(_INTERVAL_S)
        texts = [watcher.describe() for watcher in watchers]
        if len(watchers) == 1 and (error := watchers[0].error):
            raise error
        show(
            texts[0]
            if len(texts) == 1
            else "\n\n".join(f"{w.where}\n{t}" for w, t in zip(watchers, texts, strict=True))
        )
        if errors := sum(watcher.error is not None for watcher in watchers):
            raise Unavailable(f"{errors} of {len(watchers)} replicas did not answer")
        return

    while True:
        texts = [f"{time.strftime('%H:%M:%S')}  {each.where}\n{each.describe()}\n" for each in watchers]
        if sys.stdout.isatty():
            sys.stdout.write(_CLEAR_SCREEN)
        show("\n".join(texts))
        time.sleep(_INTERVAL_S)


class _Watcher:
    """One server, and its last reading."""

    def __init__(self, where: str, grpc_address: str | None, name: str | None) -> None:
        self.where, self._grpc_address, self._name = where, grpc_address, name
        self.error: Unavailable | None = None
        self._last: Reading | None = None

    def describe(self) -> str:
        before, self._last, self.error = self._last, None, None
        try:
            self._last = self._read()
        except Unavailable as error:
            advice = "start bulkhead serve, or check --host and --metrics-port"
            self.error = Unavailable(f"{error.reason}; {advice}")
            return one_line(self.error.reason)
        return describe(before, self._last, self._name)

    def _read(self) -> Reading:
        page, now, stubs = fetch_metrics(self.where), time.monotonic(), None
        host, _, number = self.where.rpartition(":")
        if host in ("127.0.0.1", "localhost", "[::1]"):
            with contextlib.suppress(Unavailable):
                stubs = working_stubs(int(number))
        return Reading(page, now, stubs, self._refusing(page))

    def _refusing(self, page: Metrics) -> frozenset[str]:
        """By the call for readiness, which unlike the repository's index needs no key."""
        if self._grpc_address is None:
            return frozenset()
        models = {labels["model"] for labels, _ in page.series("bulkhead_state")}
        with grpc.insecure_channel(self._grpc_address, CHANNEL_OPTIONS) as channel:
            ask = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelReady
            with contextlib.suppress(grpc.RpcError):
                return frozenset(
                    model
                    for model in models
                    if not ask(service_pb2.ModelReadyRequest(name=model), timeout=_READY_TIMEOUT_S).ready
                )
        return frozenset()


def describe(before: Reading | None, now: Reading, only: str | None = None) -> str:
    # Counters outlast an unload, so a model that has failed is still listed.
    models = sorted({labels.get("model", "") for labels, _ in now.page.series("bulkhead_steps_total")})
    if not models:
        return "This server has loaded no Bulkhead model."
    if only is not None and only not in models:
        return one_line(f"This server has loaded no {only}, but {', '.join(models)}.")
    models = models if only is None else [only]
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
        _state(model, states, now),
        *(
            str(len(page.series("bulkhead_rank_pid", model=model, role=role)))
            for role in ("active", "standby")
        ),
        *(f"{page.total(f'bulkhead_requests_{part}', model=model):,.0f}" for part in ("running", "waiting")),
        "-" if _is_encoder(page, model) else _cache_use(page, model),
        speed,
        _restarts(page, model),
    )


def _state(model: str, states: set[str], now: Reading) -> str:
    is_unloading = model in now.refusing and states <= {"ready", "recovering"}
    parts = ["draining"] if is_unloading else sorted(states)
    old, missing = (
        round(max((value for _, value in now.page.series(f"bulkhead_{name}", model=model)), default=0))
        for name in ("draining_copies", "missing_ranks")
    )
    if missing:
        parts.append("degraded")
    if old:
        parts.append(f"{old} old {'copy' if old == 1 else 'copies'} draining")
    return ", ".join(parts)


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
