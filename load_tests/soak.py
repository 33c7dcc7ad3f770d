"""Random faults under load, on two replicas. It fails if a stream is lost or changed, or anything leaks.

python load_tests/soak.py --faults 100
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
from harness.soak_fleet import Fleet, start_fleet
from harness.soak_streams import Streams

from bulkhead.cli.drill_faults import Fault
from bulkhead.cli.drill_replica import Replica
from bulkhead.errors import Unavailable
from bulkhead.launch.process_scope import is_alive
from bulkhead.polling import wait_until
from bulkhead.supervisor.incidents.reports import list_reports, read_report

TIMEOUT_S = 180
_POLL_S = 0.3
_FAULTS = [
    Fault(part, effect)
    for part in ("rank", "standby", "stub", "tritonserver", "replica")
    for effect in ("killed", "frozen")
]
KINDS = {fault.name: [fault] for fault in [*_FAULTS, Fault("replica", "stopped")]}
KINDS["rank-and-standby"] = [Fault("standby", "frozen"), Fault("rank", "killed")]


class Soak:
    def __init__(self, fleet: Fleet, streams: Streams, rng: random.Random, rest: bool) -> None:
        self.fleet, self.streams, self.rng, self._rest = fleet, streams, rng, rest
        self._processes = len(fleet.processes())

    def inject(self, faults: Sequence[Fault]) -> None:
        """Hit a replica that has streams, and wait until all is as it was."""
        replica, rank = self.rng.choice(self.fleet.replicas), self.rng.randrange(2)
        time.sleep(self.rng.uniform(0, 0.2))
        self.wait(lambda: replica.metrics().total("bulkhead_requests_running"), "streams on the replica")
        victims = wait_until(lambda: _victims(faults, replica, rank), TIMEOUT_S, "the victims")
        hit = [process for processes in victims for process in processes]
        with contextlib.ExitStack() as lasting:
            for fault, processes in zip(faults, victims, strict=True):
                lasting.enter_context(fault.injected(processes))
            finished = list(self.streams.finished)
            self.wait(lambda: all(map(int.__gt__, self.streams.finished, finished)), "the open streams")
        with self.streams.resting() if self._rest else contextlib.nullcontext():
            self._await_recovery(faults, replica, hit)

    def _await_recovery(self, faults: Sequence[Fault], replica: Replica, hit: list[psutil.Process]) -> None:
        if faults != KINDS["replica-frozen"]:
            self.wait(lambda: not any(map(is_alive, hit)), "the end of the victims")
        if not replica.is_running and faults[0].part == "replica":
            self.wait(lambda: not replica.processes(), "the end of the replica's processes")
            replica.start()
        self.wait(self.fleet.is_settled, "the replicas to settle")
        # Now, since a later restart would hide a leak.
        self.wait(lambda: len(self.fleet.processes()) == self._processes, f"{self._processes} processes")

    def wait(self, condition: Callable[[], object], what: str) -> None:
        """Slowly, since a look at the processes takes time from the servers."""
        wait_until(lambda: self.streams.problems or condition() or time.sleep(_POLL_S), TIMEOUT_S, what)


def _victims(faults: Sequence[Fault], replica: Replica, rank: int) -> list[list[psutil.Process]]:
    """Empty while the replica replaces a rank that a busy machine has starved."""
    try:
        return [fault.victims(replica, rank) for fault in faults]
    except Unavailable:
        return []


def _deal(kinds: Sequence[str], rng: random.Random) -> Iterator[str]:
    """Every kind comes once before any comes again."""
    while True:
        yield from rng.sample(kinds, len(kinds))


def _take_reports(folder: Path) -> Iterator[str]:
    for path in list_reports(folder):
        incident = read_report(path)
        path.unlink()
        yield f"{incident.role} {incident.cause}: {incident.action}"


def _idle_resources(fleet: Fleet, expected: dict[str, float] | None = None) -> dict[str, float]:
    """Gauges lag and connections take a moment to close. What stays taken shows in the result."""
    last: dict[str, float] = {}

    def is_steady() -> bool:
        nonlocal last
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            earlier, last = last, fleet.resources()
            return last == (expected or earlier) and not last["open requests"] and fleet.is_settled()
        return False

    with contextlib.suppress(TimeoutError):
        wait_until(is_steady, 30)
    return last


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=24, help="the longest answer")
    parser.add_argument("--hang-timeout", type=float, default=2.0, metavar="SECONDS")
    line = "send no new request while a replica starts, which is quicker on few cores"
    parser.add_argument("--rest", action="store_true", help=line)
    options = parser.parse_args(arguments)
    rng, kinds, actions = random.Random(options.seed), Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        reports = Path(scratch, "reports")
        settings = {"model": options.model, "tensor_parallel_size": 2, "max_restarts": 10 * options.faults}
        settings |= {"hang_timeout_s": options.hang_timeout, "incident_dir": reports}
        # The replicas share this machine's memory and cores.
        settings |= {"gpu_memory_utilization": 0.4, "threads": 1}
        with start_fleet(Path(scratch), settings) as fleet:
            wait_until(
                lambda: fleet.is_settled() or time.sleep(_POLL_S), 5 * TIMEOUT_S, "the replicas to start"
            )
            streams = Streams(fleet.address, rng, options.tokens, TIMEOUT_S)
            soak, before = Soak(fleet, streams, rng, options.rest), _idle_resources(fleet)
            with streams:
                for number, kind in zip(
                    range(1, options.faults + 1), _deal(options.kinds, rng), strict=False
                ):
                    print(f"{time.strftime('%H:%M:%S')} fault {number}: {kind}", file=sys.stderr)
                    kinds[kind] += 1
                    try:
                        soak.inject(KINDS[kind])
                    except (TimeoutError, Unavailable) as error:
                        streams.problems.append(str(error))
                    actions.update(_take_reports(reports))
                    if streams.problems:
                        print(*(replica.log[-4000:] for replica in fleet.replicas), sep="\n", file=sys.stderr)
                        break
            after = before if streams.problems else _idle_resources(fleet, before)
            actions.update(_take_reports(reports))
            counts = f"{sum(streams.finished):,} streams, {fleet.resumed():,} resumed"

    print(f"{kinds.total()} faults, {counts}, {len(streams.problems)} lost or changed")
    for title, counter in (("faults", kinds), ("incidents", actions)):
        print(f"{title}:", *(f"  {count:4} {name}" for name, count in sorted(counter.items())), sep="\n")
    for name in before | after:
        print(f"{name}: {before.get(name, 0):g} before, {after.get(name, 0):g} after")
    for problem in dict.fromkeys(streams.problems):
        print(problem, file=sys.stderr)
    return int(bool(streams.problems) or before != after)


if __name__ == "__main__":
    sys.exit(main())
