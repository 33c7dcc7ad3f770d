"""A seeded request's tokens and logprobs are the same, to the bit, however it comes to be run."""

import os
import signal

import pytest

from bulkhead import SamplingParams
from bulkhead.errors import Cancelled
from tests.checkpoints import reference_greedy
from tests.engine.workloads import PARAMS, PROMPTS, essence, random_prompt, run_mixed, submit
from tests.servers import wait_until


@pytest.fixture(scope="module")
def alone(start):
    with start(enable_prefix_caching=False) as engine:
        each = zip(PROMPTS, PARAMS, strict=True)
        results = essence(engine.generate(prompt, params, progress=False)[0] for prompt, params in each)
        assert engine.stats().prefix_hit_tokens == 0
    return results


def tokens_of(results):
    return [[sample.token_ids for sample in samples] for samples, _ in results]


def test_in_a_batch_and_on_a_prefix_hit(engine, alone):
    assert run_mixed(engine) == alone
    before = engine.stats().prefix_hit_tokens
    assert run_mixed(engine) == alone
    assert engine.stats().prefix_hit_tokens >= before + 6 * 16


@pytest.mark.parametrize("ranks", [1, 3])
def test_greedy_through_the_argmax_index_and_through_all_logits(start, ranks):
    """Logprobs need all logits. There are more sequences than the argmax index takes at once."""
    prompts = [random_prompt(3 + seed % 9, seed) for seed in range(70)]
    with start(tensor_parallel_size=ranks, max_num_seqs=70) as engine:
        with_index, whole = (
            engine.generate(
                prompts, SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=top)
            )
            for top in (None, 0)
        )
    assert tokens_of(essence(with_index)) == tokens_of(essence(whole))


def test_chunked_and_preempted(cramped, alone):
    before = cramped.stats().preemptions
    assert run_mixed(cramped) == alone
    assert cramped.stats().preemptions > before


@pytest.fixture(scope="module")
def in_float32(start):
    """The results of each request alone, and of all together."""
    with start(dtype="float32", max_num_batched_tokens=40, enable_prefix_caching=False) as engine:
        each = zip(PROMPTS, PARAMS, strict=True)
        apart = essence(engine.generate(prompt, params, progress=False)[0] for prompt, params in each)
        return apart, run_mixed(engine)


def test_in_float32_whatever_the_batch_and_the_chunks(in_float32):
    apart, together = in_float32
    assert together == apart


def test_with_draft_tokens(start, engine, alone):
    with start(
        speculative_config={"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}, max_num_seqs=3
    ) as guessing:
        assert run_mixed(guessing) == alone
        stops = SamplingParams(seed=1, max_tokens=99, allowed_token_ids=[64, 65], stop="aaab", logprobs=1)
        assert essence(guessing.generate("abab", stops)) == essence(engine.generate("abab", stops))
        stats = guessing.stats()
    assert 10 < stats.accepted_guesses < stats.guessed_tokens


@pytest.mark.parametrize("faults", [["kill", "stop"], ["device"]], ids=["swaps", "replay"])
def test_through_recoveries(start, injector, alone, faults):
    with start(max_num_batched_tokens=16, **injector.settings) as engine:
        for fault, when in zip(faults, ["decode", "prefill"], strict=False):
            injector.inject(fault, when, rank=0)
            assert run_mixed(engine) == alone
            assert not injector.pending()
        assert sum(engine.stats().restarts.values()) == len(faults)


def test_on_two_stages_with_preemption_cancellation_and_a_frozen_stage(start, alone):
    with start(pipeline_parallel_size=2, num_kv_blocks=10, max_num_batched_tokens=16) as engine:
        doomed = submit(engine, [1, 2, 3], max_tokens=150, ignore_eos=True, priority=9)
        listeners = [submit(engine, *request) for request in zip(PROMPTS, PARAMS, strict=True)]
        assert listeners[0].begun.wait(60)
        os.kill(engine.stats().active_pids[1], signal.SIGSTOP)
        engine.abort(doomed.id)
        assert essence(listener.wait() for listener in listeners) == alone
        assert isinstance(doomed.wait(), Cancelled)
        wait_until(lambda: engine.stats().restarts["hang"] == 1)
        stats = engine.stats()
    assert stats.preemptions > 0
    assert stats.free_kv_blocks == stats.kv_blocks


def test_on_two_stages_of_two_ranks_near_ties_aside(start, in_float32):
    with start(pipeline_parallel_size=2, tensor_parallel_size=2, num_kv_blocks=10, dtype="float32") as engine:
        doomed = submit(engine, [1, 2, 3], max_tokens=150, ignore_eos=True)
        assert doomed.begun.wait(60)
        engine.abort(doomed.id)
        assert tokens_of(run_mixed(engine)) == tokens_of(in_float32[0])
        assert engine.stats().preemptions > 0


@pytest.mark.parametrize("gloo", [False, True])
def test_three_ranks_give_transformers_tokens_whatever_the_batch(start, tiny_llama, gloo):
    prompts = [random_prompt(5 + 9 * seed, seed) for seed in range(3)]
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)
    settings = {"dtype": "float32", "enable_prefix_caching": False, "disable_custom_all_reduce": gloo}
    with start(tensor_parallel_size=3, **settings) as engine:
        together = essence(engine.generate(prompts, greedy))
        assert together == essence(engine.generate(prompt, greedy)[0] for prompt in prompts)
    assert tokens_of(together) == [[tokens] for tokens in reference_greedy(tiny_llama, prompts, 8)]
