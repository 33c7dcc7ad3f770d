"""What a drill prints."""

from collections.abc import Sequence
from typing import NamedTuple

from bulkhead.cli.drill_bystander import Bystander
from bulkhead.cli.drill_run import Drill, Outcome
from bulkhead.cli.terminal import one_line, say, show, table


class Row(NamedTuple):
    """A round's outcome, with the times that its pause is to be compared with."""

    outcome: Outcome
    recompute_s: float | None = None
    warm_start_s: float | None = None
    bystander: Bystander | None = None

    @property
    def passed(self) -> bool:
        return self.outcome.passed and not (self.bystander and self.bystander.failures)


def show_results(model: str, drill: Drill, context: int, rows: Sequence[Row]) -> None:
    info = drill.info
    ranks = f"{_count(info.ranks, 'rank')} with{'' if drill.has_standbys else 'out'} standbys"
    show(one_line(f"{model} on {info.device}, {ranks}"))
    work = f"{context:,} tokens of context and {drill.tokens:,} new"
    if not drill.generates:
        work = f"{drill.tokens:,} texts of {context:,} tokens"
    show(f"{_count(rows[0].outcome.streams, 'stream')}, each with {work}\n")

    compared = "text" if drill.generates else "answers"
    headings = ["fault", "noticed in", "clients paused", "action", compared]
    lines = [[*_cells(row.outcome), _yardstick(row)] for row in rows]
    if any(line[-1] for line in lines):
        headings.append("compare the pause with")
    show(table([headings, *(line[: len(headings)] for line in lines)]))
    for other in (row.bystander for row in rows if row.bystander):
        answered = f"{other.requests - other.failures} of {other.requests} requests"
        show(
            f"\nBeside the dead stub, a second model answered {answered}, in {other.slowest_s:.2f} s at most."
        )
    for error in dict.fromkeys(str(error) for row in rows for error in row.outcome.errors):
        say(f"bulkhead drill: {one_line(error)}")


def _cells(outcome: Outcome) -> list[str]:
    fault, streams = outcome.fault, outcome.streams
    if outcome.errors:
        text = f"FAILED in {len(outcome.errors)} of {streams}"
    elif not outcome.passed:
        text = f"DIFFERENT in {outcome.differing} of {streams}"
    elif outcome.differing:
        text = f"complete in {streams}, identical in {streams - outcome.differing}"
    else:
        text = f"identical in {streams} of {streams}"
    part = f"rank {outcome.rank}" if fault.part == "rank" else fault.part
    means = "ptrace" if fault.effect == "unkillable" else fault.signal.name
    return [
        f"{part} {fault.effect} ({means})",
        "-" if outcome.noticed_s is None else f"{outcome.noticed_s:.2f} s",
        "-" if outcome.errors else f"{outcome.pause_s:.2f} s",
        f"{len(outcome.resumed)} moved" if fault.part == "replica" else outcome.action,
        text,
    ]


def _yardstick(row: Row) -> str:
    times = {"warm start": row.warm_start_s, "recompute": row.recompute_s}
    return ", ".join(f"{name} {seconds:.2f} s" for name, seconds in times.items() if seconds is not None)


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
