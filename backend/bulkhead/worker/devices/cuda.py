"""An NVIDIA GPU: how its memory is shared out, and what is done where the driver cannot share it."""

import os
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.errors import Unavailable
from bulkhead.ipc.messages import RankInfo
from bulkhead.machine import gpu_step_tokens, show_bytes
from bulkhead.settings import Settings
from bulkhead.worker.devices import cuda_placement as placement
from bulkhead.worker.devices.base import Device, Region
from bulkhead.worker.devices.cpu import CpuDevice
from bulkhead.worker.devices.cuda_driver import DriverError
from bulkhead.worker.devices.cuda_gpu import Gpu, RealGpu, first_line
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import PLAIN_DTYPES

_MIB = 1 << 20
# CUDA tells only what all processes use together, so another model that loads at the same moment
# would be counted as this rank. These two bound that error.
_MOST_CONTEXT_BYTES = 768 * _MIB
_MOST_LIBRARY_BYTES = 2048 * _MIB
_UNMEASURED_BYTES = 256 * _MIB
"""For kernels that load later, and for the allocator's fragments."""
_GRAPH_LAYER_BYTES = 256 << 10
"""An estimate of what the driver keeps for one layer's launches in a graph. LoRA doubles the launches."""
_DECODE_GRAPHS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
# Reading the weights hides the padding of a small step, and a larger one is padded by an eighth at most.
_MIXED_GRAPHS = (8, 16, 32, 48, *range(64, 512, 32), *range(512, 1025, 64))
_DEVICE_ERROR = re.compile(r"CUDA (driver )?error|Triton Error \[CUDA\]|CUBLAS_STATUS_|unhandled cuda error")
_DECLINED = re.compile(
    r"out of memory|CUBLAS_STATUS_(ALLOC_FAILED|NOT_SUPPORTED|INVALID_VALUE|ARCH_MISMATCH)"
)
"""Errors of calls that launched nothing."""


def _find_gpu(settings: Settings, rank_info: RankInfo) -> Gpu:
    if placement.interpreting():
        placement.require_triton()
        from bulkhead.worker.devices.cuda_interpreted import InterpretedGpu

        return InterpretedGpu(CpuDevice(settings, rank_info))
    index = placement.choose_gpu(settings.device, rank_info, visible := placement.count_gpus())
    if settings.spare_gpus and not rank_info.gpus:
        placement.check_spares(settings.spare_gpus, visible)
    placement.require_triton()
    return RealGpu(index)


class CudaDevice(Device):
    name = "cuda"

    def __init__(self, settings: Settings, rank_info: RankInfo, gpu: Gpu | None = None) -> None:
        super().__init__(settings, rank_info)
        self._gpu = gpu or _find_gpu(settings, rank_info)
        self.torch_device, self.label = self._gpu.device, self._gpu.label
        self._interpreted = placement.interpreting()
        self.backend = "gloo" if self._interpreted else "nccl"
        self.step_tokens = gpu_step_tokens(self._gpu.capacity())
        if self._interpreted:
            self.step_tokens = 128
            self.notes.append("TRITON_INTERPRET is set, so the CUDA kernels run on the CPU, very slowly")
        self._budget = int(settings.gpu_memory_utilization * self._gpu.capacity())
        self._wants_standby = settings.standby and settings.max_restarts > 0
        self._sharing = True
        self._weight_bytes = self._graph_bytes = 0
        placement.configure_nccl(os.environ)

    def kernels(self, dtype: str) -> Kernels:
        chosen = dtype
        if self._interpreted and dtype == "bfloat16":
            chosen = "float16"
            self.notes.append("the interpreter lacks bfloat16, so the model runs in float16")
        elif not self._interpreted and dtype == "float32" and self.settings.dtype == "auto":
            chosen = "bfloat16"
            self.notes.append("the checkpoint is float32 and runs in bfloat16; set dtype to keep float32")
        kernels, self._batches = self._gpu.open(PLAIN_DTYPES[chosen])
        self._free_at_start = self._gpu.free()
        return kernels

    def _refusal(self, need: str, available: int, remedies: str) -> Unavailable:
        """Names whichever is the tighter limit: the model's share, or the `available` bytes."""
        limit, remedy = f"has {show_bytes(available)} for it", "free some"
        if self._budget < available:
            share, capacity = self.settings.gpu_memory_utilization, show_bytes(self._gpu.capacity())
            limit = f"gives the model {show_bytes(self._budget)} ({share:g} of {capacity})"
            remedy = "raise gpu_memory_utilization"
        return Unavailable(
            f"too little GPU memory: {need}, and {self._gpu.label} {limit}; {remedy}, {remedies}"
        )

    def check_room(self, weight_bytes: int) -> None:
        if weight_bytes > min(free := self._gpu.free(), self._budget):
            need = f"the weights of rank {self.rank_info.rank} take {show_bytes(weight_bytes)}"
            raise self._refusal(need, free, "raise tensor_parallel_size, or set quantization to int8")

    def _measure(self, profile_run: Callable[[], None]) -> tuple[int, int]:
        """What one rank needs besides weights and cache, and how much of that this one holds already."""
        try:
            peak = self._gpu.peak(profile_run)
        except torch.OutOfMemoryError as error:
            raise Unavailable(
                f"too little GPU memory: the largest step does not fit on {self._gpu.label} beside "
                f"{show_bytes(self._weight_bytes)} of weights; lower max_num_batched_tokens or max_num_seqs"
            ) from error
        if self._interpreted:
            return peak, 0
        context = self._gpu.capacity() - self._free_at_start
        libraries = self._free_at_start - self._gpu.free() - self._weight_bytes
        held = min(max(context, 0), _MOST_CONTEXT_BYTES) + min(max(libraries, 0), _MOST_LIBRARY_BYTES)
        return held + peak + peak // 8 + self._graph_bytes + _UNMEASURED_BYTES, held

    def reserve_for_graphs(self, sizes: int, layers: int, largest_pass: Callable[[], None]) -> None:
        # Graphs take their scratch memory from a pool of their own, which eager steps cannot use.
        pool = self._gpu.peak(largest_pass)
        self._graph_bytes += pool + sizes * layers * _GRAPH_LAYER_BYTES * (
            3 if self.settings.enable_lora else 1
        )

    def kv_room(self, profile_run: Callable[[], None]) -> tuple[int, int]:
        each, held = self._measure(profile_run)
        standby = self._wants_standby and self._sharing
        working = each * (1 + standby)
        available = self._gpu.free() + held + self._weight_bytes
        usual = min(self._budget, available) - self._weight_bytes - working
        if self.settings.num_kv_blocks:
            self._budget = max(self._budget, available)  # A chosen number of blocks overrides the share.
        elif available < self._budget and not self._interpreted:
            self.notes.append(
                f"{self._gpu.label} has only {show_bytes(available)} for the model, where "
                f"gpu_memory_utilization allows {show_bytes(self._budget)}, so the KV cache is smaller"
            )
        room = min(self._budget, available) - self._weight_bytes - working
        if room <= 0:
            need = (
                f"before any KV cache the weights take {show_bytes(self._weight_bytes)} and running the "
                f"rank{' and its standby' * standby} takes {show_bytes(working)}"
            )
            raise self._refusal(need, available, "set standby to false, " * standby + "or lower max_num_seqs")
        # Recurrent states are sized from the first, and so do not follow the blocks beyond the share.
        return max(usual, 0), room

    def create(self, size: int, purpose: Literal["weights", "kv"]) -> Region:
        if purpose == "weights":
            self._weight_bytes = size
        try:
            shared = self._create_shared(size)
            return shared or Region(torch.zeros(size, dtype=torch.uint8, device=self.torch_device), None)
        except (DriverError, torch.OutOfMemoryError) as error:
            what = "weights" if purpose == "weights" else "KV cache"
            raise Unavailable(
                f"too little GPU memory: {show_bytes(size)} is needed for the {what}, and {self._gpu.label} "
                f"now has {show_bytes(self._gpu.free())} free; free some, or lower gpu_memory_utilization"
            ) from error

    def _create_shared(self, size: int) -> Region | None:
        if not self._sharing:
            return None
        try:
            if self._wants_standby and self._gpu.exclusive():
                raise DriverError("its compute mode admits one process at a time")
            return self._protectable(self._gpu.create(size))
        except DriverError as error:
            if error.out_of_memory:
                raise
            self._sharing = False
            self.notes.append(
                f"{self._gpu.label} cannot share memory ({error}), so there are no standbys and a fault is "
                "recovered by reloading the weights and replaying"
            )
            return None

    def attach(self, descriptor: int, size: int, purpose: Literal["weights", "kv"]) -> Region:
        return self._protectable(self._gpu.attach(descriptor, size))

    def _protectable(self, region: Region) -> Region:
        def protect() -> None:
            try:
                region.protect()
            except DriverError as error:
                self.notes.append(f"the weights stay writable, as {error}")

        return Region(region.memory, region.descriptor, protect)

    def warm_up_batches(self, max_tokens: int, max_sequences: int) -> list[list[int]]:
        # `max_tokens` is also bounded by the length of one sequence, and several can fill a larger step.
        # An encoder's longest text may exceed the token budget.
        step_tokens = max(self.settings.max_num_batched_tokens or self.step_tokens, max_tokens)
        return self._batches(min(step_tokens, max_tokens * max_sequences), max_sequences)

    def warm_up_tiles(self, max_tokens: int) -> list[int]:
        return [sum(counts) for counts in self._batches(max_tokens, 1)]

    def graph_sizes(self, max_sequences: int) -> list[int]:
        return self._sizes_up_to(max_sequences, (1, 4) if self._interpreted else _DECODE_GRAPHS)

    def mixed_graph_sizes(self, max_tokens: int) -> list[int]:
        sizes = self._sizes_up_to(max_tokens, (16,) if self._interpreted else _MIXED_GRAPHS)
        return sizes if max_tokens > 1 else []

    def _sizes_up_to(self, most: int, sizes: tuple[int, ...]) -> list[int]:
        return [] if self.settings.enforce_eager else sorted({min(size, most) for size in sizes})

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._gpu.upload(array)

    def download(self, tensor: Tensor) -> Tensor:
        return self._gpu.download(tensor)

    def mark(self) -> Callable[[], bool]:
        return self._gpu.mark()

    def synchronize(self) -> None:
        self._gpu.synchronize()

    def spoils_memory(self, error: Exception) -> bool:
        # A kernel's fault surfaces in whatever call comes next, under that library's own kind of error.
        if self._gpu.broken():
            return True
        return bool(_DEVICE_ERROR.search(str(error)) and not _DECLINED.search(first_line(error)))
