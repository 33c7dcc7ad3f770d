"""Starts the ranks for the engine, replaces them after a fault, and unloads the model if that fails."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, cast

from bulkhead.errors import BulkheadError, Unavailable, error_for
from bulkhead.ipc.messages import Inspected, LoadAdapter, Loaded, Step, StepOutput, scratch_step
from bulkhead.ipc.vision import EncodeTile
from bulkhead.settings import Settings
from bulkhead.supervisor.group_manager import GroupManager
from bulkhead.supervisor.health.faults import CAUSES, Cause, Fault
from bulkhead.supervisor.health.step_timeout import StepTimeout
from bulkhead.supervisor.hosts.base import DeviceId, Hosts, SpawnFailed
from bulkhead.supervisor.incidents.diagnostics import diagnose, diagnose_stuck_loop
from bulkhead.supervisor.incidents.reports import Incident, incident_folder
from bulkhead.supervisor.incidents.writer import IncidentWriter
from bulkhead.supervisor.recovery_policy import FaultAttribution, FaultContext, RecoveryAction, RecoveryPolicy
from bulkhead.supervisor.replay import load_again
from bulkhead.supervisor.standbys import Standbys
from bulkhead.supervisor.worker_group import WorkerGroup

log = logging.getLogger("bulkhead")
_SPAWN_RETRY_S = 0.5
"""The pause after a failed spawn. Its cause, such as a lack of memory, may be temporary."""


class SupervisorClient(Protocol):
    def on_fault(self, stall_s: float) -> FaultContext:
        """No command sent so far will be answered. Send none until `on_recovered`.

        `stall_s` is how long the ranks had shown no progress, if the fault is a hang.
        """

    def on_resized(self, loaded: Loaded, gpu_failed: bool) -> None:
        """Before `on_recovered`, if the new ranks are on other devices. Their caches may be smaller.

        `gpu_failed`: a GPU that kept failing has been retired, which explains the recent faults.
        """

    def on_recovered(self, kept_cache: bool) -> None:
        """New ranks are ready. They know of no sequence and no adapter."""

    def on_fatal_error(self, error: Unavailable) -> None:
        """There will be no more ranks. Call `close`."""


class Supervisor:
    step_timeout: StepTimeout

    def __init__(self, settings: Settings, name: str, hosts: Hosts, client: SupervisorClient) -> None:
        self._settings, self._name, self._client = settings, name, client
        self._groups = GroupManager(settings, hosts, self._report_stuck_loop)
        self._incident_writer = IncidentWriter(incident_folder(settings.incident_dir))
        self._policy = RecoveryPolicy(settings.max_restarts)
        self._active: WorkerGroup | None = None
        self._standbys: Standbys | None = None
        self._first_standby_group: WorkerGroup | None = None
        self._recovery: asyncio.Task[None] | None = None
        self._last_answer_time = self._adapter_stall_s = 0.0
        self._unreported: tuple[Incident, RecoveryAction] | None = None
        """An incident whose report has to wait for the result of the running control."""
        self._num_reported_losses = 0
        self.restarts = dict.fromkeys(cast(tuple[str, ...], CAUSES), 0)
        self.recovery_s = self.last_recovery_s = 0.0

    @property
    def active_pids(self) -> list[int]:
        active = self._active
        return [process.pid for process in active.processes] if active and not active.fault else []

    @property
    def standby_pids(self) -> list[int]:
        standbys = self._standbys
        return standbys.pids if standbys else []

    @property
    def tensor_parallel_size(self) -> int:
        """Below the setting after a shrink."""
        return len(self._groups.devices) // self._settings.pipeline_parallel_size

    @property
    def num_retired_devices(self) -> int:
        return len(self._groups.retired)

    @property
    def loop_is_stuck(self) -> bool:
        return self._groups.watchdog.loop_is_stuck

    def _report_stuck_loop(self, waited_s: float, stack: str) -> None:
        incident = diagnose_stuck_loop(self._name, self._active.epoch if self._active else 0, waited_s, stack)
        log.error("%s: the engine's loop is stuck here:\n%s", self._name, incident.stack)
        self._incident_writer.record(incident, "report", "the model is not ready")

    def abort(self) -> None:
        """Kill the ranks from any thread. For when the loop is stuck, and so cannot run `close`."""
        self._groups.abort()

    async def spawn(self) -> None:
        """Start-up is `spawn`, `inspect`, then `load`. After an error in any of them, call `close`."""
        self._active = await self._groups.spawn()
        self._first_standby_group = await self._groups.spawn() if self._wants_standbys else None

    async def inspect(self, folder: Path, draft_folder: Path | None = None) -> Inspected:
        assert self._active
        self._groups.folder, self._groups.draft_folder = folder, draft_folder
        try:
            return await self._groups.inspect(self._active)
        except Fault as fault:
            raise await self._startup_error(self._active, fault) from None

    async def load(self, vocabulary: int | None) -> Loaded:
        self._groups.vocabulary = vocabulary
        loaded = await self._load_first_ranks()
        groups, group, standby_group = self._groups, self._active, self._first_standby_group
        assert group
        self._adopt(loaded)
        if standby_group and loaded.shared:
            # The model is not ready until its standbys are, so that the first fault is a swap too.
            self._standbys = Standbys(groups, self._incident_writer, self._name, standby_group)
            await self._standbys.first_attempt_done.wait()
        elif standby_group:
            await groups.kill(standby_group)
        if group.fault:
            raise await self._startup_error(group, group.fault)
        self._activate(group)
        return loaded

    def _adopt(self, loaded: Loaded) -> None:
        """Take in what the first ranks on a set of devices have measured."""
        assert self._groups.inspected
        for note in loaded.notes:
            log.info("%s: %s", self._name, note)
        model = self._groups.inspected.model
        # A CUDA graph shows no progress until it ends, as if the model were one layer.
        layers = 1 if self._on_gpus and not self._settings.enforce_eager else model.layers
        self.step_timeout = StepTimeout(
            self._settings.hang_timeout_s, layers, model.hidden_size, loaded.timings, loaded.tower
        )

    @property
    def _on_gpus(self) -> bool:
        return self._groups.inspected is not None and self._groups.inspected.device == "cuda"

    async def _load_first_ranks(self) -> Loaded:
        """A model that fits only without its vision tower is loaded again, for text."""
        groups, group = self._groups, self._active
        assert group and groups.inspected
        try:
            return await groups.load(group, groups.inspected.rendezvous, attach=False)
        except Fault as fault:
            lacks_room = fault.failure is not None and fault.failure.code == Unavailable.code
            if not (lacks_room and groups.inspected.model.vision):
                raise await self._startup_error(group, fault) from None
            line = "%s: only text is served, since the model does not load with its vision tower: %s"
            log.warning(line, self._name, fault.detail)
        await groups.clear()
        groups.leave_out_tower()
        groups.inspected = None
        await self.spawn()
        await self.inspect(groups.folder, groups.draft_folder)
        return await self._load_first_ranks()

    @property
    def _wants_standbys(self) -> bool:
        loaded = self._groups.loaded
        return (
            self._settings.standby and self._settings.max_restarts > 0 and (loaded is None or loaded.shared)
        )

    async def _startup_error(self, group: WorkerGroup, fault: Fault) -> BulkheadError:
        if fault.failure and fault.failure.kind == "refusal":
            return error_for(fault.failure.code, fault.detail)
        incident = await diagnose(group, self._name, "active")
        self._incident_writer.record(incident, "unload", "the load failed")
        hint = "; if it is only slow, raise startup_timeout_s" if incident.cause == "hang" else ""
        return Unavailable(incident.summary() + hint)

    def _activate(self, group: WorkerGroup) -> None:
        self._active = group
        group.on_fault = lambda fault: self._begin_recovery(group, fault)

    def send_step(
        self, step: Step, timeout_scale: int, on_commit: Callable[[StepOutput, float], None]
    ) -> None:
        """`timeout_scale` multiplies the hang timeout. `on_commit` also gets the step's longest stall."""
        group, clock = self._active, self._groups.watchdog.clock
        assert group
        sent = clock()

        def on_answers(answers: list[StepOutput]) -> None:
            now, output = clock(), answers[self._groups.settings.reporting_rank]
            self.step_timeout.record_step(step, now - max(sent, self._last_answer_time), output)
            self.step_timeout.record_stall(group.last_stall_s, now)
            self._last_answer_time = now
            stall_s, self._adapter_stall_s = group.last_stall_s + self._adapter_stall_s, 0.0
            on_commit(output, stall_s)

        group.send(step, self.step_timeout.for_command(step, sent, timeout_scale), on_answers)

    def encode_tile(
        self, command: EncodeTile, flops: int, timeout_scale: int, on_done: Callable[[float], None]
    ) -> None:
        """`on_done` gets the longest stall."""
        group, clock = self._active, self._groups.watchdog.clock
        assert group
        sent = clock()

        def on_answers(answers: object) -> None:
            now = clock()
            self.step_timeout.record_encode(flops, now - max(sent, self._last_answer_time))
            self.step_timeout.record_stall(group.last_stall_s, now)
            self._last_answer_time = now
            on_done(group.last_stall_s)

        group.send(command, self.step_timeout.for_encode(command, flops, sent, timeout_scale), on_answers)

    def load_adapter(self, command: LoadAdapter, timeout_scale: int) -> None:
        """A stall during the load is added to that of the next step, which needs the adapter."""
        group = self._active
        assert group

        def on_answers(answers: object) -> None:
            self._adapter_stall_s += group.last_stall_s

        timeout_s = self.step_timeout.for_command(command, self._groups.watchdog.clock(), timeout_scale)
        group.send(command, timeout_s, on_answers)

    def attribute_fault(self, attribution: FaultAttribution) -> None:
        """Report what caused a fault whose `FaultContext` had `attribution_pending`."""
        if attribution.source == "host":
            self._policy.count_restart(self._serving_time(), attribution.number)
        elif attribution.source == "slow":
            self.step_timeout.record_stall(attribution.stall_s, self._groups.watchdog.clock())
            log.warning(
                "%s: that was no hang, but work that shows no progress for %.1f s; "
                "if it recurs, raise hang_timeout_s",
                self._name,
                attribution.stall_s,
            )
        elif attribution.source == "combination":
            log.warning("%s: that fault came of several requests together, and is not counted", self._name)
        else:
            self._report_pending_incident("recovered, and one request failed")

    def _serving_time(self) -> float:
        """A clock that stops during recoveries. Otherwise slow restarts would never reach `max_restarts`."""
        return asyncio.get_running_loop().time() - self.recovery_s

    def _report_pending_incident(self, outcome: str = "recovered") -> None:
        if self._unreported:
            self._incident_writer.record(*self._unreported, outcome)
            self._unreported = None

    def _begin_recovery(self, group: WorkerGroup, fault: Fault) -> None:
        self._report_pending_incident()
        self._recovery = asyncio.create_task(self._recover(group, self._client.on_fault(fault.stall_s)))
        # If the recovery itself raises, pass that to the loop's exception handler at once.
        self._recovery.add_done_callback(lambda task: task.cancelled() or task.result())

    async def _diagnose(self, group: WorkerGroup) -> tuple[Incident, DeviceId | None]:
        """Also gives the culprit's device, if that may be to blame."""
        nccl_timeout_s = self._settings.collective_timeout_s if self._on_gpus else None
        incident = await diagnose(group, self._name, "active", nccl_timeout_s)
        if isinstance(incident.culprit, int) and incident.cause != "host":
            return incident, group.processes[incident.culprit].device
        return incident, None

    def _retire_failing_gpu(self, now: float, context: FaultContext, suspect: DeviceId | None) -> bool:
        """CPU ranks share their cores, so going on without one of them would cure nothing."""
        groups = self._groups
        if (
            groups.may_shrink
            and self._on_gpus
            and (gpu := self._policy.failing_device(now, context, suspect))
        ):
            groups.retired.setdefault(gpu, f"GPU {gpu.name} of {gpu.host} keeps failing")
            return True
        return False

    async def _recover(self, group: WorkerGroup, context: FaultContext) -> None:
        loop, groups, policy = asyncio.get_running_loop(), self._groups, self._policy
        started, now, last_strike = loop.time(), self._serving_time(), context.last_strike
        former, gpu_failed = group, False
        (incident, suspect), spawn_error = await self._diagnose(group), ""
        memory_intact = groups.loaded is not None and groups.loaded.shared and incident.gpus_trusted
        action: RecoveryAction
        while True:
            if self._retire_failing_gpu(now, context, suspect):
                action, gpu_failed = "replay", True
            else:
                action = policy.choose(now, cast(Cause, incident.cause), context, memory_intact, suspect)
            if action == "unload":
                return self._unload(incident, spawn_error + policy.unload_reason)
            context = FaultContext()
            try:
                group, action = await self._restart(group, action)
            except SpawnFailed as error:
                log.warning("%s: %s", self._name, error.reason)
                spawn_error, suspect = f"{error.reason}; ", None
                memory_intact = action == "swap" and not groups.must_move
                await asyncio.sleep(_SPAWN_RETRY_S)
                continue
            except BulkheadError as error:
                return self._unload(incident, "; ".join([*self._take_losses(), error.reason]))
            finally:
                policy.forgive(groups.retired)
            self.restarts[incident.cause] += 1
            if not group.fault:
                break
            self._incident_writer.record(incident, action, "the new ranks failed too")
            (incident, suspect), spawn_error, memory_intact = await self._diagnose(group), "", False

        self.last_recovery_s = loop.time() - started
        self.recovery_s += self.last_recovery_s
        self._activate(group)
        if groups.may_shrink and group.devices != former.devices:
            assert groups.loaded
            self._adopt(groups.loaded)
            self._client.on_resized(groups.loaded, gpu_failed)
            self._report_move(incident, shrunk=group.tp_size < former.tp_size)
        else:
            self._unreported = (incident, action)
        self._client.on_recovered(kept_cache=action == "swap")
        if not last_strike:
            self._report_pending_incident()
        if self._wants_standbys:
            self._standbys = Standbys(groups, self._incident_writer, self._name)

    def _take_losses(self) -> list[str]:
        """Why each device was retired, for those that no report has named yet."""
        losses = list(self._groups.retired.values())[self._num_reported_losses :]
        self._num_reported_losses += len(losses)
        return losses

    def _report_move(self, incident: Incident, shrunk: bool) -> None:
        outcome = "recovered on fewer devices" if shrunk else "recovered on a spare"
        if losses := self._take_losses():
            outcome += f" ({'; '.join(losses)})"
        if shrunk:
            incident.tensor_parallel_size = self.tensor_parallel_size
        self._incident_writer.record(incident, "shrink" if shrunk else "replay", outcome)

    async def _restart(self, old: WorkerGroup, action: RecoveryAction) -> tuple[WorkerGroup, RecoveryAction]:
        """Returns the new group once it has committed a test step, or has faulted.

        Also returns the action taken: a swap turns into a replay if a rank will not die.
        """
        groups, standbys, group = self._groups, self._standbys, None
        # Reap first: a stopped rank that wakes up could still write to the cache.
        await groups.kill(old)
        if standbys and action == "swap" and not groups.must_move:
            group = await standbys.promote()
        elif standbys:
            await standbys.stop()
        self._standbys = None
        if action == "swap" and group is None:
            await groups.kill_all()
        if action == "replay" or groups.must_move:
            group, action = await load_again(groups, self._name), "replay"
        try:
            if group is None:
                group = await groups.spawn()
                await groups.prepare(group, attach=True)
            test_step = scratch_step(self._settings.max_num_seqs, [1])
            await group.call(test_step, self.step_timeout.for_command(test_step, groups.watchdog.clock()))
        except Fault:
            assert group
        return group, action

    def _unload(self, incident: Incident, reason: str) -> None:
        self._incident_writer.record(incident, "unload", reason)
        self._client.on_fatal_error(Unavailable(f"the model has failed: {incident.summary()}; {reason}"))

    async def close(self) -> None:
        """Kill all ranks and release their memory."""
        if self._active:
            self._active.on_fault = None
        if self._recovery:
            self._recovery.cancel()
            await asyncio.wait([self._recovery], timeout=5)
        if self._standbys:
            await self._standbys.stop()
        self._active = self._standbys = None
        if left_behind := await self._groups.close():
            log.error("%s: %s, and keeps its memory for as long as it lasts", self._name, left_behind.reason)
        for loss in self._take_losses():
            log.error("%s: %s", self._name, loss)
        self._report_pending_incident()
        await self._incident_writer.close()
