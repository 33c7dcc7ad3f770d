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
from bulkhead.supervisor.hosts.base import DeviceId, Hosts
from bulkhead.supervisor.worker_group import WorkerGroup

_PROBE_INTERVAL_S = 0.5
_STUCK_LOOP_S = 15.0
"""Added to `hang_timeout_s`. Far longer than any request can block the loop."""
_KILL_TIMEOUT_S = {"cpu": 2.0, "cuda": 20.0}
"""Destroying a CUDA context can take seconds."""
_UNMAP_BYTES_PER_S = 4e9


class GroupManager:
    def __init__(self, settings: Settings, hosts: Hosts, on_stuck: Callable[[float, str], None]) -> None:
        self.settings, self._hosts = settings, hosts
        """The settings are those of the next ranks, who may be fewer than the first."""
        self._groups: list[WorkerGroup] = []
        self._epochs = count(1)
        self._last_probe_time = 0.0
        self._hang_detector = HangDetector()
        self.watchdog = Watchdog(self._tick, settings.hang_timeout_s + _STUCK_LOOP_S, on_stuck)
        self.folder = Path()
        self.draft_folder: Path | None = None
        self.vocabulary: int | None = None
        self.inspected: Inspected | None = None
        self.loaded: Loaded | None = None
        self.devices: list[DeviceId] = []
        """By rank, those that `loaded` was sized for."""
        self.retired: dict[DeviceId, str] = {}
        """Devices that are never used again, each with the reason."""

    @property
    def may_shrink(self) -> bool:
        return self.settings.min_tensor_parallel_size is not None and self.loaded is not None

    @property
    def must_move(self) -> bool:
        """Whether the model's memory lies on a retired device, or is mapped by a rank that will not die."""
        return any(device in self.retired for device in self.devices)

    def has_moved(self, group: WorkerGroup) -> bool:
        return self.may_shrink and group.devices != self.devices

    async def place(self, sizes: range) -> None:
        """After `clear`. See `Hosts.place`."""
        size = await self._hosts.place(sizes, self.retired)
        if self.may_shrink:
            assert self.inspected
            # What the first ranks chose has to hold on other devices, and at other sizes, too.
            self.settings = structs.replace(
                self.settings,
                tensor_parallel_size=size,
                device=self.inspected.device if self.settings.device == "auto" else self.settings.device,
                max_num_batched_tokens=self.inspected.max_step_tokens,
                language_model_only=self.inspected.model.vision is None,
            )

    async def spawn(self) -> WorkerGroup:
        group = WorkerGroup(next(self._epochs), await self._hosts.start(), self.settings.tensor_parallel_size)
        self._groups.append(group)
        await group.connect()
        return group

    async def inspect(self, group: WorkerGroup, attach: bool = False) -> Inspected:
        command = Inspect(
            self.settings, path_text(self.folder), draft_folder=path_text(self.draft_folder or "")
        )
        if attach and self.inspected:
            command.configs, command.draft_configs = self.inspected.configs, self.inspected.draft_configs
        answer: Inspected = (await group.call(command, self.settings.startup_timeout_s))[0]
        if not self.inspected and answer.device == "cuda":
            self._hosts.use_gpus()
        self.inspected = self.inspected or answer
        if answer.model != self.inspected.model:
            group.fail(Fault("exception", "found the model's configuration changed since it was loaded", 0))
            raise await group.faulted()
        return answer

    async def load(self, group: WorkerGroup, rendezvous: str, attach: bool) -> Loaded:
        if attach:
            await asyncio.gather(*(process.share_memory() for process in group.processes))
        command = Load(rendezvous, self.vocabulary, self.loaded, attach, self.has_moved(group))
        answer: Loaded = (await group.call(command, self.settings.startup_timeout_s))[0]
        if not attach:
            self.loaded, self.devices = answer, group.devices
            if answer.shared:
                await asyncio.gather(*(process.retain_memory() for process in group.processes))
        group.loaded = True
        return answer

    def leave_out_tower(self) -> None:
        """For all later ranks."""
        assert self.inspected
        self.settings = structs.replace(self.settings, language_model_only=True)
        self.inspected.model.vision = None

    async def prepare(self, group: WorkerGroup, attach: bool) -> None:
        await self.load(group, (await self.inspect(group, attach)).rendezvous, attach)

    async def probe(self, group: WorkerGroup) -> None:
        await group.call(Probe(), self.settings.hang_timeout_s)

    def _tick(self) -> None:
        now = self.watchdog.clock()
        self._hang_detector.check(self._groups, now)
        if now - self._last_probe_time >= _PROBE_INTERVAL_S:
            self._last_probe_time = now
            for group in self._groups:
                if group.loaded and not group.pending:
                    group.send(Probe(), self.settings.hang_timeout_s, lambda answers: None)

    async def kill(self, *groups: WorkerGroup) -> None:
        """Kill and reap them. If a rank will not die, retire its device, or else raise `Unavailable`."""
        timeout_s = _KILL_TIMEOUT_S[self.inspected.device if self.inspected else "cpu"]
        timeout_s += self.loaded.weight_bytes / _UNMAP_BYTES_PER_S if self.loaded else 0
        survivors = await asyncio.gather(*(group.kill(timeout_s) for group in groups))
        stuck = [(group, rank) for group, ranks in zip(groups, survivors, strict=True) for rank in ranks]
        # A rank on a retired device is not waited for again. The fork server reaps it if it ever ends.
        waited_for = [] if self.may_shrink else [group for group, _ in stuck]
        self._groups = [g for g in self._groups if g not in groups or g in waited_for]
        for group, rank in stuck:
            reason = f"rank {rank} (pid {group.processes[rank].pid}) cannot be killed"
            if not self.may_shrink:
                raise Unavailable(reason)
            self.retired.setdefault(group.processes[rank].device, reason)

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
