"""`bulkhead drill`: freeze and kill parts of a server of its own, and show what clients saw."""

import argparse
import logging
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bulkhead import hub
from bulkhead.cli.arguments import Parser, normalize_settings
from bulkhead.cli.drill_bystander import Bystander, write_bystander
from bulkhead.cli.drill_faults import FAULTS, Fault
from bulkhead.cli.drill_replica import Replica
from bulkhead.cli.drill_run import Drill
from bulkhead.cli.drill_table import Row, show_results
from bulkhead.cli.serve_target import is_supported, prepare_target
from bulkhead.cli.terminal import WaitIndicator, show_warnings
from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.launch import find_tritonserver, write_model
from bulkhead.settings import parse_settings
from bulkhead.supervisor.incidents.reports import incident_folder
from bulkhead.values import integer, unknown

_NAME = "drill"
_UNKILLABLE = FAULTS["rank-unkillable"]


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    streams = integer(1, 1024)("--streams", options.streams)
    context = integer(1, 10_000_000)("--context", options.context)
    faults = _read_faults(options.faults)
    show_warnings()
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.default_int_handler)
    find_tritonserver()
    with tempfile.TemporaryDirectory(prefix="bulkhead-drill-") as scratch, ExitStack() as replicas:
        settings = _settings(options, faults, scratch)
        if settings["tensor_parallel_size"] == 1 and _UNKILLABLE in faults:
            if options.faults != "all":
                raise InvalidArgument(f"{_UNKILLABLE.name} needs a model on at least 2 ranks")
            faults.remove(_UNKILLABLE)
        repository = Path(scratch, "repository")
        models = prepare_target(options.model, _NAME, settings, [])
        assert isinstance(models, dict)
        write_model(repository, _NAME, models[_NAME])
        # The client would warn of each stream that it resumes.
        show_warnings(logging.ERROR)
        pair = [replicas.enter_context(Replica(repository, [_NAME])) for _ in range(2)]
        _start(pair[0], f"Loading {options.model}")
        drill = Drill(pair[0], incident_folder(settings["incident_dir"]), streams, context)
        drill.run_undisturbed()
        rows: list[Row] = []
        try:
            for row in _run(drill, faults, pair, parse_settings(models[_NAME]).gpu_memory_utilization):
                rows.append(row)
                if row.outcome.errors:
                    break
        except BulkheadError:
            if rows:
                show_results(options.model, drill, context, rows)
            raise
    show_results(options.model, drill, context, rows)
    return 0 if all(row.passed for row in rows) else 1


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "drill",
        usage="%(prog)s MODEL [options] [--SETTING VALUE ...]",
        epilog="Here --tensor-parallel-size is 2 by default, if the model allows that. "
        "Reports are kept only with --incident-dir.",
    )
    parser.add_argument("model", metavar="MODEL", help="a hub id or a model folder")
    line = f"all, or some of: {', '.join(FAULTS)} (default: %(default)s)"
    parser.add_argument("--faults", default="rank-frozen,rank-killed", metavar="NAME,...", help=line)
    parser.add_argument("--streams", default="8", metavar="N", help="requests at once (default: %(default)s)")
    parser.add_argument(
        "--context", default="100", metavar="N", help="tokens in each prompt (default: %(default)s)"
    )
    parser.add_settings()
    return parser.parse(arguments)


def _read_faults(text: str) -> list[Fault]:
    names = list(FAULTS) if text == "all" else text.split(",")
    for name in names:
        if name not in FAULTS:
            raise unknown("fault", name, FAULTS)
    return [fault for name, fault in FAULTS.items() if name in names]


def _settings(options: argparse.Namespace, faults: Sequence[Fault], scratch: str) -> dict[str, Any]:
    # A drill's reports would push real ones out of the usual folder.
    settings = normalize_settings({"incident_dir": scratch, **options.settings}, options.model)
    if settings.get("distributed_executor_backend") == "ray" and os.environ.get("RAY_ADDRESS"):
        raise InvalidArgument("a drill signals only ranks that it has started; unset RAY_ADDRESS for it")
    if any(Path(options.model).expanduser().glob("*/config.pbtxt")):
        raise InvalidArgument(f"{options.model} is a model repository; give a hub id or a model folder")
    if "tensor_parallel_size" not in settings:
        settings["tensor_parallel_size"] = _usual_ranks(options.model, settings)
    if _UNKILLABLE in faults:
        settings.setdefault("min_tensor_parallel_size", 1)
    return settings


def _usual_ranks(model: str, given: dict[str, Any]) -> int:
    """Two, so that one rank waits for the other, unless the model runs on only one, as in the fallback."""
    settings = parse_settings(normalize_settings({"model": model, **given, "tensor_parallel_size": 2}))
    if settings.model_impl == "transformers":
        return 1
    # A worker_cls may bring a family that the check does not know.
    return 2 if "worker_cls" in given or is_supported(hub.fetch_metadata(settings), settings) else 1


def _start(replica: Replica, doing: str) -> float:
    """The seconds until it serves. The engine's own deadlines bound them."""
    replica.stop()
    progress = WaitIndicator(doing)
    replica.start()
    try:
        while not replica.has_started():
            progress.tick()
            time.sleep(0.02)
    finally:
        progress.clear()
    return progress.elapsed_s


def _run(drill: Drill, faults: Sequence[Fault], pair: list[Replica], gpu_share: float) -> Iterator[Row]:
    warm_start_s = None
    for fault in faults:
        if fault.part == "replica":
            _start_both(drill, pair, gpu_share)
            outcome = drill.run_with_fault(fault)
            for replica in set(pair) - set(drill.replicas):
                replica.stop()
            yield Row(outcome, None if outcome.errors else drill.time_recomputing(outcome.resumed))
        elif fault.part == "rank":
            yield Row(drill.run_with_fault(fault))
        else:
            (replica,) = drill.replicas
            # The first start may have compiled kernels, or read the weights from disk.
            warm_start_s = warm_start_s or _start(replica, "Timing a warm start")
            bystander = None
            with ExitStack() as beside:
                if fault.part == "stub":
                    write_bystander(replica.repository, replica.repository.with_name("bystander"))
                    bystander = beside.enter_context(Bystander(replica))
                outcome = drill.run_with_fault(fault)
            recompute_s = None if outcome.errors else drill.time_recomputing(outcome.resumed)
            yield Row(outcome, recompute_s, warm_start_s, bystander)


def _start_both(drill: Drill, pair: list[Replica], gpu_share: float) -> None:
    """On GPUs they share the memory that one had."""
    flags = [] if drill.info.device == "cpu" else [f"--gpu-memory-utilization={gpu_share / 2}"]
    for replica in sorted(pair, key=lambda each: not each.is_running):
        if not replica.is_running or replica.flags != flags:
            replica.flags = flags
            try:
                _start(replica, "Starting a replica")
            except BulkheadError as error:
                advice = "if two replicas do not fit, leave their faults out of --faults"
                raise type(error)(f"{error.reason}; {advice}") from None
    drill.replicas = list(pair)
