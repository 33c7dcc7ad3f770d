"""What has gone wrong with one request: which replicas that rules out, and when it is enough."""

import math

from bulkhead.client.failures import Failure
from bulkhead.client.replicas import Replica, ReplicaTable
from bulkhead.errors import BulkheadError, Unavailable

MAX_CRASHES = 8
MAX_CRASHES_WITHOUT_TOKEN = 3
MAX_ATTEMPTS_WITHOUT_TOKEN = 5


class FailureHistory:
    def __init__(self) -> None:
        self.error: BulkheadError | None = None
        self.failed_at = -math.inf
        self.cut_at: float | None = None
        """When it was last cut off from a server that had taken it."""
        self.full: set[str] = set()
        """The servers whose queue had no room for it."""
        self.crashed: list[str] = []
        """Those that have gone down with it since its last token."""
        self._awaited: set[str] = set()
        """Those that it was cut off from, and that may come back."""
        self._barred: dict[str, float] = {}
        """Those whose present copy of the model will not serve it, and since when."""
        self._crashes = self._attempts_without_token = 0

    def note_cut(self, at: float) -> None:
        self.cut_at = at
        self.full.clear()

    def note(
        self,
        failure: Failure,
        error: BulkheadError,
        address: str,
        now: float,
        progressed: bool,
        drained: bool,
    ) -> None:
        """Raises if the request is not to be sent again."""
        if progressed:
            self._attempts_without_token, self.crashed = 0, []
        elif failure is not Failure.QUEUE_FULL:
            self._attempts_without_token += 1
        if failure.is_crash:
            self._crashes += 1
            self.crashed.append(address)
        if failure is Failure.QUEUE_FULL:
            self.full.add(address)
        elif drained or (failure.is_crash and failure is not Failure.MODEL_FAILED):
            self._awaited.add(address)
        elif failure not in (Failure.NO_CONNECTION, Failure.NOT_RESUMABLE):
            self._barred[address] = now
        if self.cut_at is not None and not isinstance(error, Unavailable):
            error = Unavailable(f"the request was cut off, and {address} cannot go on: {error.reason}")
        self.error, self.failed_at = error, now
        if len(self.crashed) >= MAX_CRASHES_WITHOUT_TOKEN or self._crashes >= MAX_CRASHES:
            times = f"servers have gone down {self._crashes} times with this request on board"
            raise Unavailable(f"{error.reason}; {times}, so it is not sent again")
        if self._attempts_without_token >= MAX_ATTEMPTS_WITHOUT_TOKEN:
            raise error

    def crashed_if_left(self, address: str, crash: bool, progressed: bool) -> list[str] | None:
        """What `crashed` would be if the attempt there ended now. None if the request would be given up."""
        crashed = ([] if progressed else self.crashed) + ([address] if crash else [])
        goes_on = (
            len(crashed) < MAX_CRASHES_WITHOUT_TOKEN
            and self._crashes + crash < MAX_CRASHES
            and (progressed or self._attempts_without_token + 1 < MAX_ATTEMPTS_WITHOUT_TOKEN)
        )
        return crashed if goes_on else None

    def rules_out(self, replica: Replica, crashed: list[str]) -> bool:
        """A request that has seen two crashes and no token may be their cause, so it gets no third server."""
        address = replica.address
        is_barred = address in self._barred and replica.started_after <= self._barred[address]
        return is_barred or (len(crashed) >= 2 and address not in crashed)

    def may_serve_later(self, replica: Replica, table: ReplicaTable) -> bool:
        if self.rules_out(replica, self.crashed):
            return False
        if table.is_healthy(replica):
            return replica.address in self.full or replica.known_at < self.failed_at
        # A model that is being healed counts as unloaded for a while, and a new pod has never been seen.
        if replica.address in self._awaited or (self._awaited and _is_successor(replica, table)):
            return True
        return replica.described is not None and replica.card.state != "unloaded"


def _is_successor(replica: Replica, table: ReplicaTable) -> bool:
    return replica.address not in table.targets and replica.card.state in ("unreachable", "unresponsive")
