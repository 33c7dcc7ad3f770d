"""Starts, loads, probes and kills the worker groups, both active and standby."""

import asyncio
from collections.abc import Callable
from itertools import count
from pathlib import Path

from msgspec import structs

from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.files import path_text
from bulkhead.ipc.messages import Inspect, Inspected, Load, Loaded, Probe
from bulkhead.settings import Settings
from bulkhead.supervisor.health.faults import Fault
from bulkhead.supervisor.health.watchdog import HangDetector, Watchdog
from bulkhead.supervisor.hosts.base import Hosts
from bulkhead.supervisor.worker_group import WorkerGroup

_PROBE_INTERVAL_S = 0.5
_STUCK_LOOP_S = 15.0
"""Added to `hang_timeout_s`. Far longer than any request can block the loop."""
_KILL_TIMEOUT_S = {"cpu": 2.0, "cuda": 20.0}
"""Destroying a CUDA context can take seconds."""
_UNMAP_BYTES_PER_S = 4e9


class GroupManager:
    def __init__(self, settings: Settings, hosts: Hosts, on_stuck: Callable[[float, str], None]) -> None:
        self._settings, self._hosts = settings, hosts
        self._groups: list[WorkerGroup] = []
        self._epochs = count(1)
        self._last_probe_time = 0.0
        self._hang_detector = HangDetector()
        self.watchdog = Watchdog(self._tick, settings.hang_timeout_s + _STUCK_LOOP_S, on_stuck)
        self.folder = Path()
        self.vocabulary: int | None = None
        self.inspected: Inspected | None = None
        self.loaded: Loaded | None = None

    async def spawn(self) -> WorkerGroup:
        group = WorkerGroup(
            next(self._epochs), await self._hosts.start(), self._settings.tensor_parallel_size
        )
        self._groups.append(group)
        await group.connect()
        return group

    async def inspect(self, group: WorkerGroup, attach: bool = False) -> Inspected:
        configs = self.inspected.configs if attach and self.inspected else {}
        command = Inspect(self._settings, path_text(self.folder), configs)
        answer: Inspected = (await group.call(command, self._settings.startup_timeout_s))[0]
        self.inspected = self.inspected or answer
        if answer.model != self.inspected.model:
            group.fail(Fault("exception", "found the model's configuration changed since it was loaded", 0))
            raise await group.faulted()
        return answer

    async def load(self, group: WorkerGroup, rendezvous: str, attach: bool) -> Loaded:
        if attach:
            await asyncio.gather(*(process.share_memory() for process in group.processes))
        command = Load(rendezvous, self.vocabulary, self.loaded, attach)
        answer: Loaded = (await group.call(command, self._settings.startup_timeout_s))[0]
        if not attach:
            self.loaded = answer
            if answer.shared:
                await asyncio.gather(*(process.retain_memory() for process in group.processes))
        group.loaded = True
        return answer

    def leave_out_tower(self) -> None:
        """For all later ranks. The first of them must be inspected anew."""
        self._settings, self.inspected = structs.replace(self._settings, language_model_only=True), None

    async def prepare(self, group: WorkerGroup, attach: bool) -> None:
        await self.load(group, (await self.inspect(group, attach)).rendezvous, attach)

    async def probe(self, group: WorkerGroup) -> None:
        await group.call(Probe(), self._settings.hang_timeout_s)

    def _tick(self) -> None:
        now = self.watchdog.clock()
        self._hang_detector.check(self._groups, now)
        if now - self._last_probe_time >= _PROBE_INTERVAL_S:
            self._last_probe_time = now
            for group in self._groups:
                if group.loaded and not group.pending:
                    group.send(Probe(), self._settings.hang_timeout_s, lambda answers: None)

    async def kill(self, *groups: WorkerGroup) -> None:
        """Kill and reap them. Raises `Unavailable` if a rank will not die."""
        timeout_s = _KILL_TIMEOUT_S[self.inspected.device if self.inspected else "cpu"]
        timeout_s += self.loaded.weight_bytes / _UNMAP_BYTES_PER_S if self.loaded else 0
        survivors = await asyncio.gather(*(group.kill(timeout_s) for group in groups))
        stuck = [(group, ranks[0]) for group, ranks in zip(groups, survivors, strict=True) if ranks]
        self._groups = [g for g in self._groups if g not in groups or g in dict(stuck)]
        for group, rank in stuck:
            raise Unavailable(f"rank {rank} (pid {group.processes[rank].pid}) cannot be killed")

    async def kill_all(self) -> None:
        await self.kill(*self._groups)

    async def clear(self) -> None:
        """Kill all ranks and release their memory."""
        try:
            await self.kill_all()
        finally:
            await self._hosts.release_memory()

    def abort(self) -> None:
        self._hosts.abort()

    async def close(self) -> BulkheadError | None:
        """Returns an error if a rank could not be killed."""
        self.watchdog.stop()
        try:
            await self.clear()
        except BulkheadError as error:
            return error
        finally:
            self._groups.clear()
            await self._hosts.close()
        return None
