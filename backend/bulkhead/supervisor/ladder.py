"""Which rung a fault leads to: swap, replay or unload."""

from typing import Literal, NamedTuple

from bulkhead.supervisor.faults import Cause

Rung = Literal["swap", "replay", "unload"]
WINDOW_S = 600
_CREDIT = 3
"""Convicting a request takes this many faults after the first, which it may run up beyond the limit."""
_SPOILING: tuple[Cause, ...] = ("device", "disagreement", "host")


class Suspicion(NamedTuple):
    """What the engine makes of a fault. Requests go by their number of arrival."""

    suspects: frozenset[int] = frozenset()
    """The requests that were in the lost steps."""
    repeated: bool = False
    """Whether one of them was in a step that an earlier fault lost, and has not got past it since."""
    convicted: int | None = None


class Ladder:
    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._restarts: list[tuple[float, frozenset[int]]] = []

    def choose(self, now: float, cause: Cause, suspicion: Suspicion, memory_is_sound: bool) -> Rung:
        """`memory_is_sound` if it outlives the ranks, and the ranks that failed had committed a step."""
        self._restarts = [restart for restart in self._restarts if now - restart[0] < WINDOW_S]
        credit = _CREDIT if suspicion.repeated and self._max_restarts else 0
        if len(self._restarts) >= self._max_restarts + credit:
            return "unload"
        self._restarts.append((now, suspicion.suspects))
        return "swap" if memory_is_sound and cause not in _SPOILING and not suspicion.repeated else "replay"

    def refund(self, convicted: int) -> None:
        """Call this once ranks have run a step without the request: only then was it the cause."""
        self._restarts = [restart for restart in self._restarts if convicted not in restart[1]]
