"""Products of int16 matrices, against float64."""

import math
from itertools import pairwise

import pytest
import torch

from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.interface.experts import Experts
from bulkhead_kernels.operands import INT16_LENGTH, INT16_RUN, Quantized, WeightSpec


def packed(trial, values):
    rows = Quantized(values.short(), (0.5 + trial.normal(len(values), 1).abs()) / 2000)
    matrix = trial.kernels.matrix(WeightSpec(*values.shape, "int16"), trial.allocate)
    trial.kernels.pack(matrix, rows)
    return matrix, rows.expand(0).double()


def assert_near(trial, matrix, weights, x, bias=None):
    """Each output is within 2**-11 of the length of its weights times the typical size of the inputs."""
    out = trial.blank(len(x), len(weights))
    trial.kernels.linear(out, x, matrix, bias)
    error = out - x.double() @ weights.T - (0 if bias is None else bias)
    sizes = x.double().norm(dim=1, keepdim=True) * weights.norm(dim=1) / math.sqrt(min(x.shape[1], INT16_RUN))
    assert (error.abs() <= 2**-11 * sizes + (0 if bias is None else 1e-6)).all()
    trial.require_whole_frames()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (31, 3), (33, 128), (130, 301)])
def test_every_tile_height_and_ragged_sizes(kernels, outputs, inputs):
    trial = Trial(kernels, torch.float32)
    matrix, weights = packed(trial, trial.normal(outputs, inputs) * 2000)
    for rows in (*range(14), 96, 97):
        assert_near(
            trial, matrix, weights, trial.rows(rows, inputs), trial.normal(outputs) if rows % 2 else None
        )


def test_other_vector_widths(other_width):
    trial = Trial(other_width, torch.float32)
    matrix, weights = packed(trial, trial.normal(83, 301) * 2000)
    for rows in (1, 9):
        assert_near(trial, matrix, weights, trial.rows(rows, 301))


def test_a_row_is_the_same_in_any_batch_and_on_any_threads(kernels, one_thread):
    trial = Trial(kernels, torch.float32)
    matrix, _ = packed(trial, trial.normal(83, 301) * 2000)
    x, whole, pieces = trial.rows(200, 301), trial.blank(200, 83), trial.blank(200, 83)
    one_thread.linear(whole, x, matrix)
    for start, stop in pairwise([0, 1, 3, 6, 10, 15, 21, 29, 64, 65, 170, 200]):
        kernels.linear(pieces[start:stop], x[start:stop], matrix)
    assert torch.equal(whole, pieces)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_rows_of_any_size_that_point_along_the_longest_weights_do_not_overflow(kernels, size):
    trial = Trial(kernels, torch.float32)
    even = trial.normal(8, 2 * INT16_RUN).sign() * int(INT16_LENGTH / math.sqrt(INT16_RUN))
    values = torch.cat([even, torch.eye(8, 2 * INT16_RUN) * INT16_LENGTH])
    assert_near(trial, *packed(trial, values), values / INT16_LENGTH * size)


def test_what_is_not_finite_spoils_its_own_row_only(kernels):
    trial = Trial(kernels, torch.float32)
    matrix, _ = packed(trial, trial.normal(20, 300) * 2000)
    x, out = trial.rows(4, 300), trial.blank(4, 20)
    x[1, 3], x[2, 299] = math.nan, -math.inf
    kernels.linear(out, x, matrix)
    assert out.isnan().sum(1).tolist() == [0, 20, 20, 0]


def test_groups_are_refused(kernels):
    with pytest.raises(ValueError, match="no groups"):
        kernels.matrix(WeightSpec(8, 256, "int16", group=128), Trial(kernels, torch.float32).allocate)


def test_an_embedding_gives_the_rows_that_were_packed(kernels):
    trial = Trial(kernels, torch.float32)
    matrix, weights = packed(trial, trial.normal(83, 301) * 2000)
    out = trial.blank(83, 301)
    kernels.embed(out, matrix, torch.arange(83).int())
    assert torch.equal(out, weights.float())


@pytest.mark.parametrize("tokens", [1, 130])
def test_experts_give_the_bits_of_their_own_dense_products(kernels, tokens):
    trial, sizes = Trial(kernels, torch.float32), ((2 * 37, 150), (150, 37))
    stacks = [kernels.matrix(WeightSpec(*size, "int16", stack=3), trial.allocate) for size in sizes]
    dense = [[kernels.matrix(WeightSpec(*size, "int16"), trial.allocate) for size in sizes] for _ in range(3)]
    for member, pair in enumerate(dense):
        for stack, matrix, size in zip(stacks, pair, sizes, strict=True):
            rows = Quantized((trial.normal(*size) * 2000).short(), trial.normal(size[0], 1) / 20000)
            kernels.pack(stack, rows, member=member)
            kernels.pack(matrix, rows)
    x, out, biases = trial.rows(tokens, 150), trial.blank(tokens, 150), trial.normal(3, 150)
    chosen = torch.tensor([[2, token % 2] for token in range(tokens)]).int()
    kernels.experts(out, x, chosen, torch.ones(tokens, 2), Experts(*stacks, "silu", down_bias=biases))
    gates, inner, results = torch.empty(tokens, 74), torch.empty(tokens, 37), torch.empty(3, tokens, 150)
    for (up, down), bias, result in zip(dense, biases, results, strict=True):
        kernels.linear(gates, x, up)
        kernels.activate(inner, gates, "silu")
        kernels.linear(result, inner, down, bias)
    assert torch.equal(out, results[2] + results[chosen[:, 1].long(), torch.arange(tokens)])
