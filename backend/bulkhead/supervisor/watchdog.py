"""Watches the boards, on a thread of its own. Work is stalled when nothing has advanced for too long."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable

from bulkhead.supervisor.faults import Fault
from bulkhead.supervisor.group import Group

_TICK_S = 0.05
_LONGEST_TICK_S = 0.25


class Silence:
    """How long one group's state has stayed the same."""

    def __init__(self) -> None:
        self._state: object = None
        self._since = 0.0

    def measure(self, state: object, now: float) -> float:
        if state != self._state:
            self._state, self._since = state, now
        return now - self._since


class Watchdog:
    def __init__(self, groups: Callable[[], list[Group]], on_tick: Callable[[], None]) -> None:
        self._groups, self._on_tick = groups, on_tick
        self._loop = asyncio.get_running_loop()
        self._last_tick = (time.monotonic(), 0.0)
        self._stopping = threading.Event()
        self._loop_ran = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="bulkhead-watchdog", daemon=True)
        self._thread.start()

    def clock(self) -> float:
        """Seconds in which the supervisor ran.

        It stands still while the server is paused or the loop is held up, as the ranks then either
        cannot run or have nobody to take their answers.
        """
        then, counted = self._last_tick
        return counted + min(time.monotonic() - then, _LONGEST_TICK_S)

    def stop(self) -> None:
        self._stopping.set()
        self._loop_ran.set()
        self._thread.join(1)

    def _tick_on_loop(self) -> None:
        self._loop_ran.set()
        self._on_tick()

    def _watch(self) -> None:
        silences: dict[Group, Silence] = {}
        # The error is that of a loop that has closed.
        with contextlib.suppress(RuntimeError):
            while not self._stopping.wait(_TICK_S):
                self._loop_ran.clear()
                self._loop.call_soon_threadsafe(self._tick_on_loop)
                while not (self._loop_ran.wait(1) or self._stopping.is_set()):
                    pass
                self._last_tick = (time.monotonic(), self.clock())
                silences = {group: silences.get(group) or Silence() for group in self._groups()}
                for group, silence in silences.items():
                    self._judge(group, silence)

    def _judge(self, group: Group, silence: Silence) -> None:
        try:
            oldest = group.pending[0]
        except IndexError:
            return
        silent_s = silence.measure((oldest.sequence, group.progress()), self._last_tick[1])
        if silent_s >= oldest.allowance_s and not group.fault:
            fault = Fault("hang", f"made no progress for {silent_s:.1f} s", silent_s=silent_s)
            self._loop.call_soon_threadsafe(group.fail, fault)
