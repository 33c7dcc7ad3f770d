"""A model that frees the blocks behind its windows gives the tokens and logprobs of one that frees none."""

import pytest
import torch

from bulkhead import Engine, SamplingParams
from bulkhead.supervisor.incidents.reports import list_reports, read_report
from tests.checkpoints import reference_model, write_checkpoint
from tests.engine.workloads import essence, random_prompt

WINDOW = 21
# Two stages get unlike shares of these, and so a pool of pages each.
LAYERS = ["sliding_attention", "sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
_RULES = [
    {"temperature": 0, "logprobs": 1},
    {"n": 3, "logprobs": 0, "prompt_logprobs": 1},
    {"allowed_token_ids": [5, 6], "logprobs": 0},
    {"temperature": 0, "logprobs": 0},
]
PARAMS = [SamplingParams(seed=i, max_tokens=70, ignore_eos=True, **rule) for i, rule in enumerate(_RULES)]
PROMPTS = [random_prompt(100) + random_prompt(own, seed + 1) for seed, own in enumerate([1, 13, 25, 150])]
CRAMPED = {"num_kv_blocks": 13, "max_num_batched_tokens": 24}
"""If no block were freed, this would hold one of the shorter sequences, and not the longest."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": len(LAYERS), "layer_types": LAYERS, "sliding_window": WINDOW}
    return write_checkpoint(tmp_path_factory.mktemp("windowed"), "gemma3_text", **sizes)


def start(model, **settings):
    return Engine(model, **{"standby": False, "dtype": "float32", "threads": 1, **settings})


def run(engine):
    return essence(engine.generate(PROMPTS, PARAMS, progress=False))


@pytest.fixture(scope="module")
def roomy(model):
    """Each prompt is one step, and no page is used twice."""
    with start(model, num_kv_blocks=200) as engine:
        return run(engine)


@torch.no_grad()
def test_logprobs_are_those_of_transformers(model, roomy):
    (sample,), _ = roomy[-1]
    tokens = torch.tensor([PROMPTS[-1] + sample.token_ids[:-1]])
    wanted = reference_model(model)(tokens).logits[0, len(PROMPTS[-1]) - 1 :].log_softmax(-1)
    for token, found, row in zip(sample.token_ids, sample.logprobs, wanted, strict=True):
        assert found[token].logprob == pytest.approx(row[token].item(), abs=1e-3)


def test_through_chunks_prefix_hits_preemption_and_rejected_drafts(model, roomy):
    with start(
        model, speculative_config={"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}, **CRAMPED
    ) as engine:
        assert run(engine) == roomy
        stats, info = engine.stats(), engine.info
    assert stats.preemptions > 0
    assert stats.prefix_hit_tokens > 0
    assert 0 < stats.accepted_guesses < stats.guessed_tokens
    assert stats.free_kv_blocks == stats.kv_blocks == 13
    assert (info.kv_tokens, info.max_model_len) == (13 * 16, 23 * 16)
    # Keys and values of 3 heads, padded to 32 floats, in the 13 blocks and in scratch.
    assert info.kv_bytes <= 2 * 3 * 32 * 4 * len(LAYERS) * 14 * 16


@pytest.mark.parametrize("stages", [1, 2])
def test_through_a_swap_and_a_replay(model, roomy, injector, tmp_path, stages):
    settings = {"pipeline_parallel_size": stages, "standby": True, "incident_dir": str(tmp_path / "reports")}
    with start(model, **settings, **CRAMPED, **injector.settings) as engine:
        for fault, when in [("kill", "decode"), ("device", "prefill")]:
            injector.inject(fault, when, rank=stages - 1)
            assert run(engine) == roomy
            assert not injector.pending()
    assert {read_report(path).action for path in list_reports(tmp_path / "reports")} == {"swap", "replay"}
