"""With a draft model or an MTP head, every request gets the tokens and logprobs that it gets without."""

import shutil

import pytest
import torch
from msgspec import structs

from bulkhead import Engine, SamplingParams
from bulkhead.errors import InvalidArgument
from tests.checkpoints import write_checkpoint
from tests.engine.workloads import PARAMS, PROMPTS, essence, run_mixed
from tests.models.editing import edit_config, edit_weights
from tests.models.mtp_heads import write_agreeing_head
from tests.servers import wait_until

FIXED = {"num_speculative_tokens": 3, "adaptive": False}
WITHOUT_ADAPTERS = [structs.replace(params, lora_name=None) for params in PARAMS]


def accepted_share(engine, **rules):
    before = engine.stats()
    engine.generate(
        PROMPTS[:3], SamplingParams(seed=1, max_tokens=40, ignore_eos=True, **rules), progress=False
    )
    after = engine.stats()
    return (after.accepted_guesses - before.accepted_guesses) / (after.guessed_tokens - before.guessed_tokens)


def test_a_draft_model_changes_nothing_through_preemption_a_swap_and_a_replay(
    start, engine, injector, tiny_llama, tmp_path
):
    """The draft model is the model with some noise and less padding. A standby needs none of its files."""

    def blur(tensors):
        for name in ("lm_head.weight", "model.embed_tokens.weight"):
            noise = torch.randn(264, 72, generator=torch.Generator().manual_seed(0))
            tensors[name] = tensors[name][:264] + noise / 100
        return tensors

    draft = edit_config(edit_weights(shutil.copytree(tiny_llama, tmp_path / "draft"), blur), vocab_size=264)
    beyond = SamplingParams(
        seed=1, logit_bias={290: 1.0}, stop_token_ids=[291], min_tokens=9, repetition_penalty=1.2
    )
    expected = run_mixed(engine)
    settings = {"speculative_config": FIXED | {"model": draft}, "num_kv_blocks": 12, **injector.settings}
    with start(standby=True, **settings) as drafting:
        injector.inject("device", "drafts", rank=0)
        assert run_mixed(drafting) == expected
        wait_until(lambda: sum(drafting.stats().restarts.values()) and drafting.stats().standby_pids)
        shutil.rmtree(draft)
        injector.inject("kill", "after drafts", rank=0)
        assert run_mixed(drafting) == expected
        assert essence(drafting.generate([[290, 5, 295]], beyond)) == essence(
            engine.generate([[290, 5, 295]], beyond)
        )
        # These prompts hit blocks that the ranks before the swap have filled.
        assert accepted_share(drafting, temperature=0) > 0.6
        assert accepted_share(drafting, temperature=1.5, frequency_penalty=1.0) > 0.6
        stats = drafting.stats()
    assert sum(stats.restarts.values()) == 2
    assert stats.preemptions > 0 and stats.accepted_guesses < stats.guessed_tokens


def test_an_mtp_head_that_agrees_is_accepted_and_changes_nothing_through_a_swap(injector, tmp_path):
    model = write_agreeing_head(tmp_path / "model", "qwen3_5_text")
    with Engine(model, standby=False) as engine:
        expected = essence(engine.generate(PROMPTS, WITHOUT_ADAPTERS, progress=False))
    settings = {"speculative_config": FIXED | {"method": "mtp"}, "max_num_batched_tokens": 24}
    with Engine(model, **settings, **injector.settings) as drafting:
        injector.inject("kill", "after drafts", rank=0)
        assert essence(drafting.generate(PROMPTS, WITHOUT_ADAPTERS, progress=False)) == expected
        assert accepted_share(drafting, temperature=0) > 0.6
        assert accepted_share(drafting, temperature=3.0, frequency_penalty=1.0) > 0.6
        stats = drafting.stats()
    assert stats.restarts["crash"] == 1 and stats.accepted_guesses < stats.guessed_tokens


def test_both_methods_on_two_ranks(tmp_path):
    model = write_agreeing_head(tmp_path, "deepseek_v3")
    results = []
    for speculation in (None, FIXED | {"method": "mtp"}, FIXED | {"method": "draft_model", "model": model}):
        with Engine(model, standby=False, tensor_parallel_size=2, speculative_config=speculation) as engine:
            results.append(essence(engine.generate(PROMPTS[:4], WITHOUT_ADAPTERS[:4], progress=False)))
            stats = engine.stats()
        assert bool(stats.accepted_guesses) == bool(speculation) and not any(stats.restarts.values())
    assert results[0] == results[1] == results[2]


def test_a_draft_model_with_other_token_ids_is_refused(tiny_llama, tmp_path):
    write_checkpoint(tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"a":', '"aa":'))
    with pytest.raises(InvalidArgument, match="has other token ids: 64 is 'aa' there and 'a' in the model"):
        Engine(tiny_llama, standby=False, speculative_config={"model": tmp_path})
