"""What work of some size has lately cost. Where that is not known, the estimate errs low.

So whatever might pay is tried and then measured. Measurements expire, since contexts and the machine's load
change, and a size that has once been slow would otherwise never be tried again. Time is counted in steps.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from itertools import accumulate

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
        """Seconds by size. More work takes no less time than less does, and no more time for each unit."""
        known = {
            size: min(seconds)
            for size, seconds in sorted(self._seconds.items())
            if len(seconds) >= _NEEDED and self._expiry[size] > now
        }
        sizes = list(known)
        of_smaller = list(accumulate(known.values(), max, initial=0.0))
        rate_of_larger = list(accumulate((known[size] / size for size in sizes[::-1]), max, initial=0.0))

        def estimate(size: int) -> float:
            if (size := _rounded(size)) in known:
                return known[size]
            place = bisect_left(sizes, size)
            return max(of_smaller[place], size * rate_of_larger[len(sizes) - place])

        return estimate
