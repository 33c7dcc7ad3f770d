"""`Hosts` on a Ray cluster: reserves nodes, connects to them and starts ranks there."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Collection
from importlib.util import find_spec
from itertools import count, islice

from bulkhead.errors import InvalidArgument, Unavailable, Unsupported
from bulkhead.ipc.messages import RankInfo
from bulkhead.settings import Settings
from bulkhead.supervisor.hosts.base import DeviceId, Hosts, RankProcess
from bulkhead.supervisor.hosts.ray import handshake, wire
from bulkhead.supervisor.hosts.ray.driver import RayDriver
from bulkhead.supervisor.hosts.ray.node_connection import NodeConnection
from bulkhead.supervisor.hosts.ray.remote_rank import RemoteRank

log = logging.getLogger("bulkhead")
# After a node is lost, clients are waiting and are better off with an error. Together with the heartbeat
# timeout and the driver's margin, these keep the time from the loss to an unload under 15 s.
_RESERVE_AFTER_LOSS_S = 4.0
_REJOIN_S = 8.0


def _join_message(settings: Settings) -> wire.JoinCluster:
    if find_spec("ray") is None:
        raise Unsupported(
            'distributed_executor_backend is "ray" and Ray is not installed; '
            'run pip install "triton-bulkhead[ray]" on every node, or set it to "mp"'
        )
    kind = settings.device.partition(":")[0]
    if settings.first_gpu:
        raise InvalidArgument(f"device is {settings.device}, but Ray chooses the GPUs; set it to cuda")
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if "://" in address:
        raise InvalidArgument(
            "RAY_ADDRESS is the URL of Ray Client or of the dashboard; "
            "set it to the head node's HOST:PORT (6379 by default), or to auto"
        )
    return wire.JoinCluster(
        address=None if address in ("", "local") else address,
        stages=settings.pipeline_parallel_size,
        tp_size=settings.tensor_parallel_size,
        resource=None if kind == "auto" else "CPU" if kind == "cpu" else "GPU",
        threads=settings.threads or 1,
        secret=handshake.make_secret(),
    )


class RayHosts(Hosts):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._driver = RayDriver(_join_message(settings))
        self._connections: list[NodeConnection] = []
        self._numbers = count(1)
        self._tp_size = settings.tensor_parallel_size
        self._retired: set[DeviceId] = set()
        """As of the last placement."""

    async def start(self) -> list[RankProcess]:
        if not self._connections:
            await self._place([self._tp_size])
        ranks: dict[int, RemoteRank] = {}
        world_size = self._settings.pipeline_parallel_size * self._tp_size
        for connection in self._connections:
            node, names = connection.node, self._device_names(connection.node)
            gpus = tuple(names) if len(names) < len(node.gpus) else ()
            for index, rank in enumerate(node.ranks):
                rank_info = RankInfo(rank, world_size, index, len(node.ranks), node.address, gpus)
                ranks[rank] = RemoteRank(connection, next(self._numbers), rank_info, names[index])
        if not self._has_lost_node:
            await self._start_all(list(ranks.values()))
        return [ranks[rank] for rank in sorted(ranks)]

    def _device_names(self, node: wire.NodeAddress) -> list[str]:
        """For each of its ranks. Shares of a node's cores are simply numbered."""
        names = node.gpus or map(str, count())
        usable = (name for name in names if DeviceId(node.address, name) not in self._retired)
        return list(islice(usable, len(node.ranks)))

    @property
    def _has_lost_node(self) -> bool:
        return any(connection.lost for connection in self._connections)

    async def _start_all(self, ranks: list[RemoteRank]) -> None:
        try:
            starts = (rank.start(self._settings.worker_cls) for rank in ranks)
            for outcome in await asyncio.gather(*starts, return_exceptions=True):
                if outcome:
                    raise outcome
        except BaseException:
            for rank in ranks:
                rank.abandon()
            raise

    async def _reserve_nodes(self, first: bool, tp_sizes: list[int]) -> list[wire.NodeAddress]:
        driver, start_timeout_s = self._driver, self._settings.startup_timeout_s
        wait_s = start_timeout_s if first else _RESERVE_AFTER_LOSS_S
        num_retired = Counter(device.host for device in self._retired)
        command = wire.Reserve(wait_s, start_timeout_s, tp_sizes, dict(num_retired))
        if driver.running:
            try:
                return await driver.place(command)
            except Unavailable:
                # We may only now find that the driver has died, taking the nodes with it. Then rejoin.
                if driver.running:
                    raise
        await driver.join(start_timeout_s if first or driver.private else _REJOIN_S)
        return await driver.place(command)

    async def place(self, sizes: range, retired: Collection[DeviceId]) -> int:
        if self._has_lost_node or self._tp_size not in sizes or self._retired != set(retired):
            self._retired = set(retired)
            await self._place(list(sizes))
        return self._tp_size

    async def _place(self, tp_sizes: list[int]) -> None:
        first = not self._connections
        for connection in self._connections:
            connection.close()
        nodes = await self._reserve_nodes(first, tp_sizes)
        self._tp_size = sum(len(node.ranks) for node in nodes) // self._settings.pipeline_parallel_size
        self._connections = [NodeConnection(node, self._driver.secret) for node in nodes]
        await asyncio.gather(*(connection.open() for connection in self._connections))
        for connection in self._connections:
            if connection.lost and first:
                raise Unavailable(
                    f"Ray started an actor on node {connection.node.address}, but {connection.lost}; "
                    "allow TCP between the nodes on all ports"
                )
        log.info("Ranks by node: %s", "; ".join(f"{node.address} has {node.ranks}" for node in nodes))

    async def release_memory(self) -> None:
        await asyncio.gather(*(connection.call(wire.Release()) for connection in self._connections))

    async def close(self) -> None:
        for connection in self._connections:
            connection.close()
        await self._driver.stop()
