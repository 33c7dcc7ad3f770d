"""A token's results do not depend on its neighbours, on chunking or on the number of threads."""

from itertools import pairwise

import pytest
import torch

from bulkhead_kernels.checks import CASES
from bulkhead_kernels.checks.cases.encoder import packed
from bulkhead_kernels.checks.cases.experts import uneven_choices
from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.interface.experts import Experts

CUTS = [0, 1, 3, 6, 10, 15, 21, 29, 64, 65, 66, 170, 200]


@pytest.mark.parametrize(("encoding", "group"), [(None, 0), ("int8", 0), ("int4", 24), ("fp8", 128)])
def test_product_of_a_row_is_the_same_in_any_batch(kernels, encoding, group):
    trial = Trial(kernels, torch.bfloat16)
    matrix, x, bias = trial.matrix(83, 301, encoding, group), trial.rows(200, 301), trial.normal(83)
    whole, pieces = trial.blank(200, 83), trial.blank(200, 83)
    kernels.linear(whole, x, matrix, bias)
    for rows in map(slice, CUTS, CUTS[1:]):
        kernels.linear(pieces[rows], x[rows], matrix, bias)
    assert torch.equal(whole, pieces)


def test_experts_give_a_token_the_same_in_any_batch(kernels):
    trial = Trial(kernels, torch.float32)
    experts = Experts(trial.matrix(80, 50, stack=3), trial.matrix(50, 40, stack=3), "silu")
    x, whole, pieces = trial.rows(200, 50), trial.blank(200, 50), trial.blank(200, 50)
    chosen, weights = uneven_choices(trial, 200, 3, 2)
    kernels.experts(whole, x, chosen, weights, experts)
    for rows in map(slice, CUTS, CUTS[1:]):
        kernels.experts(pieces[rows], x[rows], chosen[rows], weights[rows], experts)
    assert torch.equal(whole, pieces)


@pytest.mark.parametrize("reach", [None, 20])
def test_an_encoder_attends_alike_wherever_its_input_lies_in_the_batch(kernels, reach):
    trial = Trial(kernels, torch.float32)
    # Later keys are larger, so the running softmax has to rescale.
    text, results = trial.normal(200, 6 * 32) * torch.linspace(0.5, 3, 200)[:, None], []
    for before in (0, 1, 37, 70):
        qkv, out = torch.cat([trial.normal(before, 6 * 32), text]), trial.blank(before + 200, 2 * 32)
        kernels.encoder_attention(out, qkv, 2, 2, *packed([before, 200], reach), 0.2)
        results.append(out[before:])
    assert all(torch.equal(results[0], each) for each in results[1:])


def attend_in_chunks(kernels, storage, head_size, window, cuts, neighbour):
    trial = Trial(kernels, storage)
    qkv, rope = trial.normal(200, 10 * head_size), trial.normal(200, head_size)
    tables, blocks = trial.scattered_tables([200, 200], 16)
    cache, outs = trial.stale_cache(blocks, 16, 2, head_size), []
    for step, (start, stop) in enumerate(pairwise(cuts)):
        batch = trial.batch(tables, [range(step, step + neighbour), range(start, stop)])
        rows = torch.cat([trial.normal(neighbour, 10 * head_size), qkv[start:stop]])
        out = trial.blank(len(rows), 6 * head_size)
        kernels.rope_and_store(rows, cache, batch, rope)
        kernels.attention(out, rows[:, : 6 * head_size], cache, batch, 0.1, window)
        outs.append(out[neighbour:])
    return torch.cat(outs)


def require_any_chunking_to_agree(kernels, *case):
    whole = attend_in_chunks(kernels, *case, [0, 200], neighbour=0)
    assert torch.equal(whole, attend_in_chunks(kernels, *case, CUTS, neighbour=1))
    assert torch.equal(whole, attend_in_chunks(kernels, *case, range(201), neighbour=0))


@pytest.mark.parametrize("window", [0, 5, 70])
@pytest.mark.parametrize("storage", [torch.float32, torch.float16])
def test_attention_is_the_same_for_a_whole_prompt_its_chunks_and_single_tokens(kernels, storage, window):
    require_any_chunking_to_agree(kernels, storage, 64, window)


def test_attention_is_the_same_in_any_chunks_at_other_vector_widths(other_width):
    require_any_chunking_to_agree(other_width, torch.float32, 96, 70)


@pytest.mark.parametrize(
    "name", ["linear-int8", "attention-long-prompt-beside-decodes", "experts-plain", "sample-filters"]
)
def test_threads_do_not_change_a_result(kernels, one_thread, name):
    results = [CASES[name](Trial(each, torch.float32)) for each in (kernels, one_thread)]
    assert all(map(torch.equal, *results))
