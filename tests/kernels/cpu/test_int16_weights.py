"""Plain rows that are packed into a matrix of int16, read back through `embed`."""

import math

import pytest
import torch

from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.cpu.int16.rows import LARGEST, RUN, WEIGHT_LENGTH
from bulkhead_kernels.operands import WeightSpec


def round_trip(kernels, rows):
    trial = Trial(kernels, torch.float32)
    matrix, out = kernels.matrix(WeightSpec(*rows.shape, "int16"), trial.allocate), trial.blank(*rows.shape)
    kernels.pack(matrix, rows)
    kernels.embed(out, matrix, torch.arange(len(rows)).int())
    return out.double(), matrix.scales.flatten()[: len(rows), None].double()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_nearest_steps(kernels, rows):
    """Of the least scale at which no step is too large and no run too long."""
    held, scales = round_trip(kernels, rows)
    assert torch.equal(held, (rows.double() / scales).round() * scales)
    longest = torch.stack([run.norm(dim=1) for run in (held / scales).split(RUN, 1)]).amax(0)
    share = torch.maximum(longest / WEIGHT_LENGTH, (held / scales).abs().amax(1) / LARGEST)
    assert (share <= 1).all() and (share > 0.49).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("inputs", [1, 128, 301])
def test_any_type_width_and_strides(kernels, dtype, inputs):
    assert_nearest_steps(kernels, noise(inputs, 70).to(dtype).T)
    assert_nearest_steps(kernels, noise(70, inputs).to(dtype)[::2])


def test_rows_of_any_size_on_other_vector_widths(other_width):
    rows = noise(32, 301) * 2.0 ** torch.arange(-96, 125, 7)[:, None]
    rows[3, 290] *= 1000
    assert_nearest_steps(other_width, rows)


def test_most_bfloat16_weights_stay_and_what_is_not_finite_spoils_its_own_row(kernels):
    rows = noise(40, 300).bfloat16()
    rows[0], rows[1], rows[2, 0], rows[3, 299] = 0.0, 1.0, math.nan, -math.inf
    held, _ = round_trip(kernels, rows)
    assert (held == rows)[:2].all() and held[2:4].isnan().all()
    assert (held == rows)[4:].float().mean() > 0.9
