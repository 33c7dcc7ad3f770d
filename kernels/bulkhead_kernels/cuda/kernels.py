"""The CUDA set."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from bulkhead_kernels.cuda import lora, sampling
from bulkhead_kernels.cuda.chip import Chip, FastPath
from bulkhead_kernels.cuda.fp8 import CudaFp8
from bulkhead_kernels.cuda.graphs import Graphs
from bulkhead_kernels.cuda.ops.attention import CudaAttentionOps
from bulkhead_kernels.cuda.ops.base import require_plain
from bulkhead_kernels.cuda.ops.encoder import CudaEncoderOps
from bulkhead_kernels.cuda.ops.experts import CudaExpertOps
from bulkhead_kernels.cuda.ops.latent import CudaLatentOps
from bulkhead_kernels.cuda.ops.matrices import CudaMatrixOps
from bulkhead_kernels.cuda.ops.recurrent import CudaRecurrentOps
from bulkhead_kernels.cuda.ops.rowwise import CudaRowwiseOps
from bulkhead_kernels.cuda.progress import ProgressPublisher
from bulkhead_kernels.interface import Kernels, Replay
from bulkhead_kernels.operands import (
    Adapters,
    Draws,
)


class CudaKernels(
    CudaMatrixOps,
    CudaRowwiseOps,
    CudaAttentionOps,
    CudaEncoderOps,
    CudaLatentOps,
    CudaRecurrentOps,
    CudaExpertOps,
    Kernels,
):
    """Makes `device` the calling thread's current one, and must be used from that thread.

    On the `cpu` device, with TRITON_INTERPRET=1 set before Triton is imported, it is interpreted.
    `chip` tiles the kernels for some other GPU than the device.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, chip: Chip | None = None) -> None:
        require_plain(dtype, "activations")
        self.chip = chip or Chip.of(device)
        if self.chip.interpreted and dtype == torch.bfloat16:
            raise ValueError("Triton's interpreter computes garbage in bfloat16; use float16 or float32")
        self._graphs: Graphs | None = None
        if device.type == "cuda":
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are.
            self._graphs = Graphs(device)
        self.device = device
        self.dtype = dtype
        self.fp8 = CudaFp8.of(self.chip, dtype)
        self._progress = ProgressPublisher(device)

    def disable(self, path: FastPath) -> None:
        self.set_disabled(self.chip.disabled | {path})

    def set_disabled(self, paths: frozenset[FastPath]) -> None:
        """Other variants take their place, so warm-up and any recording must follow this."""
        self.chip = replace(self.chip, disabled=paths)
        self.fp8 = CudaFp8.of(self.chip, self.dtype)

    def warm_up_batches(self, max_tokens: int, max_sequences: int) -> list[list[int]]:
        """Batches, as tokens per sequence, that between them launch every variant of every kernel.

        Each must run through the whole model and the sampler. Their sequences are as short as they can be.
        """
        batches = [[2]] if max_tokens > 1 else []
        if self.chip.interpreted:
            return [*batches, [1]]
        sizes = {min(1 << power, max_tokens) for power in range(max_tokens.bit_length() + 1)}
        # An eager step has any size, and cuBLAS may take another kernel for an odd one.
        for tokens in sorted(sizes | {max(max_tokens - 1, 1)}):
            sequences = min(tokens, max_sequences)
            batches.append([(tokens + index) // sequences for index in range(sequences)])
        return batches

    def lora(self, out: Tensor, x: Tensor, adapters: Adapters, slots: Tensor) -> None:
        lora.lora(self.chip, out, x, adapters, slots)

    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        sampling.sample(self.chip, out, logits, draws)

    def record(self, work: Callable[[], None], tokens: int) -> Replay | None:
        """On a GPU this also runs `work` once, so its inputs must be valid and point at scratch blocks."""
        return self._graphs.record(work) if self._graphs else None

    def post(self, cell: Tensor, value: int) -> None:
        """The value appears a few milliseconds after the device gets here. A graph posts nothing."""
        if self.device.type != "cuda":
            super().post(cell, value)
        elif not torch.cuda.is_current_stream_capturing():
            self._progress.post(torch.cuda.current_stream(self.device).record_event(), cell, value)
