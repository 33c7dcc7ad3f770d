"""Stands in for a GPU under TRITON_INTERPRET=1, so that the CUDA path's logic can run on any machine."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.machine import available_memory
from bulkhead.worker.devices.base import Region
from bulkhead.worker.devices.cpu import CpuDevice
from bulkhead.worker.devices.cuda_gpu import Batches
from bulkhead_kernels.cuda import CudaKernels
from bulkhead_kernels.interface import Kernels, Replay


class _Rerunning(CudaKernels):
    def record(self, work: Callable[[], None], tokens: int) -> Replay:
        """Like a graph it serves only the size it was made for, so the runner has to pad."""
        work()
        return lambda tokens: work()


class InterpretedGpu:
    """Its memory is the host's."""

    device = torch.device("cpu")
    label = "the interpreted GPU"

    def __init__(self, host: CpuDevice) -> None:
        self._host = host
        self._capacity = self.free()

    def open(self, dtype: torch.dtype) -> tuple[Kernels, Batches]:
        kernels = _Rerunning(self.device, dtype)
        return kernels, kernels.warm_up_batches

    def capacity(self) -> int:
        return self._capacity

    def free(self) -> int:
        return available_memory()

    def peak(self, work: Callable[[], None]) -> int:
        work()
        return 0

    def exclusive(self) -> bool:
        return False

    def create(self, size: int) -> Region:
        return self._host.create(size, "kv")

    def attach(self, descriptor: int, size: int) -> Region:
        return self._host.attach(descriptor, size, "kv")

    def broken(self) -> bool:
        return False

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).clone()

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def mark(self) -> Callable[[], bool]:
        # The first answer is no, as it would be from a GPU.
        answers = iter([False])
        return lambda: next(answers, True)

    def synchronize(self) -> None:
        pass
