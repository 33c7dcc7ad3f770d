"""Sampling sets most of a peaked row aside, and still draws what the reference draws from all of it."""

import math
from functools import partial

import pytest
import torch

from bulkhead_kernels.operands import Draws
from bulkhead_kernels.reference import ReferenceKernels

ROWS, WIDTH = 100, 2003


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p", "drawn"),
    [(0, 0.5, 0.0, {7, 2002}), (900, 0.5, 0.0, {7, 2002}), (2, 0.5, 0.0, {7}), (0, 0.5, 0.001, {7})],
)
def test_unlikely_tokens_count_towards_top_p_unless_an_earlier_rule_drops_them(
    kernels, top_k, top_p, min_p, drawn
):
    # The likeliest token has over half of the weight of the first two, and under half of all.
    logits = torch.full((ROWS, WIDTH), -9.4)
    logits[:, 7], logits[:, 2002] = 0.0, math.log(0.9)
    every = partial(torch.full, (ROWS,))
    draws = Draws(every(1.0), every(top_k).int(), every(top_p), every(min_p), torch.arange(ROWS))
    got, expected = torch.empty(2, ROWS, dtype=torch.int32)
    kernels.sample(got, logits, draws)
    ReferenceKernels().sample(expected, logits, draws)
    assert torch.equal(got, expected)
    assert set(got.tolist()) == drawn
