"""`bulkhead serve`: a real tritonserver, from the download to the last stream."""

import argparse
import contextlib
import logging
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bulkhead.cli import serve_output
from bulkhead.cli.addresses import HOST, MODEL_NAME_HELP, PORTS
from bulkhead.cli.arguments import Parser, normalize_settings
from bulkhead.cli.serve_target import prepare_target
from bulkhead.cli.terminal import WaitIndicator, say, show_warnings
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.launch import Server, access, find_tritonserver, traces
from bulkhead.launch.gateway import Gateway
from bulkhead.launch.healer import Healer
from bulkhead.launch.healing_mark import HealingMark
from bulkhead.launch.health_monitor import HealthMonitor
from bulkhead.launch.ports import claim_ports, reachable
from bulkhead.values import integer, number


def main(arguments: list[str]) -> None:
    options = _parse(arguments)
    show_warnings(logging.INFO)
    # A shell starts a background job with SIGINT ignored, and Python would leave it so.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    flags, exit_timeout_s = _read_flags(options.flags)
    restricted = restricts(options.host, options.restrict)
    if restricted:
        flags += access.restriction_flags()
    # What can fail at once should do so before a long download.
    wanted = {name: getattr(options, f"{name}_port") for name in (*PORTS, "openai")}
    ports = claim_ports(options.host, {name: port for name, port in wanted.items() if port is not None})
    gateway = None
    if "openai" in ports:
        grpc_address, endpoint = (
            reachable(options.host, ports["grpc"]),
            _take_traces_endpoint(options.settings),
        )
        gateway = Gateway(options.host, ports["openai"], grpc_address, exit_timeout_s, endpoint)
    find_tritonserver()
    settings = normalize_settings(options.settings, options.target)
    models = prepare_target(options.target, options.name, settings, flags)

    log = serve_output.LogFilter(options.verbose)
    server = Server(
        models,
        host=options.host,
        http_port=ports["http"],
        grpc_port=ports["grpc"],
        metrics_port=ports["metrics"],
        overrides=settings if isinstance(models, Path) else None,
        flags=flags,
        exit_timeout_s=exit_timeout_s,
        # The engine has deadlines of its own, which go by progress and so suit a model of any size.
        ready_timeout_s=float("inf"),
        on_line=log.show,
    )
    signals = _Signals()
    try:
        _load(server, gateway, models, signals)
        healer = Healer(server, options.max_reloads, options.max_server_restarts, options.heal_backoff_s)
        with contextlib.closing(healer):
            serve_output.summarize(server, gateway, restricted)
            _watch(healer, gateway, HealingMark(ports["metrics"]), log, signals)
            if healer.server_is_down:
                raise KeyboardInterrupt
        signals.raise_if_interrupted()
        say(f"Stopping: open streams have {exit_timeout_s:g} s to finish. Ctrl-C ends them now.")
        if gateway:
            gateway.begin_drain()
        server.drain(signals.raise_if_interrupted)
        if server.was_killed:
            raise server.exit_error()
        if gateway:
            gateway.finish_drain(signals.raise_if_interrupted)
    except KeyboardInterrupt:
        say("Stopping.")
    finally:
        if gateway:
            gateway.stop()
        server.stop()


def restricts(host: str, asked: bool | None) -> bool:
    """Whether Triton's control calls get a key. `asked` is the user's own choice, if there is one."""
    return not access.is_loopback(host) if asked is None else asked


class _Signals:
    """Records signals for the main loop to act on, so that none can interrupt the cleanup."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        signums = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signums.append(signal.SIGHUP)
        for signum in signums:
            signal.signal(signum, lambda received, _: self.received.add(received))

    def raise_if_interrupted(self) -> None:
        if signal.SIGINT in self.received:
            raise KeyboardInterrupt


def _load(
    server: Server, gateway: Gateway | None, models: Path | Mapping[str, Mapping[str, Any]], signals: _Signals
) -> None:
    progress = WaitIndicator(
        f"Loading {models if isinstance(models, Path) else next(iter(models.values()))['model']}"
    )

    def tick() -> None:
        if signals.received:
            raise KeyboardInterrupt
        if server.was_killed:
            raise server.exit_error()
        monitor.tick()
        monitor.check_start()
        progress.tick()

    server.start()
    monitor = HealthMonitor(server)
    try:
        server.wait_until_ready(tick)
        if gateway:
            gateway.start()
            gateway.wait_until_ready(tick)
    finally:
        progress.clear()


def _watch(
    healer: Healer, gateway: Gateway | None, mark: HealingMark, log: serve_output.LogFilter, signals: _Signals
) -> None:
    """Until a signal comes."""
    while not signals.received:
        healer.poll()
        mark.set(healer.is_healing)
        log.set_serving(not healer.server_is_down)
        if gateway and (status := gateway.status) is not None:
            gateway.restart()
            say(f"The gateway ended with status {status}, and starts again.")
        time.sleep(0.03 if healer.is_healing else 0.2)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser("serve", usage="%(prog)s TARGET [options] [--SETTING VALUE ...] [-- tritonserver flags]")
    parser.add_argument("target", metavar="TARGET", help="a hub id, a model folder or a model repository")
    parser.add_argument("--name", help=MODEL_NAME_HELP)
    parser.add_argument("--host", default=HOST, help="the address to listen on (default: %(default)s)")
    for name, port in PORTS.items():
        line = f"default: {port}; 0 picks a free one"
        parser.add_argument(f"--{name}-port", type=int, default=port, metavar="PORT", help=line)
    line = "also serve an OpenAI-style API there; 0 picks a free one"
    parser.add_argument("--openai-port", type=int, metavar="PORT", help=line)
    parser.add_argument(
        "--restrict",
        action=argparse.BooleanOptionalAction,
        help=f"ask for ${access.KEY_VARIABLE} on Triton's control calls (default: when beyond loopback)",
    )
    for flag, what in (
        ("--max-reloads", "heal a model whose stub has died or is stuck"),
        ("--max-server-restarts", "restart a tritonserver that has died or is frozen"),
    ):
        line = f"how often in 10 minutes to {what}, before serve exits; 0 never does (default: %(default)s)"
        parser.add_argument(flag, default=5, metavar="N", help=line)
    line = "the wait before a second try in a row, which doubles for later ones (default: %(default)s)"
    parser.add_argument("--heal-backoff-s", default=1, metavar="SECONDS", help=line)
    parser.add_argument("--verbose", action="store_true", help="show all of Triton's log")
    parser.add_settings()
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse(arguments[:split])
    options.flags = arguments[split + 1 :]
    options.max_reloads = integer(0)("--max-reloads", options.max_reloads)
    options.max_server_restarts = integer(0)("--max-server-restarts", options.max_server_restarts)
    options.heal_backoff_s = number(0, 3600)("--heal-backoff-s", options.heal_backoff_s)
    return options


def _take_traces_endpoint(settings: dict[str, Any]) -> str | None:
    """It is one of vLLM's keys, which are accepted with any value, so a wrong one only turns tracing off."""
    url = settings.pop("otlp_traces_endpoint", None)
    try:
        return None if url is None else traces.check_endpoint(url)
    except BulkheadError as error:
        say(f"The gateway does not trace: {error.reason}")
        return None


def _read_flags(given: list[str]) -> tuple[list[str], float]:
    """Take the exit timeout out of Triton's flags, and refuse those that would hide the server from us."""
    flags, exit_timeout_s = [], 30.0
    words = iter(given)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == "--exit-timeout-secs":
            exit_timeout_s = number(0, 86_400)(flag, value if equals else next(words, ""))
        elif flag in (f"--{name}-port" for name in PORTS):
            raise InvalidArgument(f"put {flag} before the --")
        elif flag in (f"--{name}-address" for name in PORTS):
            raise InvalidArgument(f"use --host in place of {flag}")
        elif flag in ("--allow-http", "--backend-directory"):
            raise InvalidArgument(f"serve sets {flag} itself; to choose it, run bulkhead tritonserver")
        else:
            flags.append(word)
    return flags, exit_timeout_s
