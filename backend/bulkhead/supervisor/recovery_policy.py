"""Chooses the recovery action for a fault: swap, replay or unload. Finds the GPU that keeps failing."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from bulkhead.supervisor.health.faults import Cause
from bulkhead.supervisor.hosts.base import DeviceId

RecoveryAction = Literal["swap", "replay", "unload"]
RESTART_WINDOW_S = 600
_MAX_FAILED_CONTROLS = 2
_FAULTS_TO_RETIRE = 3
_FAULTS_TO_RETIRE_BEFORE_UNLOAD = 2
_MAX_PENDING_FAULTS = 64
"""Those that turn out not to be the host's are never asked for again."""
_MAY_CORRUPT_MEMORY: tuple[Cause, ...] = ("device", "disagreement", "host")


class FaultContext(NamedTuple):
    """What the engine knows about a fault when it happens. The defaults count it against the host.

    A control is synthetic work of the same size as the lost work, which tests the host.
    """

    attribution_pending: bool = False
    """Requests were in the lost steps. A `FaultAttribution` follows once they have run again."""
    last_strike: bool = False
    """A request will be failed as the cause if the next control passes."""
    failed_controls: int = 0
    """How many controls in a row have failed, if this fault happened during one."""
    number: int = 0
    """With `attribution_pending`, the number that its attribution will have."""


class FaultAttribution(NamedTuple):
    """What caused a fault: the host, one request, several in one batch, or work that was only slow."""

    source: Literal["host", "request", "combination", "slow"]
    stall_s: float = 0.0
    """For `slow`, how long the work showed no progress when it ran again."""
    number: int = 0


class RecoveryPolicy:
    """Only faults that are attributed to the host count, toward `max_restarts` and against a GPU.

    A fault's `suspect` is the device of its culprit rank.
    """

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._restarts: list[tuple[float, DeviceId | None]] = []
        self._pending_suspects: dict[int, DeviceId | None] = {}
        self._retired: set[DeviceId] = set()
        self.unload_reason = ""

    def choose(
        self,
        now: float,
        cause: Cause,
        context: FaultContext,
        memory_intact: bool,
        suspect: DeviceId | None = None,
    ) -> RecoveryAction:
        """`memory_intact`: weights and cache outlive the ranks, and the failed ranks committed a step."""
        self.unload_reason = self._why_unload(now, context)
        if self.unload_reason:
            return "unload"
        if context.attribution_pending:
            self._pending_suspects[context.number] = suspect
            if len(self._pending_suspects) > _MAX_PENDING_FAULTS:
                del self._pending_suspects[min(self._pending_suspects)]
        else:
            self._restarts.append((now, suspect))
        may_be_corrupt = not memory_intact or cause in _MAY_CORRUPT_MEMORY or context.failed_controls > 0
        return "replay" if may_be_corrupt else "swap"

    def _why_unload(self, now: float, context: FaultContext) -> str:
        self._restarts = [(then, device) for then, device in self._restarts if now - then < RESTART_WINDOW_S]
        if len(self._restarts) >= self._max_restarts:
            return f"max_restarts ({self._max_restarts} in {RESTART_WINDOW_S // 60} minutes) is spent"
        if context.failed_controls >= _MAX_FAILED_CONTROLS:
            return "the ranks fail on work that comes from no client too, so the host is at fault"
        return ""

    def count_restart(self, now: float, number: int = 0) -> None:
        """The fault with this `FaultContext.number` was the host's."""
        if (suspect := self._pending_suspects.pop(number, None)) not in self._retired:
            self._restarts.append((now, suspect))

    def failing_device(self, now: float, context: FaultContext, suspect: DeviceId | None) -> DeviceId | None:
        """The device to retire at this fault, if any. Ask before `choose`, which then is not needed."""
        would_unload = self._why_unload(now, context)
        faults = Counter(device for _, device in self._restarts if device)
        if suspect and suspect in faults and not context.attribution_pending:
            faults[suspect] += 1
        if would_unload and faults:
            ((device, most),) = faults.most_common(1)
            return device if most >= min(_FAULTS_TO_RETIRE_BEFORE_UNLOAD, self._max_restarts) else None
        return suspect if suspect and faults[suspect] >= _FAULTS_TO_RETIRE else None

    def forgive(self, retired: Iterable[DeviceId]) -> None:
        """The faults of devices that are no longer in use say nothing about the others."""
        self._retired.update(retired)
        self._restarts = [(then, device) for then, device in self._restarts if device not in self._retired]
