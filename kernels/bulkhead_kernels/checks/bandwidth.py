"""How fast decode attention reads the cache, beside how fast the device can copy."""

import statistics
import time
from collections.abc import Callable

import torch

from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.interface import Kernels


def _seconds(device: torch.device, work: Callable[[], object], calls: int) -> float:
    """The median of five rounds. Calls are queued back to back, which hides the cost of launching them."""

    def finished_at(count: int) -> float:
        for _ in range(count):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    marks = [finished_at(1), *(finished_at(calls) for _ in range(5))]
    return statistics.median(map(float.__sub__, marks[1:], marks)) / calls


def copy_bandwidth(device: torch.device, size: int, calls: int = 50) -> float:
    """Bytes read plus bytes written, per second. `size` should be many times the device's cache."""
    source = torch.randint(0, 256, (size,), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * size / _seconds(device, lambda: target.copy_(source), calls)


def decode_attention_bandwidth(kernels: Kernels, sequences: int, context: int, calls: int = 50) -> float:
    """Bytes of keys and values per second, with Llama-3.1-8B's heads and scattered blocks."""
    heads, kv_heads, head_size, block_size = 32, 8, 128, 16
    trial = Trial(kernels, kernels.dtype)
    tables, blocks = trial.scattered_tables([context] * sequences, block_size)
    cache = kernels.kv_cache(blocks, block_size, kv_heads, head_size, kernels.dtype, trial.allocate)
    cache.keys.normal_()
    cache.values.normal_()
    batch = trial.batch(tables, [range(context - 1, context)] * sequences)
    queries, out = trial.rows(sequences, heads * head_size), trial.blank(sequences, heads * head_size)
    seconds = _seconds(
        kernels.device, lambda: kernels.attention(out, queries, cache, batch, head_size**-0.5), calls
    )
    return 2 * sequences * context * kv_heads * head_size * kernels.dtype.itemsize / seconds
