"""Builds an `Incident` from a faulted group's progress boards and stacks, before its ranks are killed."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec import UNSET, UnsetType

from bulkhead.files import path_text
from bulkhead.ipc.messages import LoadAdapter, Probe, Step
from bulkhead.ipc.progress_board import OPERATIONS
from bulkhead.ipc.vision import EncodeTile
from bulkhead.supervisor.health.faults import Cause, Fault, RankSnapshot, find_culprit
from bulkhead.supervisor.hosts.base import RankDump
from bulkhead.supervisor.incidents.reports import (
    Collective,
    Incident,
    RankReport,
    Work,
)
from bulkhead.supervisor.worker_group import WorkerGroup

_DUMP_TIMEOUT_S = 0.15
_GPU_DUMP_TIMEOUT_S = 2.0
"""Longer, since a rank that does not say how its GPU is costs a replay."""


def _lost_work(group: WorkerGroup) -> Work | None:
    # A probe that was sent while the ranks were idle may be queued ahead of the step that matters.
    pending = next((p for p in group.pending if not isinstance(p.command, Probe)), None)
    if pending is None:
        return Work(kind="probe", number=group.pending[0].number) if group.pending else None
    if isinstance(step := pending.command, Step):
        return Work(kind="step", number=pending.number, tokens=len(step.tokens), sequences=len(step.rows))
    if isinstance(pending.command, EncodeTile):
        return Work(kind="encoding an image", number=pending.number)
    kind = "loading an adapter" if isinstance(pending.command, LoadAdapter) else "starting"
    return Work(kind=kind, number=pending.number)


def _classify(
    fault: Fault, group: WorkerGroup, snapshots: list[RankSnapshot]
) -> tuple[Cause, int | None, str]:
    """The cause, the rank at fault if there is one, and what it did."""
    culprit = find_culprit(snapshots, group.sent, group.tp_size)
    if fault.cause in ("exception", "device"):
        return fault.cause, fault.rank, f"raised {fault.detail}" if fault.failure else fault.detail
    if any(snapshot.condition == "unreachable" for snapshot in snapshots):
        lost = next(rank for rank, snapshot in enumerate(snapshots) if snapshot.condition == "unreachable")
        return "host", lost, f"was lost with its host, {group.processes[lost].host},"
    if fault.cause == "crash":
        assert fault.rank is not None
        return "crash", fault.rank, group.processes[fault.rank].exit_reason() or fault.detail
    # A peer's death can reach us as the survivor's error first.
    if culprit is not None and (exit_reason := group.processes[culprit].exit_reason()):
        return "crash", culprit, exit_reason
    if fault.cause == "collective":
        return "collective", culprit, f"broke a collective (rank {fault.rank}: {fault.detail})"
    if fault.cause == "disagreement":
        return "disagreement", culprit if fault.rank is None else fault.rank, f"disagreed ({fault.detail})"
    stopped = culprit is not None and snapshots[culprit].condition == "stopped"
    return fault.cause, culprit, f"was stopped and {fault.detail}" if stopped else fault.detail


def _may_have_timed_out(group: WorkerGroup, snapshots: list[RankSnapshot], nccl_timeout_s: float) -> bool:
    """NCCL counts from a collective's launch, which may be well before the last progress."""
    stall_s, boards = group.stall
    still = boards == [snapshot.progress for snapshot in snapshots]
    return len(snapshots) > 1 and still and stall_s >= nccl_timeout_s / 2


def _gpu_state(group: WorkerGroup, rank: int, dump: RankDump, timed_out: bool) -> str | UnsetType:
    assert group.fault
    # A destructor or NCCL's watchdog aborts if it meets a device error. So does the latter at its timeout.
    if dump.device_failed or (dump.aborted and not timed_out):
        return "failed"
    if dump.device_failed is not None:
        return "working"
    crashed = dump.aborted or (group.fault.cause == "crash" and group.fault.rank == rank)
    return UNSET if crashed or group.processes[rank].condition() == "exited" else "unknown"


def blocked_collective(
    waits: list[Collective | None], culprit: int | None, tp_size: int
) -> Collective | None:
    """The collective that waits for the culprit. More distant stages may be in an unrelated one."""
    waiting = [rank for rank, wait in enumerate(waits) if wait and rank != culprit]
    nearest = min(waiting, key=lambda rank: abs(rank // tp_size - (culprit or 0) // tp_size), default=None)
    return None if nearest is None else waits[nearest]


async def diagnose(
    group: WorkerGroup, model: str, role: str, nccl_timeout_s: float | None = None
) -> Incident:
    """`nccl_timeout_s` is given for ranks on GPUs, whose fault may hide a device error."""
    fault, work = group.fault, _lost_work(group)
    assert fault
    await asyncio.gather(*(process.refresh() for process in group.processes))
    snapshots = [RankSnapshot(process.condition(), process.progress()) for process in group.processes]
    timeout_s = _GPU_DUMP_TIMEOUT_S if nccl_timeout_s else _DUMP_TIMEOUT_S
    dumps = await asyncio.gather(*(process.dump(timeout_s) for process in group.processes))
    cause, culprit, detail = _classify(fault, group, snapshots)
    gpus: list[str | UnsetType] = [UNSET] * len(dumps)
    if nccl_timeout_s:
        timed_out = _may_have_timed_out(group, snapshots, nccl_timeout_s)
        gpus = [_gpu_state(group, rank, dump, timed_out) for rank, dump in enumerate(dumps)]
    if "failed" in gpus and cause not in ("device", "host"):
        cause, culprit = "device", gpus.index("failed")
        aborted = dumps[culprit].aborted
        detail = "aborted, as a rank does after a device error," if aborted else "had a device error"

    ranks = []
    for rank, (process, (condition, board)) in enumerate(zip(group.processes, snapshots, strict=True)):
        stepping = work is not None and work.kind == "step" and board.begun > board.answered and board.layer
        ranks.append(
            RankReport(
                rank=rank,
                pid=process.pid,
                host=process.host,
                condition=condition,
                command=board.begun,
                answered=board.answered,
                layer=board.layer - 1 if stepping else None,
                collectives_entered=board.entered,
                waiting_in=Collective(board.entered, OPERATIONS[board.operation]) if board.waiting else None,
                stack=fault.failure.stack if fault.failure and fault.rank == rank else dumps[rank].stack,
                flight_recorder=dumps[rank].collectives,
                gpu=gpus[rank],
            )
        )
    return Incident(
        model=model,
        epoch=group.epoch,
        role=role,
        cause=cause,
        culprit="undetermined" if culprit is None else culprit,
        detail=detail,
        since=fault.noticed - timedelta(seconds=fault.stall_s),
        noticed=fault.noticed,
        work=work,
        layer=ranks[culprit or 0].layer,
        collective=blocked_collective([report.waiting_in for report in ranks], culprit, group.tp_size),
        ranks=ranks,
    )


def diagnose_stuck_loop(model: str, epoch: int, waited_s: float, stack: str) -> Incident:
    now = datetime.now(UTC)
    return Incident(
        model=model,
        epoch=epoch,
        role="engine",
        cause="stuck",
        culprit="undetermined",
        detail=f"has not run for {waited_s:g} s",
        since=now - timedelta(seconds=waited_s),
        noticed=now,
        work=None,
        layer=None,
        collective=None,
        ranks=[],
        stack=path_text(stack),
    )
