"""Running rows: each system starts once, and the systems of one load take turns."""

import secrets
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby, permutations
from operator import itemgetter

from msgspec import Struct

from bulkhead.bench.result import LoadResult
from bulkhead.bench.target import BenchRequest
from bulkhead.errors import Unavailable

from .factory import PEERS, SystemFactory
from .processor import describe_processor
from .prompts import requests_for
from .results import Result, alternate
from .rows import UNITS, Row, Workload
from .systems import System

_ATTEMPTS = 4
_TRIAL_ROUNDS, _FAR_BEHIND = 2, 0.8


class Run(Struct):
    point: LoadResult
    figures: dict[str, float]
    cpu_seconds: dict[str, float]
    """By the kind of process."""


class RowOutcome(Struct):
    result: Result
    runs: dict[str, list[Run]]
    """By system."""
    processor: str = ""
    peers: dict[str, str] = {}
    """Each one's name and version, by system."""


def plan(rows: Mapping[str, Row]) -> list[tuple[Workload, list[str]]]:
    """Groups of runs: a load, and the systems that take turns at it, each near its baselines."""
    groups: list[list[Row]] = []
    for row in rows.values():
        shared = [group for group in groups if group[0].load == row.load and _names([row]) & _names(group)]
        if shared:
            shared[0] += [row, *chain.from_iterable(shared[1:])]
            groups = [group for group in groups if group not in shared[1:]]
        else:
            groups.append([row])
    return [(group[0].load, _closest_order(group)) for group in groups]


def _names(rows: Iterable[Row]) -> set[str]:
    return {name for row in rows for name in (row.system, *row.baselines)}


def _closest_order(rows: list[Row]) -> list[str]:
    """The machine drifts, so systems that are compared should run close together."""
    pairs = {(row.system, baseline) for row in rows for baseline in row.baselines}

    def distance(order: tuple[str, ...]) -> int:
        return sum((order.index(one) - order.index(other)) ** 2 for one, other in pairs)

    return list(min(permutations(sorted(_names(rows))), key=distance))


def run_rows(
    rows: Mapping[str, Row], factory: SystemFactory, rounds: int, log: Callable[[str], None]
) -> Iterator[tuple[str, RowOutcome]]:
    """Gives a row's outcome so far after each of its rounds."""
    groups, seed = plan(rows), secrets.token_hex(8)
    systems: dict[str, System] = {}
    with ExitStack() as started:
        for index, (load, names) in enumerate(groups):
            for name in set(names) - set(systems):
                systems[name] = factory.make(name, load)
                started.callback(systems[name].stop)
            group = {name: row for name, row in rows.items() if row.load == load and row.system in names}
            runs: dict[str, list[Run]] = {name: [] for name in names}
            for number, turns in groupby(alternate(names, rounds), key=itemgetter(0)):
                needed = {name for row in group.values() for name in (row.system, *_contenders(row, runs))}
                for name in set(names) - needed:
                    systems[name].stop()
                order = {name: systems[name] for _, name in turns if name in needed}
                for name, run in run_round(order, load, factory, f"{seed} {index}", log, number).items():
                    runs[name].append(run)
                for name, row in group.items():
                    partial = f", after {number + 1} of {rounds} rounds" * (number + 1 < rounds)
                    yield name, _outcome(replace(row, title=row.title + partial), runs, systems)
            needed = {name for _, later in groups[index + 1 :] for name in later if name not in PEERS}
            for name in set(systems) - needed:
                systems.pop(name).stop()


def _contenders(row: Row, runs: Mapping[str, list[Run]]) -> list[str]:
    """The row's baselines, without those that were far behind in each of the first rounds."""
    speeds = {name: [run.point.tokens_per_s for run in runs[name][:_TRIAL_ROUNDS]] for name in row.baselines}
    best = [max(each) for each in zip(*speeds.values(), strict=True)]
    return [
        name
        for name, own in speeds.items()
        if len(own) < _TRIAL_ROUNDS
        or any(speed > _FAR_BEHIND * top for speed, top in zip(own, best, strict=True))
    ]


def run_round(
    order: Mapping[str, System],
    load: Workload,
    factory: SystemFactory,
    seed: str,
    log: Callable[[str], None],
    number: int = 0,
) -> dict[str, Run]:
    """llama-server fails a request whose answer is not UTF-8. All systems then go again, on other prompts."""
    for attempt in range(_ATTEMPTS):
        runs = {}
        for name, system in order.items():
            requests = requests_for(load, factory.model_of(name), f"{seed} {number} {attempt}", number)
            try:
                runs[name] = (
                    _time_start(system, requests) if load.kind == "start" else _run(system, requests, load)
                )
            except Unavailable as error:
                if name not in PEERS or "answered 500" not in error.reason or attempt == _ATTEMPTS - 1:
                    raise
                log(f"{name} failed, so the round starts again: {error}")
                break
            log(_describe(name, runs[name]))
        else:
            break
    return runs


def _run(system: System, requests: list[BenchRequest], load: Workload) -> Run:
    with system.running():
        before = system.cpu_seconds()
        point = _require_no_failures(system.measure(requests, load.streams))
        spent = {kind: round(total - before.get(kind, 0), 2) for kind, total in system.cpu_seconds().items()}
        figures = {"tokens_per_s": point.tokens_per_s}
        if point.first_token_ms:
            figures["first_token_ms"] = point.first_token_ms.median
        return Run(point, figures | system.figures(), spent)


def _time_start(system: System, requests: list[BenchRequest]) -> Run:
    started = time.perf_counter()
    system.start()
    point = _require_no_failures(system.measure(requests, 1))
    run = Run(point, {"start_s": time.perf_counter() - started}, system.cpu_seconds())
    system.stop()
    return run


def _require_no_failures(point: LoadResult) -> LoadResult:
    if point.failed:
        raise Unavailable(f"{point.failed:,} requests failed, the first with {point.first_error}")
    return point


def _outcome(row: Row, runs: Mapping[str, list[Run]], systems: Mapping[str, System]) -> RowOutcome:
    used = {name: list(runs[name]) for name in (row.system, *row.baselines)}
    figures = {name: [run.figures[row.figure] for run in each] for name, each in used.items()}
    peers = {name: systems[name].version for name in used if systems[name].version}
    fastest = max(_contenders(row, runs), key=lambda name: statistics.median(figures[name]), default="")
    result = Result(
        row.title,
        UNITS[row.figure],
        row.goal,
        figures[row.system],
        figures.get(fastest, []),
        peers.get(fastest, ""),
    )
    return RowOutcome(result, used, describe_processor(), peers)


def _describe(name: str, run: Run) -> str:
    point = run.point
    cpu = {**run.cpu_seconds, "client": point.client_cores * point.seconds}
    spent = ", ".join(f"{kind} {seconds:.2f}" for kind, seconds in cpu.items() if seconds >= 0.005)
    figure = "start_s" if "start_s" in run.figures else "tokens_per_s"
    shown = f"{run.figures[figure]:,.1f} {UNITS[figure]}"
    return f"{name:<18}{point.load:<12}{shown:>18}  in {point.seconds:4.1f} s; CPU seconds: {spent}"
