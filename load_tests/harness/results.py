"""From alternating runs to a figure, its spread and whether it meets its target."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

from msgspec import Struct

Each = TypeVar("Each")
HEADER = "| Measure | Result | Measured | Against | Target | Met |\n|---|---|---|---|---|---|"


class Goal(Struct, frozen=True):
    """For the ratio to a baseline where there is one, and else for the figure itself."""

    kind: Literal["at least", "at most", "under", "no loss beyond the noise"]
    bound: float = 1.0


class Result(Struct, frozen=True):
    """`measured` and `against` have a figure for each round."""

    title: str
    unit: str
    goal: Goal
    measured: list[float]
    against: list[float]
    peer: str = ""
    """Whose figures `against` holds, if they are another project's."""

    @property
    def values(self) -> list[float]:
        # The machine drifts, so a run is compared only with its neighbour.
        if self.against:
            return [ours / theirs for ours, theirs in zip(self.measured, self.against, strict=True)]
        return self.measured

    @property
    def met(self) -> bool | None:
        """None if it cannot be told: one round shows no noise."""
        value, goal = statistics.median(self.values), self.goal
        if goal.kind == "no loss beyond the noise":
            if len(self.measured) == 1:
                return None
            return value >= 1 - (max(self.against) - min(self.against)) / statistics.median(self.against)
        if goal.kind == "at least":
            return value >= goal.bound
        return value <= goal.bound if goal.kind == "at most" else value < goal.bound

    def line(self) -> str:
        """A row of a Markdown table."""
        unit, goal = f" {self.unit}", self.goal
        if self.against:
            cells = [
                _spread(self.values, 2, "x"),
                _spread(self.measured, 1, unit),
                _spread(self.against, 1, unit) + (f", {self.peer}" if self.peer else ""),
            ]
            unit = "x"
        else:
            cells = [_spread(self.measured, 1, unit), "", ""]
        target = goal.kind if goal.kind.startswith("no loss") else f"{goal.kind} {goal.bound:,g}{unit}"
        met = {True: "yes", False: "NO", None: "?"}[self.met]
        return f"| {' | '.join([self.title, *cells, target, met])} |"


def alternate(systems: Sequence[Each], rounds: int) -> Iterator[tuple[int, Each]]:
    """A B, B A, A B: no system always has the earlier turn."""
    for number in range(rounds):
        for system in systems[:: -1 if number % 2 else 1]:
            yield number, system


def _spread(values: Sequence[float], digits: int, unit: str) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 1000 else max(digits, 2) if middle < 10 else digits
    span = f" ({min(values):,.{digits}f} to {max(values):,.{digits}f})" if len(values) > 1 else ""
    return f"{middle:,.{digits}f}{unit}{span}"
