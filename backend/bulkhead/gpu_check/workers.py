"""Workers that note what a rank does, and inject faults, through files in `incident_dir`."""

import os
import resource
import signal
import socket
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import triton
from msgspec import structs

from bulkhead.ipc.messages import Load, Loaded, RankInfo, Step, StepOutput
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.worker.worker import Worker

FAULT_POSITION = 22
"""A fault waits for the decode step at this position."""
_FOR_EVER_S = 600


class ReportingWorker(Worker):
    """Adds nothing to a step, so it can be timed."""

    @property
    def _incident_dir(self) -> Path:
        return Path(self.settings.incident_dir or "")

    def _report(self, kind: str, line: str) -> None:
        with (self._incident_dir / kind).open("a") as file:
            print(line, file=file)

    def load(self, command: Load) -> Loaded:
        loaded = super().load(command)
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: self._report("compiles", fn.name)
        for path in loaded.verdict.disabled:
            self._report("disabled", path)
        if not command.earlier:
            self._report("check_s", str(loaded.verdict.seconds))
        return loaded


class ThreadedLoadWorker(ReportingWorker):
    """Rounding 8 billion weights to fp8 takes one thread over a minute."""

    def load(self, command: Load) -> Loaded:
        torch.set_num_threads(min(8, len(os.sched_getaffinity(0))))
        loaded = super().load(command)
        torch.set_num_threads(1)
        return loaded


class CheckedWorker(ReportingWorker):
    def load(self, command: Load) -> Loaded:
        synchronize = self.device.synchronize

        def wait_on_purpose() -> None:
            with warnings.catch_warnings(action="ignore"):
                synchronize()

        if self.settings.speculative_config:
            self.device.synchronize = wait_on_purpose  # type: ignore[method-assign]
        return super().load(command)

    def step(self, step: Step) -> Callable[[], StepOutput]:
        if FAULT_POSITION in step.positions and self.rank_info.rank == self.rank_info.ranks - 1:
            for fault_file in self._incident_dir.glob("fault-*"):
                fault_file.unlink()
                fault = fault_file.name.removeprefix("fault-")
                if fault.startswith("late-"):  # The step has written all that it writes, and is then lost.
                    super().step(step)
                    self.device.synchronize()
                getattr(self, f"_{fault.removeprefix('late-')}")()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            answer = super().step(step)
            torch.cuda.set_sync_debug_mode("default")
        self._report("steps", self.runner.graph_for(step) or "eager")
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                self._report("waits", f"{Path(warning.filename).name}:{warning.lineno}")
        return answer

    def _kill(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def _freeze(self) -> None:
        os.kill(os.getpid(), signal.SIGSTOP)

    def _sleep(self) -> None:
        time.sleep(_FOR_EVER_S)

    def _stall(self) -> None:
        """The host carries on, and the device never gets any further."""
        torch.cuda._sleep(_FOR_EVER_S * 2_000_000_000)

    def _trap(self) -> None:
        device = self.device.torch_device
        torch.zeros(1, device=device).index_select(0, torch.full((1,), 9, device=device))

    def _abort(self) -> None:
        """A device error that a destructor meets first. No exception reaches Python then."""
        with suppress(RuntimeError):
            self._trap()
            self.device.synchronize()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()


class SharedGpuWorker(CheckedWorker):
    """Takes the first GPU whatever its rank. NCCL allows that only of ranks on different hosts."""

    def __init__(self, rank_info: RankInfo, board: ProgressBoard, memory_channel: socket.socket) -> None:
        os.environ |= {"NCCL_HOSTID": f"bulkhead-{rank_info.rank}", "NCCL_IB_DISABLE": "1"}
        super().__init__(structs.replace(rank_info, local_rank=0, local_ranks=1), board, memory_channel)
