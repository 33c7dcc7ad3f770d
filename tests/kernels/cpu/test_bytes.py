"""Products of int8 and int4 matrices with activations in 8 bits, against float64."""

import math
from itertools import pairwise

import pytest
import torch

from bulkhead_kernels.checks.cases.experts import uneven_choices
from bulkhead_kernels.checks.trial import Trial, distance
from bulkhead_kernels.cpu.native.target import host
from bulkhead_kernels.cpu.quads import run_of
from bulkhead_kernels.interface.experts import Experts
from bulkhead_kernels.operands import Quantized, WeightSpec
from tests.sampled import sample

pytestmark = pytest.mark.skipif(not host().multiplies_pairs, reason="this processor has no AVX2")

FORMS = {
    "int8": {"encoding": "int8"},
    "int4-short": {"encoding": "int4", "group": 32, "short_scales": True},
    "int8-group128": {"encoding": "int8", "group": 128},
    "int8-group24": {"encoding": "int8", "group": 24},
    "int4": {"encoding": "int4"},
    "int4-group48": {"encoding": "int4", "group": 48},
}


def packed(trial, rows, stack=1, rounds_inputs=True, **form):
    """In two uneven pieces for each member, the later one first."""
    outputs, inputs = len(rows.values) // stack, rows.values.shape[1]
    spec = WeightSpec(outputs, inputs, stack=stack, rounds_inputs=rounds_inputs, **form)
    matrix = trial.kernels.matrix(spec, trial.allocate)
    for member in range(stack):
        own = rows[member * outputs : (member + 1) * outputs]
        trial.kernels.pack(matrix, own[outputs // 3 :], outputs // 3, member)
        trial.kernels.pack(matrix, own[: outputs // 3], 0, member)
    return matrix


def random_rows(trial, outputs, inputs, **form):
    rows = trial.weights(WeightSpec(outputs, inputs, **form), outputs)
    if not form.get("short_scales"):
        return rows
    return Quantized(rows.values, rows.scales.bfloat16().float(), rows.zeros.clamp(max=15))


def product(trial, matrix, x, bias=None):
    out = trial.blank(len(x), matrix.spec.outputs)
    trial.kernels.linear(out, x, matrix, bias)
    trial.require_whole_frames()
    return out


def assert_exact_where_nothing_is_rounded(kernels, name, outputs=83, inputs=301):
    """Each run has one peak with a 0 beside it, and the others are a few of its 127 steps."""
    trial, form = Trial(kernels, torch.float32), FORMS[name]
    rows = random_rows(trial, outputs, inputs, **form)
    if form["encoding"] == "int8":
        rows.values[:, 2:] //= 3
    matrix, weights = packed(trial, rows, **form), rows.expand(form.get("group", 0)).double()
    for tokens in (*range(1, 8), 97):
        steps, run = (trial.normal(tokens, inputs) * 3).round(), run_of(matrix.spec)
        steps[:, ::run], steps[:, 1::run] = (steps[:, ::run] + 0.5).sign() * 127, 0
        x, bias = trial.blank(tokens, inputs).copy_(steps * trial.normal(tokens, 1)), trial.normal(outputs)
        assert distance(product(trial, matrix, x, bias), x.double() @ weights.T + bias) < 2e-4


@pytest.mark.parametrize("name", list(FORMS)[:2])
def test_every_vector_unit_is_exact_where_nothing_is_rounded(integer_unit, name):
    assert_exact_where_nothing_is_rounded(integer_unit, name)


@pytest.mark.parametrize("name", sample(list(FORMS)[2:], ["int8-group128", "int4-group48"]))
def test_other_groups_are_exact_too(kernels, name):
    assert_exact_where_nothing_is_rounded(kernels, name)


def test_a_matrix_of_less_than_a_quad_is_exact_too(kernels):
    assert_exact_where_nothing_is_rounded(kernels, "int8", outputs=9, inputs=3)


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e15])
def test_rows_that_point_along_the_longest_weights_neither_saturate_nor_overflow(integer_unit, size):
    trial = Trial(integer_unit, torch.float32)
    # A lone pair can saturate, and a whole run can overflow.
    for shape in (torch.eye(32).repeat_interleave(2, 1), torch.ones(2, 64), trial.normal(32, 64).sign()):
        values = (torch.cat([shape, -shape]) * 127.5).floor()
        matrix = packed(trial, Quantized(values.to(torch.int8), torch.ones(len(values), 1)), encoding="int8")
        x = values * size
        assert distance(product(trial, matrix, x), x.double() @ values.double().T) < 0.04


def test_int4_takes_its_largest_sums(integer_unit):
    trial, form = Trial(integer_unit, torch.float32), FORMS["int4-short"]
    rows = Quantized(torch.full((1, 32), 15).byte(), torch.ones(1, 1), torch.zeros(1, 1).byte())
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 32)
    assert product(trial, packed(trial, rows, **form), x).flatten().tolist() == pytest.approx(
        [480, -480, 0], 1e-3
    )


@pytest.mark.parametrize("name", list(FORMS)[:2])
def test_a_row_is_the_same_in_any_batch_and_what_is_not_finite_spoils_no_other(kernels, one_thread, name):
    trial = Trial(kernels, torch.float32)
    rows, x = random_rows(trial, 83, 301, **FORMS[name]), trial.rows(200, 301)
    x[4, 3], x[70, 300] = math.nan, -math.inf
    matrix, finite = packed(trial, rows, **FORMS[name]), x.isfinite().all(1)
    whole = product(Trial(one_thread, torch.float32), matrix, x)
    cuts = pairwise([0, 1, 3, 6, 10, 15, 21, 29, 64, 65, 170, 200])
    pieces = torch.cat([product(trial, matrix, x[start:stop]) for start, stop in cuts])
    assert torch.equal(whole[finite], pieces[finite]) and whole[~finite].isnan().all()
    assert distance(whole[finite], x[finite] @ rows.expand(matrix.spec.group).T) < 0.03


@pytest.mark.parametrize("name", sample(list(FORMS)[:2], ["int4-short"]))
def test_experts_are_near_those_with_unrounded_inputs_and_the_same_in_any_batch(kernels, name):
    trial, form = Trial(kernels, torch.float32), FORMS[name]
    up, down = random_rows(trial, 3 * 80, 50, **form), random_rows(trial, 3 * 50, 40, **form)
    x, choices, biases = (
        trial.rows(200, 50),
        uneven_choices(trial, 200, 3, 2),
        (trial.normal(3, 80), trial.normal(3, 50)),
    )

    def mixed(rounds_inputs, cuts):
        experts = Experts(
            *(packed(trial, rows, 3, rounds_inputs, **form) for rows in (up, down)), "silu", *biases
        )
        out = trial.blank(200, 50)
        for rows in map(slice, cuts, cuts[1:]):
            kernels.experts(out[rows], x[rows], choices[0][rows], choices[1][rows], experts)
        return out

    whole = mixed(True, [0, 200])
    assert torch.equal(whole, mixed(True, [0, 1, 3, 10, 64, 200]))
    assert 1e-4 < distance(whole, mixed(False, [0, 200])) < 0.06


@pytest.mark.parametrize("name", ["int8-group128", "int4-short", "int4-group48"])
def test_an_embedding_is_read_back(kernels, name):
    trial = Trial(kernels, torch.float32)
    rows, out = random_rows(trial, 37, 203, **FORMS[name]), trial.blank(37, 203)
    kernels.embed(out, packed(trial, rows, **FORMS[name]), torch.arange(37, dtype=torch.int32))
    assert torch.equal(out, rows.expand(FORMS[name]["group"]))


def test_a_processor_without_avx2_leaves_activations_unrounded(baseline):
    trial, form = Trial(baseline, torch.float32), FORMS["int4-short"]
    rows, x = random_rows(trial, 20, 70, **form), trial.rows(3, 70)
    assert distance(product(trial, packed(trial, rows, **form), x), x @ rows.expand(32).T) < 1e-5
