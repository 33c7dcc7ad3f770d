"""The reference kernels stand in for a GPU's: rounding must pass the comparison, and a flaw must fail it."""

from dataclasses import replace

import pytest
import torch

from bulkhead.gpu_check.comparison import compare
from bulkhead.gpu_check.random_families import FAMILIES
from bulkhead.gpu_check.variants import VARIANTS
from bulkhead_kernels.operands import ZERO_SLOT
from bulkhead_kernels.reference import ReferenceKernels
from tests.models import ranks

TOKENS = 400


def without_states(*operands):
    *others, batch = operands
    return *others, replace(batch, sources=batch.sources.clamp(max=ZERO_SLOT))


def without_the_last(count):
    return lambda *operands: operands[:-count]


FLAWS = {
    "qwen3_5": ("gated_delta_rule", without_states),
    "nemotron_h": ("mamba2_scan", without_states),
    "gemma4": ("attention", without_the_last(5)),  # The window.
    "gpt_oss": ("attention", without_the_last(2)),  # The sinks.
    "deepseek_v32": ("latent_attention", without_the_last(1)),  # The indexer's selection.
}


@pytest.fixture(autouse=True)
def long_sequences(monkeypatch):
    monkeypatch.setattr(ranks, "MAX_TOKENS", TOKENS)
    monkeypatch.setattr(ranks, "BLOCKS_IN_ROW", TOKENS // 16)


def answers(folder, kernels):
    """One for each position of a prompt in two chunks."""
    model = ranks.Ranks(folder, 1, kernels, dtype=str(kernels.dtype).removeprefix("torch."))
    (prompt,) = ranks.prompts(TOKENS)
    logits = torch.cat([model.step([chunk])[0] for chunk in (prompt[:300], prompt[300:])])
    return [[(int(row.argmax()), dict(enumerate(row.tolist())))] for row in logits.float().log_softmax(1)]


@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_check_tells_a_flaw_from_rounding(tmp_path, name):
    variant = VARIANTS[name](tmp_path)
    expected = answers(tmp_path / "model", ReferenceKernels(torch.float32))
    kernels = ReferenceKernels(torch.bfloat16)
    compare(answers(tmp_path / "model", kernels), expected, "bfloat16", variant.mean_tolerance)

    kernel, flaw = FLAWS[name]
    sound = getattr(kernels, kernel)
    setattr(kernels, kernel, lambda *operands: sound(*flaw(*operands)))
    with pytest.raises(AssertionError, match="logprobs differ"):
        compare(answers(tmp_path / "model", kernels), expected, "bfloat16", variant.mean_tolerance)
