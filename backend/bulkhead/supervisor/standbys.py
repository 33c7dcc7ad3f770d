"""Keeps one warm set of ranks attached to the model's memory, ready to take over."""

import asyncio
import contextlib
import logging

from bulkhead.errors import BulkheadError
from bulkhead.supervisor.group_manager import GroupManager
from bulkhead.supervisor.health.faults import Fault
from bulkhead.supervisor.incidents.diagnostics import diagnose
from bulkhead.supervisor.incidents.writer import IncidentWriter
from bulkhead.supervisor.worker_group import WorkerGroup

log = logging.getLogger("bulkhead")
_MAX_BACKOFF_S = 120.0


class Standbys:
    def __init__(
        self,
        groups: GroupManager,
        incident_writer: IncidentWriter,
        model: str,
        spawned: WorkerGroup | None = None,
    ) -> None:
        self._groups, self._incident_writer, self._model = groups, incident_writer, model
        self._group = spawned
        self._warming: asyncio.Task[None] | None = None
        self._stopping = False
        self.first_attempt_done = asyncio.Event()
        """Set once the first standbys are warm, or have failed to start."""
        self._maintainer = asyncio.create_task(self._maintain())

    @property
    def pids(self) -> list[int]:
        group = self._group
        return (
            [process.pid for process in group.processes] if group and group.loaded and not group.fault else []
        )

    async def _maintain(self) -> None:
        backoff_s = 0.0
        while not self._stopping:
            try:
                group = self._group = self._group or await self._groups.spawn()
                self._warming = asyncio.create_task(self._warm(group))
                await group.faulted()
                backoff_s = 0 if group.loaded else backoff_s
                await self._discard(group)
            except BulkheadError as error:
                log.warning("%s: there are no standbys: %s", self._model, error.reason)
            self.first_attempt_done.set()
            if not self._stopping:
                await asyncio.sleep(backoff_s)
            backoff_s = min(max(1.0, 2 * backoff_s), _MAX_BACKOFF_S)

    async def _warm(self, group: WorkerGroup) -> None:
        with contextlib.suppress(Fault):
            await self._groups.prepare(group, attach=True)
            self.first_attempt_done.set()

    async def _discard(self, group: WorkerGroup) -> None:
        self._group = None
        incident = await diagnose(group, self._model, "standby")
        try:
            await self._groups.kill(group)
            stuck = next(filter(None, map(self._groups.retired.get, group.devices)), None)
        except BulkheadError as error:
            stuck = error.reason
        self._incident_writer.record(incident, "replace standby", stuck or "ended")
        # More standbys would only pile up beside the one that is stuck.
        self._stopping |= stuck is not None

    async def promote(self) -> WorkerGroup | None:
        """Hand over the standbys once they are warm and answer a probe, or None. No more are started."""
        self._stopping = True
        group, warming = self._group, self._warming
        if group is None or group.fault or warming is None:
            await self.stop()
            return None
        self._maintainer.cancel()
        self._group = None
        await warming
        # A standby that failed unnoticed gets its own incident, and does not count as a restart.
        if any(process.condition() == "stopped" for process in group.processes):
            group.fail(Fault("hang", "could not take over"))
        try:
            await self._groups.probe(group)
        except Fault:
            await self._discard(group)
            return None
        return group

    async def stop(self) -> None:
        """Stop replacing standbys. The group manager kills their processes."""
        self._group = None
        tasks = [task for task in (self._maintainer, self._warming) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)
