"""What work of some size has lately cost. Past the largest size so far, the estimate errs low.

So whatever might pay is tried and then measured. Measurements expire, since contexts and the machine's load
change, and a size that has once been slow would otherwise never be tried again. Time is counted in steps.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable

_KEPT, _NEEDED = 3, 2
"""The least of the last few measurements counts, and never one alone: noise only adds time."""
_LIFE_STEPS = 512
_SIZE_BITS = 4


def _rounded(size: int) -> int:
    dropped = max(0, size.bit_length() - _SIZE_BITS)
    return size >> dropped << dropped


class MeasuredCosts:
    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = {}
        self._expiry: dict[int, int] = {}

    def record(self, size: int, seconds: float, now: int) -> None:
        size = _rounded(size)
        if self._expiry.get(size, now) <= now:
            self._seconds[size] = deque(maxlen=_KEPT)
        self._seconds[size].append(seconds)
        self._expiry[size] = now + _LIFE_STEPS

    def curve(self, now: int) -> Callable[[int], float]:
        """Seconds by size.

        Small work waits for memory and large work for arithmetic. So between two measured sizes the cost is
        taken to stay level, and then to rise as steeply as it does on the way to the largest.
        """
        known = {
            size: min(seconds)
            for size, seconds in sorted(self._seconds.items())
            if len(seconds) >= _NEEDED and self._expiry[size] > now
        }
        sizes, costs = [0, *known], [0.0, *known.values()]

        def estimate(size: int) -> float:
            if (size := _rounded(size)) in known:
                return known[size]
            if (above := bisect_left(sizes, size, lo=1)) == len(sizes):
                return costs[-1]
            slope = (costs[-1] - costs[above - 1]) / (sizes[-1] - sizes[above - 1])
            return max(costs[above - 1], costs[above] - slope * (sizes[above] - size))

        return estimate
