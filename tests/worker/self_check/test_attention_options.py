"""The self-check notices a kernel that ignores one of attention's options."""

from dataclasses import replace

import pytest
import torch

from bulkhead_kernels.checks.known_answers import Checker, WrongKernel
from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.interface.attention import HeadOptions
from bulkhead_kernels.operands import Norm
from bulkhead_kernels.reference import ReferenceKernels

SIZE, POSITIONS = 16, 256


def check(kernels, parts):
    """Constants are as before the checkpoint is read, and as at the first positions: they do nothing."""
    trial = Trial(kernels, torch.float32)
    batch = trial.batch(torch.zeros(3, 16, dtype=torch.int32), [range(5), range(1)])
    cache = trial.stale_cache(2, 16, 2, SIZE)
    cache = replace(cache, keys=cache.keys[:, :, :1], values=cache.values[:, :, :1], kv_heads=1)
    qkv, angles = trial.rows(6, (1 + len(parts)) * SIZE), 3 * trial.normal(POSITIONS, SIZE // 2)
    options = HeadOptions(parts, True, Norm(torch.zeros(SIZE), 1e-6), torch.ones(POSITIONS, 1))

    def warm_up():
        kernels.rope_and_store(qkv, cache, batch, torch.cat([angles.cos(), angles.sin()], 1), None, options)
        out, queries = trial.blank(6, 2 * SIZE), qkv[:, : 2 * SIZE]
        kernels.attention(
            out, queries, cache, batch, 0.25, 60, 0.0, True, torch.full((2,), -99.0), batch.positions
        )

    Checker(kernels, POSITIONS, 100, lambda: None).check(warm_up)


def ignoring(options=None, chunked=True, sinks=True, stride=True, ahead=True):
    class Flawed(ReferenceKernels):
        def rope_and_store(self, qkv, cache, batch, rope, norms, given):
            super().rope_and_store(qkv, cache, batch, rope, norms, replace(given, **options or {}))

        def attention(self, out, queries, cache, batch, scale, window, soft_cap, _, given, last_seen):
            if not stride:
                adjacent = cache.keys.as_strided(cache.keys.shape, (16 * SIZE, SIZE, SIZE, 1))
                cache = replace(cache, keys=adjacent)
            options = (chunked, given if sinks else None, last_seen if ahead else None)
            super().attention(out, queries, cache, batch, scale, window, soft_cap, *options)

    return Flawed(torch.float32)


@pytest.mark.parametrize("parts", ["qkv", "qk", "q"])
def test_sound_kernels_pass(parts):
    check(ignoring(), parts)


@pytest.mark.parametrize(
    ("parts", "flaw"),
    [
        ("qkv", {"options": {"interleaved": False}}),
        ("qk", {"options": {"value_norm": None}}),
        ("q", {"options": {"query_scales": None}}),
        ("qkv", {"chunked": False}),
        ("q", {"sinks": False}),
        ("qkv", {"stride": False}),
        ("qkv", {"ahead": False}),
    ],
    ids=str,
)
def test_a_kernel_that_ignores_an_option_fails(parts, flaw):
    with pytest.raises(WrongKernel, match="is off by"):
        check(ignoring(**flaw), parts)
