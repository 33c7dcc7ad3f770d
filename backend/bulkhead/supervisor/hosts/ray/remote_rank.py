"""A rank on a node, as the supervisor sees it."""

import socket

from bulkhead.ipc.messages import RankInfo
from bulkhead.ipc.progress_board import Progress
from bulkhead.supervisor.hosts.base import Condition, DeviceId, RankDump, RankProcess, SpawnFailed
from bulkhead.supervisor.hosts.fork_server import IMPORT_TIMEOUT_S
from bulkhead.supervisor.hosts.ray import wire
from bulkhead.supervisor.hosts.ray.node_connection import NodeConnection

_UNKNOWN = wire.RankStatus("exited", None, Progress())
_ABANDON_S = 20.0


class RemoteRank(RankProcess):
    """Until it has started, its channel is one that has closed.

    So a node that is lost during a start faults the group like any other loss, and leads to a replay.
    """

    def __init__(
        self, connection: NodeConnection, number: int, rank_info: RankInfo, device: str = ""
    ) -> None:
        self._connection, self._number, self._rank_info = connection, number, rank_info
        self.pid, self.host = 0, connection.node.address
        self.device = DeviceId(self.host, device or str(rank_info.local_rank))
        self.location_suffix = f" (on node {self.host})"
        self.channel, far = socket.socketpair()
        far.close()

    async def start(self, worker_cls: str | None) -> None:
        if channel := await self._connection.connect(self._number):
            self.channel.close()
            self.channel = channel
            result = await self._connection.call(
                wire.Start(self._number, self._rank_info, worker_cls), IMPORT_TIMEOUT_S
            )
            if isinstance(result, wire.ErrorReply):
                raise SpawnFailed(
                    f"rank {self._rank_info.rank} cannot be started{self.location_suffix}: {result.reason}"
                )
            if isinstance(result, wire.Started):
                self.pid = result.pid

    def abandon(self) -> None:
        """For a rank that no group has taken over."""
        self.channel.close()
        self._connection.send(wire.Kill(self._number, _ABANDON_S))

    @property
    def _state(self) -> wire.RankStatus:
        return self._connection.states.get(self._number, _UNKNOWN)

    def progress(self) -> Progress:
        return self._state.progress

    def condition(self) -> Condition:
        return "unreachable" if self._connection.lost else self._state.condition

    def exit_reason(self) -> str | None:
        return self._state.exit_reason

    async def refresh(self) -> None:
        await self._connection.call(wire.Poll())

    async def _move_memory(self, command: wire.RetainMemory | wire.ShareMemory) -> None:
        if isinstance(result := await self._connection.call(command), wire.ErrorReply):
            self._connection.mark_lost(
                f"it cannot hold the memory of rank {self._rank_info.rank} ({result.reason})"
            )

    async def retain_memory(self) -> None:
        await self._move_memory(wire.RetainMemory(self._number))

    async def share_memory(self) -> None:
        await self._move_memory(wire.ShareMemory(self._number))

    async def dump(self, timeout_s: float) -> RankDump:
        result = await self._connection.call(wire.Dump(self._number, timeout_s), timeout_s)
        if isinstance(result, wire.Dumped):
            return RankDump(result.stack, result.collectives, result.device_failed, result.aborted)
        return RankDump(None, [])

    async def kill(self, timeout_s: float) -> bool:
        # On a lost node it counts as dead: it can write only to memory that no rank will be given again.
        return not isinstance(
            await self._connection.call(wire.Kill(self._number, timeout_s), timeout_s), wire.ErrorReply
        )
