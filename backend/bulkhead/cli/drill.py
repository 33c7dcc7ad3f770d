"""`bulkhead drill`: freeze and kill ranks of a server of its own, and show what clients saw."""

import argparse
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from bulkhead import hub
from bulkhead.cli.arguments import Parser, normalize_settings
from bulkhead.cli.drill_run import Drill, Outcome
from bulkhead.cli.serve_target import is_supported, prepare_target
from bulkhead.cli.terminal import WaitIndicator, one_line, say, show, show_warnings, table
from bulkhead.errors import InvalidArgument
from bulkhead.launch import Server, find_tritonserver
from bulkhead.settings import parse_settings
from bulkhead.supervisor.incidents.reports import incident_folder
from bulkhead.values import integer

_NAME = "drill"
_FAULTS = {signal.SIGSTOP: "frozen", signal.SIGKILL: "killed"}


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    streams = integer(1, 1024)("--streams", options.streams)
    context = integer(1, 10_000_000)("--context", options.context)
    show_warnings()
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    find_tritonserver()
    # A drill's reports would push real ones out of the usual folder.
    with tempfile.TemporaryDirectory(prefix="bulkhead-drill-") as scratch:
        settings = normalize_settings({"incident_dir": scratch, **options.settings})
        if settings.get("distributed_executor_backend") == "ray" and os.environ.get("RAY_ADDRESS"):
            raise InvalidArgument("a drill signals only ranks that it has started; unset RAY_ADDRESS for it")
        if any(Path(options.model).expanduser().glob("*/config.pbtxt")):
            raise InvalidArgument(f"{options.model} is a model repository; give a hub id or a model folder")
        if "tensor_parallel_size" not in settings:
            settings["tensor_parallel_size"] = _usual_ranks(options.model, settings)
        server = Server(prepare_target(options.model, _NAME, settings, []), ready_timeout_s=float("inf"))
        try:
            _load(server, options.model)
            with Drill(server, incident_folder(settings["incident_dir"]), streams, context) as drill:
                outcomes = _run(drill)
        finally:
            server.stop()

    info = drill.info
    ranks = f"{_count(info.ranks, 'rank')} with{'' if drill.has_standbys else 'out'} standbys"
    show(one_line(f"{options.model} on {info.device}, {ranks}"))
    work = f"{context:,} tokens of context and {drill.tokens:,} new"
    if not drill.generates:
        work = f"{drill.tokens:,} texts of {context:,} tokens"
    show(f"{_count(streams, 'stream')}, each with {work}\n")
    show(
        table(
            [
                ("fault", "noticed in", "clients paused", "action", "text" if drill.generates else "answers"),
                *map(_row, outcomes),
            ]
        )
    )
    for error in dict.fromkeys(str(error) for outcome in outcomes for error in outcome.errors):
        say(f"bulkhead drill: {one_line(error)}")
    return 1 if any(outcome.errors or outcome.differing for outcome in outcomes) else 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "drill",
        usage="%(prog)s MODEL [options] [--SETTING VALUE ...]",
        epilog="Here --tensor-parallel-size is 2 by default, if the model allows that. "
        "Reports are kept only with --incident-dir.",
    )
    parser.add_argument("model", metavar="MODEL", help="a hub id or a model folder")
    parser.add_argument("--streams", default="8", metavar="N", help="requests at once (default: %(default)s)")
    parser.add_argument(
        "--context", default="100", metavar="N", help="tokens in each prompt (default: %(default)s)"
    )
    parser.add_settings()
    return parser.parse(arguments)


def _usual_ranks(model: str, given: dict[str, Any]) -> int:
    """Two, so that one rank waits for the other, unless the model runs on only one, as in the fallback."""
    settings = parse_settings(normalize_settings({"model": model, **given, "tensor_parallel_size": 2}))
    if settings.model_impl == "transformers":
        return 1
    # A worker_cls may bring a family that the check does not know.
    return 2 if "worker_cls" in given or is_supported(hub.fetch_metadata(settings), settings) else 1


def _load(server: Server, model: str) -> None:
    progress = WaitIndicator(f"Loading {model}")
    server.start()
    try:
        server.wait_until_ready(progress.tick)
    finally:
        progress.clear()


def _run(drill: Drill) -> list[Outcome]:
    drill.run_undisturbed()
    outcomes = [drill.run_with_fault(signal.SIGSTOP, drill.info.ranks - 1)]
    if not outcomes[0].errors:
        outcomes.append(drill.run_with_fault(signal.SIGKILL, 0))
    return outcomes


def _row(outcome: Outcome) -> tuple[str, ...]:
    if outcome.errors:
        text = f"FAILED in {len(outcome.errors)} of {outcome.streams}"
    elif outcome.differing:
        text = f"DIFFERENT in {outcome.differing} of {outcome.streams}"
    else:
        text = f"identical in {outcome.streams} of {outcome.streams}"
    fault = f"rank {outcome.rank} {_FAULTS[outcome.signal]} ({outcome.signal.name})"
    pause = "-" if outcome.errors else f"{outcome.pause_s:.2f} s"
    return fault, f"{outcome.noticed_s:.2f} s", pause, outcome.action, text


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
