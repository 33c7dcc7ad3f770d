"""The self-check notices a flaw in the attention of encoders."""

import pytest
import torch

from bulkhead_kernels.checks.cases.encoder import packed
from bulkhead_kernels.checks.known_answers import Checker, WrongKernel
from bulkhead_kernels.reference import ReferenceKernels

TOKENS = 400


def check(flaw):
    class Flawed(ReferenceKernels):
        def encoder_attention(self, out, qkv, heads, kv_heads, firsts, ends, scale, angles):
            given = {"firsts": firsts, "ends": ends, "angles": angles} | flaw
            super().encoder_attention(out, qkv, heads, kv_heads, scale=scale, **given)

    kernels = Flawed(torch.float32)
    out, qkv, angles = (torch.zeros(TOKENS, width) for width in (32, 96, 16))

    def warm_up():
        kernels.encoder_attention(out, qkv, 2, 2, *packed([TOKENS]), 0.25, angles)

    Checker(kernels, TOKENS, 100, lambda: None).check(warm_up)


def test_a_sound_kernel_passes():
    check({})


@pytest.mark.parametrize(
    "flaw",
    [{"angles": None}, {"firsts": packed([TOKENS])[0]}, {"ends": torch.arange(TOKENS) + 1}],
    ids=["unrotated", "sees other inputs", "causal"],
)
def test_a_flawed_kernel_fails(flaw):
    with pytest.raises(WrongKernel, match="is off by"):
        check(flaw)
