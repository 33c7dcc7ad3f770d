"""Decides which fast paths a model does without, alike on all ranks, or refuses the GPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import TYPE_CHECKING, cast

import torch

from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.ipc.messages import Load, Verdict
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.graph_runner import GraphKind
from bulkhead_kernels.checks.known_answers import Checker, WrongKernel

if TYPE_CHECKING:
    from bulkhead_kernels.cuda import CudaKernels
    from bulkhead_kernels.cuda.chip import FastPath

_KERNEL_PATHS: "tuple[FastPath, ...]" = ("cublas", "fp8 arithmetic", "dependent launch")
"""In the order of trying. Without the last, every kernel compiles again."""
_GRAPH_PATHS: dict[str, tuple[GraphKind, ...]] = {"mixed graphs": ("mixed",), "graphs": ("mixed", "decode")}
_CONTEXT, _INTERPRETED_CONTEXT = 4100, 150


class SelfCheck:
    """Ranks that attach inherit the verdict, and so do those that reload on the same kinds of GPU."""

    def __init__(self, communicator: RankCommunicator, command: Load) -> None:
        self._communicator, self._device = communicator, communicator.device
        self._kernels = cast("CudaKernels", communicator.kernels)
        self._gather = communicator.rendezvous.gather
        self.verdict = command.earlier.verdict if command.earlier else Verdict()
        self.needed = False
        if self._device.name == "cuda":
            gpus = self._gather(self._device.label)
            self.needed = not command.attach and (command.resize or gpus != self.verdict.gpus)
            if self.needed:
                self.verdict = Verdict(gpus, list(self.verdict.disabled))
            self._turn_off_kernel_paths()

    @property
    def context(self) -> int:
        """The length of the long sequence in a step."""
        return _INTERPRETED_CONTEXT if self._kernels.chip.interpreted else _CONTEXT

    @property
    def disabled_graphs(self) -> list[GraphKind]:
        return [kind for path in self.verdict.disabled for kind in _GRAPH_PATHS.get(path, ())]

    def _turn_off_kernel_paths(self, *on_trial: str) -> None:
        off = {*self.verdict.disabled, *on_trial}
        self._kernels.set_disabled(frozenset(path for path in _KERNEL_PATHS if path in off))

    def _turn_off(self, path: str, reason: str) -> None:
        if path not in self.verdict.disabled:
            self.verdict.disabled.append(path)
            self._turn_off_kernel_paths()
            self._device.notes.append(f"the self-check turned off the fast path '{path}', as {reason}")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.verdict.seconds += time.perf_counter() - started

    def check_kernels(self, warm_up: Callable[[], None], max_model_len: int) -> None:
        """This overwrites the weights. No collective runs, so a rank may try again while others wait."""
        checker = Checker(self._kernels, max_model_len, self.context, self._communicator.board.tick)
        with self._timed():
            while True:
                findings = self._gather(self._paths_at_fault(lambda: checker.check(warm_up)))
                for found in findings:
                    for path, reason in found.items():
                        self._turn_off(path, reason)
                # A path that only another rank turned off leaves this one with kernels that are unchecked.
                if all(found.keys() == findings[0].keys() for found in findings):
                    return

    def _paths_at_fault(self, check: Callable[[], None]) -> dict[str, str]:
        """The fewest without which the check passes, each with the reason."""
        paths = [path for path in _KERNEL_PATHS if self._kernels.chip.uses(path)]
        failures: list[str] = []
        for count in range(len(paths) + 1):
            for chosen in combinations(paths, count):
                self._turn_off_kernel_paths(*chosen)
                if (failure := self._failure(check)) is None:
                    return dict.fromkeys(chosen, failures[0]) if failures else {}
                failures.append(failure)
        raise self._refusal(failures[-1])

    def _failure(self, check: Callable[[], None]) -> str | None:
        try:
            check()
        except (WrongKernel, torch.OutOfMemoryError) as error:
            cause = error.__cause__ if isinstance(error, WrongKernel) else error
            if isinstance(cause, torch.OutOfMemoryError):
                raise Unavailable(
                    f"too little GPU memory: the largest step does not fit on {self._device.label} beside "
                    "the weights; lower max_num_batched_tokens or max_num_seqs"
                ) from error
            failure = f"on {self._device.label} the kernel {error}"
            if isinstance(cause, Exception) and self._device.spoils_memory(cause):
                raise self._refusal(failure) from error
            return failure
        return None

    @staticmethod
    def _refusal(failure: str) -> BulkheadError:
        return BulkheadError(
            f"the self-check failed, so the model could give wrong tokens: {failure}; use another GPU or "
            "another version of triton, or set device to cpu, and report this with the output of "
            "`python -m bulkhead.gpu_check`"
        )

    def check_graphs(self, compare: Callable[[], dict[GraphKind, str]]) -> bool:
        """`compare` gives what is wrong with each kind. True if the kernels have changed, and so must be
        checked and captured again."""
        with self._timed():
            findings = self._gather(
                {kind: f"on {self._device.label} {reason}" for kind, reason in compare().items()}
            )
        wrong = {kind: reason for found in reversed(findings) for kind, reason in found.items()}
        if not wrong:
            return False
        reason = wrong.get("decode") or wrong["mixed"]
        # Eager launches are too far apart to overlap, so a race between two kernels shows only in a graph.
        if any(self._gather(self._kernels.chip.uses("dependent launch"))):
            self._turn_off("dependent launch", reason)
            return True
        self._turn_off("graphs" if "decode" in wrong else "mixed graphs", reason)
        return False
