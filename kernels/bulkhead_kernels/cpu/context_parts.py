"""How a context is cut, so that threads can share it and its result is still the same as one thread's.

Stripes of consecutive positions are dealt to `PARTS` parts in turn. Each part has a softmax of its own, and
the parts are merged in the order of their numbers. Both depend only on positions, and a part in which a token
sees nothing adds an exact zero. A context of any length needs no more than `PARTS` partial results.
"""

from collections.abc import Iterator

from bulkhead_kernels.cpu.native.flow import loop
from bulkhead_kernels.cpu.native.values import Value, minimum, select

PARTS = 16
TASKS_PER_THREAD = 4
"""With this many equal tasks each, threads finish close enough together."""


class ContextParts:
    """The parts that hold the positions from `oldest` to `newest`. Index 0 is the part of `oldest`."""

    def __init__(self, oldest: Value, newest: Value, stripe: int) -> None:
        self._first, self._stripe = oldest // stripe, stripe
        self.count = minimum(newest // stripe - self._first + 1, PARTS)

    def index(self, position: Value) -> Value:
        return (position // self._stripe - self._first) & (PARTS - 1)

    def start(self, index: Value) -> Value:
        """Where a part's first stripe begins."""
        return (self._first + index) * self._stripe

    def in_merge_order(self) -> Iterator[Value]:
        lowest = minimum(-self._first & (PARTS - 1), self.count)
        for index in loop(lowest, lowest + self.count):
            yield select(index < self.count, index, index - self.count)
