"""The CPU kernels' rates on a Llama-shaped model, as shares of this machine's measured limits.

    python load_tests/cpu_kernels.py [--model 360m] [--encoding int8] [--threads N]

A shared machine drifts, so each timing alternates with the two limits and the medians are reported.
"""

import argparse
import mmap
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.cpu import CpuKernels, usable_cores
from bulkhead_kernels.cpu.native.flow import loop
from bulkhead_kernels.cpu.native.launch import Launch
from bulkhead_kernels.cpu.native.memory import Pointer
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import host
from bulkhead_kernels.cpu.native.values import Value, Variable, fma, target
from bulkhead_kernels.operands import (
    FLOAT4_BLOCKS,
    INT16_ENCODINGS,
    PLAIN_DTYPES,
    Batch,
    Draws,
    Encoding,
    Matrix,
    Norm,
    Quantized,
    WeightSpec,
)

VOCABULARY, HEAD, BLOCK, MAX_TOKENS, MAX_ROWS, KV_BLOCKS = 49152, 64, 16, 512, 32, 384
HUGE_PAGE = 2 << 20
CHAINS, FMA_STEPS = 12, 100_000
STREAMS, SKEW = 8, 128
"""The skew keeps the streams out of each other's cache sets."""


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    kv_heads: int


SHAPES = {"135m": Shape(30, 576, 1536, 3), "360m": Shape(32, 960, 2560, 5)}


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In huge pages, like a rank's weights."""
    size = torch.Size(shape).numel() * dtype.itemsize
    memory = mmap.mmap(-1, -(-size // HUGE_PAGE) * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size].view(dtype).view(shape)


def read_memory(job: Launch, out: Pointer, rows: Pointer, width: Value) -> None:
    """Several streams side by side, which is the fastest way."""
    row, lanes, length = rows.row(job.task(job.tokens)), target().lanes, width // STREAMS
    totals = [Variable(row.load()) for _ in range(STREAMS)]
    for at in loop(0, length - SKEW * STREAMS, lanes):
        for n, total in enumerate(totals):
            total.add(row.load(at + n * (length + SKEW)))
    out.row(job.thread).store(0, sum(totals))


def multiply_add(job: Launch, out: Pointer) -> None:
    job.task(job.tokens)
    factor, totals = out.row(job.thread).load(), [Variable(out.load() + n) for n in range(CHAINS)]
    for _ in loop(0, FMA_STEPS):
        for total in totals:
            total.set(fma(factor, factor, total))
    out.row(job.thread).store(target().lanes, sum(totals))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class MachineLimits:
    def __init__(self, threads: int) -> None:
        self._launch, self._tasks = Launcher(threads, host()), 16 * threads
        self._memory, self._out = allocate((32, 1 << 21), torch.float32).fill_(1), torch.zeros(threads, 64)

    def bytes_per_second(self) -> float:
        rows, width = self._memory.shape
        work = partial(self._launch, read_memory, rows, self._out, self._memory, width)
        return self._memory.nbytes / seconds(work)

    def flops_per_second(self) -> float:
        work = partial(self._launch, multiply_add, self._tasks, self._out.zero_())
        return self._tasks * FMA_STEPS * CHAINS * host().lanes * 2 / seconds(work)


class Model:
    """One layer's random weights are copied to all, which is quick and no easier on the caches."""

    def __init__(self, kernels: CpuKernels, shape: Shape, encoding: Encoding) -> None:
        self.kernels, self.shape = kernels, shape
        hidden, inner, qkv = shape.hidden, shape.inner, shape.hidden + 2 * shape.kv_heads * HEAD
        sizes = ((qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner))
        first = [self._random(*size, encoding) for size in sizes]
        self.layers = [first, *([self._copy(matrix) for matrix in first] for _ in range(shape.layers - 1))]
        self.head = self._random(VOCABULARY, hidden, "int8" if encoding == "int4" else encoding)
        self.caches = [
            kernels.kv_cache(KV_BLOCKS, BLOCK, shape.kv_heads, HEAD, torch.float16, allocate)
            for _ in self.layers
        ]
        for cache in self.caches:
            cache.keys.fill_(0.5)
            cache.values.fill_(0.5)
        indices = partial(torch.zeros, dtype=torch.int32)
        self.batch = Batch(
            indices(MAX_TOKENS), indices(MAX_TOKENS), indices(MAX_ROWS, KV_BLOCKS), indices(1), 0
        )
        self.x, self.residual, self.mixed, self.qkv, self.gates, self.inner = (
            torch.randn(MAX_TOKENS, width) for width in (hidden, hidden, hidden, qkv, 2 * inner, inner)
        )
        self.logits = torch.empty(MAX_ROWS, VOCABULARY)
        self.forward = kernels.record(self._forward, MAX_TOKENS)
        self.attention = kernels.record(self._attention, MAX_TOKENS)

    def _random(self, outputs: int, inputs: int, encoding: Encoding) -> Matrix:
        group = (FLOAT4_BLOCKS | {"int4": 32}).get(encoding, 0)
        spec = WeightSpec(
            outputs, inputs, encoding, group, rounds_inputs=True, short_scales=encoding == "int4"
        )
        matrix, rows = self.kernels.matrix(spec, allocate), torch.randn(64, inputs)
        scales = torch.full((64, spec.groups), 0.01)
        given: Tensor | Quantized = rows / 30
        if encoding == "int4":
            given = Quantized((rows * 2 + 8).clamp(0, 15).byte(), scales, torch.full_like(scales, 8).byte())
        elif encoding in FLOAT4_BLOCKS:
            given = Trial(self.kernels, torch.float32).weights(spec, 64)
        elif encoding not in (*PLAIN_DTYPES, *INT16_ENCODINGS):
            given = Quantized(
                (rows * 4).to(torch.int8 if encoding == "int8" else torch.float8_e4m3fn), scales
            )
        for first in range(0, outputs, 64):
            self.kernels.pack(matrix, given, first)
        return matrix

    def _copy(self, matrix: Matrix) -> Matrix:
        parts = (matrix.data, matrix.scales, matrix.zeros, matrix.bound)
        copies = [part if part is None else allocate(part.shape, part.dtype).copy_(part) for part in parts]
        return Matrix(matrix.spec, *copies)

    def _attention(self) -> None:
        for cache in self.caches:
            self.kernels.attention(self.mixed, self.qkv[:, : self.shape.hidden], cache, self.batch, 0.125)

    def _forward(self) -> None:
        run, norm = self.kernels, Norm(torch.ones(self.shape.hidden), 1e-5)
        rope = torch.rand(KV_BLOCKS * BLOCK, HEAD)
        run.embed(self.residual, self.head, torch.randint(VOCABULARY, (MAX_TOKENS,), dtype=torch.int32))
        for (qkv, out, gate_up, down), cache in zip(self.layers, self.caches, strict=True):
            run.norm(self.x, self.x, norm, self.residual)
            run.linear(self.qkv, self.x, qkv)
            run.rope_and_store(self.qkv, cache, self.batch, rope)
            run.attention(self.mixed, self.qkv[:, : self.shape.hidden], cache, self.batch, 0.125)
            run.linear(self.x, self.mixed, out)
            run.norm(self.x, self.x, norm, self.residual)
            run.linear(self.gates, self.x, gate_up)
            run.activate(self.inner, self.gates, "silu")
            run.linear(self.x, self.inner, down)

    def arrange(self, sequences: int, tokens: int, context: int) -> None:
        """Each sequence brings the last `tokens` positions of its `context`."""
        blocks = -(-context // BLOCK)
        scattered = torch.randperm(KV_BLOCKS)[: sequences * blocks]
        self.batch.block_tables[:sequences, :blocks] = scattered.view(sequences, blocks)
        self.batch.positions[: sequences * tokens] = torch.arange(context - tokens, context).repeat(sequences)
        self.batch.rows[: sequences * tokens] = torch.arange(sequences).repeat_interleave(tokens)

    def step(self, sequences: int, tokens: int) -> None:
        self.forward(sequences * tokens)
        self.kernels.linear(self.logits[:sequences], self.x[:sequences], self.head)

    def attention_cost(self, sequences: int, tokens: int, context: int) -> tuple[float, float]:
        """Bytes read and floating-point operations."""
        per_position = 4 * self.shape.layers * sequences
        seen = tokens * (context - (tokens - 1) / 2)
        return per_position * context * self.shape.kv_heads * HEAD, per_position * seen * self.shape.hidden

    def step_cost(self, sequences: int, tokens: int, context: int) -> tuple[float, float]:
        size, flops = self.attention_cost(sequences, tokens, context)
        uses = [(matrix, sequences * tokens) for layer in self.layers for matrix in layer]
        for matrix, rows in (*uses, (self.head, sequences)):
            size += matrix.data.nbytes
            flops += 2 * rows * matrix.spec.outputs * matrix.spec.inputs
        return size, flops


def report(
    name: str, work: Callable[[], object], cost: tuple[float, float], limits: MachineLimits, rounds: int
) -> None:
    work()
    runs = [(limits.bytes_per_second(), limits.flops_per_second(), seconds(work)) for _ in range(rounds)]
    bandwidth, peak, taken = map(statistics.median, zip(*runs, strict=True))
    size_rate, flop_rate = cost[0] / taken, cost[1] / taken
    print(
        f"{name:<36}{taken * 1e3:8.2f} ms {size_rate / 1e9:6.1f} GB/s {size_rate / bandwidth:4.0%} of "
        f"{bandwidth / 1e9:.1f} {flop_rate / 1e9:6.0f} GFLOP/s {flop_rate / peak:4.0%} of {peak / 1e9:.0f}"
    )


def report_sampling(kernels: CpuKernels) -> None:
    logits, out = 3 * torch.randn(MAX_ROWS, VOCABULARY), torch.empty(MAX_ROWS, dtype=torch.int32)
    rules = {
        "greedy": (0.0, 0, 1.0),
        "temperature": (1.0, 0, 1.0),
        "top-p": (1.0, 0, 0.9),
        "top-k": (1.0, 50, 1.0),
    }
    for name, (temperature, top_k, top_p) in rules.items():
        full = partial(torch.full, (MAX_ROWS,))
        draws = Draws(full(temperature), full(top_k).int(), full(top_p), full(0.0), torch.arange(MAX_ROWS))
        taken = statistics.median(seconds(partial(kernels.sample, out, logits, draws)) for _ in range(9))
        print(f"{f'sample {MAX_ROWS} rows, {name}':<36}{taken * 1e3:8.2f} ms")


def report_argmax_index(model: Model) -> None:
    """A pass runs before each timing, as in a step, so that neither way finds its weights in a cache."""
    kernels, argmax_index = model.kernels, model.kernels.argmax_index(model.head, allocate)
    if argmax_index is None:
        return
    for first in range(0, VOCABULARY, 1024):
        kernels.pack(model.head, torch.randn(1024, model.shape.hidden) / 30, first)
    argmax_index.fill()
    x = torch.randn(MAX_ROWS, model.shape.hidden)
    for rows in (1, 8, 32):
        ways = (
            partial(kernels.linear, model.logits[:rows], x[:rows], model.head),
            partial(argmax_index.largest, torch.empty(rows, 2), x, torch.arange(rows).int(), VOCABULARY),
        )
        medians = []
        for replay in (kernels.record(way, rows) for way in ways):
            runs = [(model.forward(1), seconds(partial(replay, rows)))[1] for _ in range(15)]
            medians.append(statistics.median(runs) * 1e3)
        print(
            "{:<36}{:8.2f} ms for all logits, {:.2f} ms for the largest".format(
                f"output layer, {rows}", *medians
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="135m", help="which SmolLM2's shape")
    parser.add_argument("--encoding", choices=get_args(Encoding), default="int12")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Model(CpuKernels(options.threads), SHAPES[options.model], options.encoding)
    limits = MachineLimits(options.threads)
    print(f"{options.model}, {options.encoding}, {options.threads} threads of {host().cpu}")
    for case in ((1, 1, 192), (1, 5, 192), (4, 1, 192), (8, 1, 192), (32, 1, 192), (1, 128, 128)):
        model.arrange(*case)
        name = "step, {} x {} tokens, context {}".format(*case)
        report(name, partial(model.step, *case[:2]), model.step_cost(*case), limits, options.rounds)
    for case in ((1, 1, 2048), (32, 1, 192), (1, 128, 2048)):
        model.arrange(*case)
        name = "attention, {} x {}, context {}".format(*case)
        work = partial(model.attention, case[0] * case[1])
        report(name, work, model.attention_cost(*case), limits, options.rounds)
    report_sampling(model.kernels)
    report_argmax_index(model)


if __name__ == "__main__":
    main()
