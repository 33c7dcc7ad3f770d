"""Products of int16 and int12 matrices, against float64."""

import math
from itertools import pairwise

import pytest
import torch

from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.cpu.int16.rows import LARGEST, RUN, WEIGHT_LENGTH
from bulkhead_kernels.interface.experts import Experts
from bulkhead_kernels.operands import INT16_ENCODINGS, WeightSpec


def packed(trial, values, encoding="int12"):
    """A matrix, and the weights that it holds."""
    matrix = trial.kernels.matrix(WeightSpec(*values.shape, encoding), trial.allocate)
    trial.kernels.pack(matrix, values)
    held = torch.empty(values.shape)
    trial.kernels.embed(held, matrix, torch.arange(len(values)).int())
    assert torch.allclose(held, values, rtol=2**-8, atol=2**-11 * values.abs().max())
    return matrix, held.double()


def assert_near(trial, matrix, weights, x, bias=None):
    """Each output is within 2**-11 of the length of its weights times the typical size of the inputs."""
    out = trial.blank(len(x), len(weights))
    trial.kernels.linear(out, x, matrix, bias)
    error = out - x.double() @ weights.T - (0 if bias is None else bias)
    sizes = x.double().norm(dim=1, keepdim=True) * weights.norm(dim=1) / math.sqrt(min(x.shape[1], RUN))
    assert (error.abs() <= 2**-11 * sizes + (0 if bias is None else 1e-6)).all()
    trial.require_whole_frames()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (31, 3), (33, 128), (130, 301)])
def test_every_tile_height_and_ragged_sizes(kernels, outputs, inputs):
    trial = Trial(kernels, torch.float32)
    matrix, weights = packed(trial, trial.normal(outputs, inputs))
    for rows in (*range(14), 96, 97):
        assert_near(
            trial, matrix, weights, trial.rows(rows, inputs), trial.normal(outputs) if rows % 2 else None
        )


@pytest.mark.parametrize("encoding", INT16_ENCODINGS)
def test_every_vector_unit_gives_the_same_bits(kernels, integer_unit, encoding):
    """The rows are on their steps already, since rounding them sums in an order that has to do with lanes."""
    outs = []
    for trial in (Trial(each, torch.float32) for each in (kernels, integer_unit)):
        matrix, weights = packed(trial, trial.normal(83, 301), encoding)
        x = (trial.normal(11, 301) * 1000).round()
        x[:, ::RUN] = LARGEST - 1
        assert_near(trial, matrix, weights, x)
        outs.append(torch.empty(11, 83))
        trial.kernels.linear(outs[-1][:1], x[:1], matrix)
        trial.kernels.linear(outs[-1][1:], x[1:], matrix)
    assert torch.equal(*outs)


def test_a_processor_with_no_extension(baseline):
    trial = Trial(baseline, torch.float32)
    matrix, weights = packed(trial, trial.normal(83, 301), "int16")
    for rows in (1, 9):
        assert_near(trial, matrix, weights, trial.rows(rows, 301))


def test_packing_into_12_bits_changes_nothing(kernels):
    """Every bfloat16 number of 17 octaves is among the weights."""
    trial = Trial(kernels, torch.float32)
    sizes = torch.arange(0x3700, 0x3F80, dtype=torch.int16).view(torch.bfloat16).float()
    # Each row has one mantissa, with all exponents and both signs.
    values, x = torch.cat([sizes, -sizes]).view(34, 128).T.contiguous(), trial.rows(5, 34)
    results = []
    for encoding in INT16_ENCODINGS:
        (matrix, held), out = packed(trial, values, encoding), torch.empty(5, len(values))
        kernels.linear(out, x, matrix)
        results.append((matrix.data.nbytes, torch.cat([held.flatten(), out.flatten()])))
    assert torch.equal(results[0][1], results[1][1])
    assert results[1][0] == results[0][0] * 3 // 4


def test_a_row_is_the_same_in_any_batch_and_on_any_threads(kernels, one_thread):
    trial = Trial(kernels, torch.float32)
    matrix, _ = packed(trial, trial.normal(83, 301))
    x, whole, pieces = trial.rows(200, 301), trial.blank(200, 83), trial.blank(200, 83)
    one_thread.linear(whole, x, matrix)
    for start, stop in pairwise([0, 1, 3, 6, 10, 15, 21, 29, 64, 65, 170, 200]):
        kernels.linear(pieces[start:stop], x[start:stop], matrix)
    assert torch.equal(whole, pieces)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30])
def test_rows_of_any_size_that_point_along_the_longest_weights_do_not_overflow(kernels, size):
    trial = Trial(kernels, torch.float32)
    even = trial.normal(8, 2 * RUN).sign() * int(WEIGHT_LENGTH / math.sqrt(RUN) - 2)
    # Winograd's identity adds a weight to the activation 8 inputs on.
    peaks = (torch.eye(8, 2 * RUN) + torch.eye(8, 2 * RUN).roll(8, 1)) * LARGEST
    values = torch.cat([even, peaks, peaks * 1.4])
    assert_near(trial, *packed(trial, values, "int16"), values / WEIGHT_LENGTH * size)


def test_what_is_not_finite_spoils_its_own_row_only(kernels):
    trial = Trial(kernels, torch.float32)
    matrix, _ = packed(trial, trial.normal(20, 300))
    x, out = trial.rows(4, 300), trial.blank(4, 20)
    x[1, 3], x[2, 299] = math.nan, -math.inf
    kernels.linear(out, x, matrix)
    assert out.isnan().sum(1).tolist() == [0, 20, 20, 0]


def test_groups_are_refused(kernels):
    with pytest.raises(ValueError, match="no groups"):
        kernels.matrix(WeightSpec(8, 256, "int16", group=128), Trial(kernels, torch.float32).allocate)


@pytest.mark.parametrize("tokens", [1, 130])
def test_experts_give_the_bits_of_their_own_dense_products(kernels, tokens):
    trial, sizes = Trial(kernels, torch.float32), ((2 * 37, 150), (150, 37))
    stacks = [kernels.matrix(WeightSpec(*size, "int12", stack=3), trial.allocate) for size in sizes]
    dense = [[kernels.matrix(WeightSpec(*size, "int12"), trial.allocate) for size in sizes] for _ in range(3)]
    for member, pair in enumerate(dense):
        for stack, matrix, size in zip(stacks, pair, sizes, strict=True):
            rows = trial.normal(*size) / 10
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
