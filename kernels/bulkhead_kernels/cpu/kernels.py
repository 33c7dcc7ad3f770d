"""The CPU set."""

from collections.abc import Callable

import torch
from torch import Tensor

from bulkhead_kernels.cpu import rowwise, sampling
from bulkhead_kernels.cpu.exchange import Exchange
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget, host
from bulkhead_kernels.cpu.ops.attention import CpuAttentionOps
from bulkhead_kernels.cpu.ops.encoder import CpuEncoderOps
from bulkhead_kernels.cpu.ops.experts import CpuExpertOps
from bulkhead_kernels.cpu.ops.latent import CpuLatentOps
from bulkhead_kernels.cpu.ops.matrices import CpuMatrixOps
from bulkhead_kernels.cpu.ops.recurrent import CpuRecurrentOps
from bulkhead_kernels.cpu.ops.rowwise import CpuRowwiseOps
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface import HostAction, Kernels, Replay
from bulkhead_kernels.operands import (
    Adapters,
    Draws,
)


class CpuKernels(
    CpuMatrixOps,
    CpuRowwiseOps,
    CpuAttentionOps,
    CpuEncoderOps,
    CpuLatentOps,
    CpuRecurrentOps,
    CpuExpertOps,
    Kernels,
):
    """Results are the same to the last bit for any batch, chunking and number of threads."""

    replays_any_batch = True

    def __init__(self, threads: int, target: CpuTarget | None = None) -> None:
        if threads < 1:
            raise ValueError(f"the kernels need at least one thread, not {threads}")
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.threads = threads
        self._target = target or host()
        self._launch = Launcher(threads, self._target)
        self._buffers: dict[str, Tensor] = {}

    def lora(self, out: Tensor, x: Tensor, adapters: Adapters, slots: Tensor) -> None:
        tokens, (sections, count, max_rank, inputs) = len(x), adapters.down.shape
        expect((tokens, sum(adapters.widths)), out)
        expect((tokens, inputs), x)
        expect((sections, count, max_rank, inputs), adapters.down)
        expect((count, max_rank, out.shape[1]), adapters.up)
        expect((sections, count), adapters.ranks, dtype=torch.int32)
        expect((tokens,), slots, dtype=torch.int32)
        for part, down, up, ranks in adapters.sections(out):
            sizes = (inputs, part.shape[1], down.stride(1), up.stride(1))
            self._launch(rowwise.lora, tokens, part, x, down, up, ranks, slots, *sizes, max_rank=max_rank)

    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        rows, width = logits.shape
        expect((rows, width), logits)
        expect((rows,), out, draws.top_k, dtype=torch.int32)
        expect((rows,), draws.temperature, draws.top_p, draws.min_p)
        expect((rows,), draws.keys, dtype=torch.int64)
        scratch = self._buffer("gaps", self.threads, 2 * (width + self._target.lanes))
        rules = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys)
        self._launch(sampling.sample, rows, out, logits, width, *rules, scratch)

    def exchange(self, memory: Tensor, rank: int, ranks: int, timeout_s: float) -> Exchange:
        return Exchange(self._launch, memory, rank, ranks, timeout_s)

    def record(self, work: Callable[[], None], tokens: int) -> Replay:
        return self._launch.record(work, tokens)

    def call_host(self, action: HostAction, tokens: int) -> None:
        self._launch.call_host(action, tokens)

    def post(self, cell: Tensor, value: int) -> None:
        expect((1,), cell.view(-1), dtype=torch.int64)
        self._launch(rowwise.post, None, cell, value)
