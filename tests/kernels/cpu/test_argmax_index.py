"""An argmax index gives the largest output of the whole product, to the bit, for a small part of the work."""

import math

import pytest
import torch

from bulkhead_kernels.cpu.native.target import host
from bulkhead_kernels.operands import PLAIN_DTYPES, WeightSpec

pytestmark = pytest.mark.skipif(not host().multiplies_pairs, reason="this processor uses no argmax index")


def zeros(shape, dtype):
    return torch.zeros(shape, dtype=dtype)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_index(kernels, weights, encoding="float32"):
    matrix = kernels.matrix(WeightSpec(*weights.shape, encoding), zeros)
    kernels.pack(matrix, weights)
    argmax_index = kernels.argmax_index(matrix, zeros)
    argmax_index.fill()
    return matrix, argmax_index


def largest(argmax_index, x, count, rows=None):
    rows = torch.arange(len(x)) if rows is None else rows
    out = torch.empty(len(rows), 2)
    argmax_index.largest(out, x, rows.int(), count)
    return out


def by_the_whole_product(kernels, matrix, x, count):
    outputs = torch.empty(len(x), matrix.spec.outputs)
    kernels.linear(outputs, x, matrix)
    return torch.stack([outputs[:, :count].amax(1), outputs[:, :count].argmax(1).float()], 1)


def check(kernels, weights, x, encoding="float32"):
    matrix, argmax_index = with_index(kernels, weights, encoding)
    expected = by_the_whole_product(kernels, matrix, x, len(weights))
    assert torch.equal(largest(argmax_index, x, len(weights)), expected)
    assert torch.equal(largest(argmax_index, x[:1], len(weights)), expected[:1])


@pytest.mark.parametrize("encoding", [*PLAIN_DTYPES, "int12"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 7), (333, 50), (1000, 129)])
def test_any_size_rows_and_count(kernels, encoding, outputs, inputs):
    matrix, argmax_index = with_index(kernels, normal(1, outputs, inputs), encoding)
    x = normal(2, 120, inputs + 3)[:, :inputs]
    for tokens, count in [(1, outputs), *((n, outputs * n // 13 + 1) for n in range(2, 13)), (110, outputs)]:
        rows = torch.arange(tokens) * 7 % 120
        expected = by_the_whole_product(kernels, matrix, x[rows], count)
        assert torch.equal(largest(argmax_index, x, count, rows), expected)
    assert largest(argmax_index, x[:2], -5)[:, 0].tolist() == [-math.inf] * 2


def test_other_vector_widths(other_width):
    check(other_width, normal(1, 300, 70), normal(2, 9, 70))


@pytest.mark.parametrize("gap", [1e-2, 1e-4, 1e-7, 0.0])
@pytest.mark.parametrize("encoding", ["float32", "int16"])
def test_outputs_closer_than_the_index_can_tell(kernels, gap, encoding):
    weights = normal(1, 4, 96).repeat(100, 1) + gap * normal(2, 400, 96)
    check(kernels, weights, normal(3, 50, 96), encoding)


def test_rows_that_point_along_what_the_index_misses(kernels):
    """Most weights are below half a byte's step, so the argmax index takes them for zeros."""
    signs = normal(1, 32, 64).sign()
    weights = torch.cat([signs * 0.0015, normal(2, 480, 64).sign() * 0.001, normal(3, 32, 64).sign()])
    weights[:512, 0], weights[512:] = torch.tensor([1.0, -1.0] * 256), weights[512:] * 1e-9
    weights = torch.cat([weights, torch.eye(64) * 9, torch.eye(64) * -9])
    matrix, argmax_index = with_index(kernels, weights)
    x = signs * (torch.arange(64) > 0)
    expected = by_the_whole_product(kernels, matrix, x, 512)
    assert expected[:, 1].tolist() == list(range(32))
    assert torch.equal(largest(argmax_index, x, 512), expected)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-20, 1e20, 1e30])
def test_rows_and_weights_of_any_size(kernels, size):
    check(kernels, normal(1, 200, 40), normal(2, 7, 40) * size)
    check(kernels, normal(1, 200, 40) * size, normal(2, 7, 40))


def test_long_rows_do_not_overflow(kernels):
    weights = normal(1, 64, 8192).sign()
    check(kernels, weights, weights[::5].clone())


@pytest.mark.parametrize("encoding", ["float32", "int12"])
def test_one_huge_input_does_not_hide_the_others(kernels, encoding):
    """The argmax index holds these weights exactly, and rounding leaves nothing of the other inputs."""
    signs = normal(1, 200, 64).sign()
    x = signs[::10] * 12
    x[:, 0] = signs[::10, 0] * 1e6
    check(kernels, torch.cat([signs, -signs]), x, encoding)


def test_outputs_that_differ_only_by_rounding(kernels):
    check(kernels, normal(1, 1, 96) + 1e-7 * normal(2, 400, 96), normal(3, 50, 96))


def test_what_is_not_finite_shows_in_its_own_rows_only(kernels):
    weights, x = normal(1, 200, 40), normal(2, 4, 40)
    x[1, 3], x[2, 5] = math.nan, math.inf
    assert largest(with_index(kernels, weights)[1], x, 200)[:, 0].isfinite().tolist() == [1, 0, 0, 1]
    weights[150, 7] = math.nan
    matrix, argmax_index = with_index(kernels, weights)
    assert largest(argmax_index, x[::3], 200)[:, 0].isnan().all()
    assert torch.equal(largest(argmax_index, x[::3], 150), by_the_whole_product(kernels, matrix, x[::3], 150))


def test_few_panels_are_read_though_inputs_have_large_means_and_unlike_spreads(kernels):
    """As in trained models. The panels that cannot win are spoilt, so reading one would give NaN."""
    spreads = (2 * normal(3, 256)).exp()
    weights, x = (normal(1, 8192, 256) + 5 * normal(4, 256)) * spreads, normal(2, 1, 256) / spreads
    matrix, argmax_index = with_index(kernels, weights)
    expected = by_the_whole_product(kernels, matrix, x, 8192)
    panels = matrix.data[0]
    losers = (x @ weights.T).view(len(panels), -1).amax(1).argsort()[:-8]
    panels[losers] = 0xFF
    assert torch.equal(largest(argmax_index, x, 8192), expected)
