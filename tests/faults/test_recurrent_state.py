"""Hybrid models through a real server. Whatever sets a sequence back, it returns to exactly its state."""

import functools
import random

import numpy as np
import pytest

from bulkhead import Engine, SamplingParams
from tests.fault_injection import FaultInjector
from tests.faults.fault_server import FaultServer
from tests.models.families import MODELS
from tests.servers import wait_until

# LFM2's last stage has a state and no KV cache.
LAYOUTS = {
    "lfm2": {"pipeline_parallel_size": 2},
    "qwen3_5_text": {"tensor_parallel_size": 2},
    "nemotron_h": {},
}
DRAFTS = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 3, "prompt_lookup_min": 1}
_random = random.Random(0)


def new_prompt(length):
    """No earlier one shares a block with it."""
    return _random.choices(range(256), k=length)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        MODELS[name].write(folder)
        return folder

    return write


@pytest.fixture(scope="module", params=LAYOUTS)
def shared_server(request, tmp_path_factory, written):
    folder, layout = written(request.param), LAYOUTS[request.param]
    settings = {"num_kv_blocks": 32, "max_num_batched_tokens": 64, "speculative_config": DRAFTS}
    settings |= {"max_restarts": 1000, **layout}
    ranks = layout.get("tensor_parallel_size", 1)
    with (
        FaultServer(tmp_path_factory.mktemp("server"), folder, **settings) as server,
        Engine(folder, tensor_parallel_size=ranks, enable_prefix_caching=False, standby=False) as undisturbed,
    ):
        server.undisturbed, server.last_rank = undisturbed, len(server.rank_pids()) - 1
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.injector.clear()
    shared_server.wait_for_standbys()
    yield shared_server
    assert not shared_server.injector.pending(), "a fault was never triggered"
    shared_server.wait_until_idle()


def generate(server, prompts, max_tokens, **rules):
    """All start together, half greedy and half seeded. Each gets an undisturbed run's tokens and logprobs."""
    rules |= {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0}
    each = [rules | {"temperature": index % 2, "seed": index} for index in range(len(prompts))]
    server.injector.hold()
    returns = ("token_ids", "cumulative_logprob")
    calls = [server.submit(prompt, returns=returns, **own) for prompt, own in zip(prompts, each, strict=True)]
    server.wait_for_requests(len(prompts))
    wait_until(lambda: server.metric("bulkhead_recurrent_state_usage"), what="slots in use")
    server.injector.release()
    outputs = server.undisturbed.generate(prompts, [SamplingParams(**own) for own in each], progress=False)
    answers, expected = (
        [call.result().samples[0] for call in calls],
        [output.outputs[0] for output in outputs],
    )
    assert [a.token_ids for a in answers] == [e.token_ids for e in expected]
    assert [a.cumulative_logprob for a in answers] == [np.float32(e.cumulative_logprob) for e in expected]
    return [answer.token_ids for answer in answers]


def growth(server, name):
    """Gives a function that waits until the counter has grown from now, and tells by how much."""
    before = server.metric(name)
    return lambda: wait_until(lambda: server.metric(name) - before, what=f"{name} to grow")


@pytest.mark.parametrize(
    ("fault", "when", "action"),
    [
        ("kill", "after prefill", "swap"),
        ("kill", "after decode", "swap"),
        ("stop", "after decode", "swap"),
        ("device", "after decode", "replay"),
    ],
)
def test_same_tokens_after_a_step_that_wrote_its_states_and_was_lost(server, fault, when, action):
    server.injector.inject(fault, when, server.last_rank)
    generate(server, [new_prompt(length) for length in (40, 41, 47, 48, 70)], 20)
    assert server.new_incidents()[0].action == action


def test_same_tokens_after_preemptions(server):
    preemptions = growth(server, "bulkhead_preemptions_total")
    generate(server, [new_prompt(40 + index) for index in range(8)], 60)
    assert preemptions()


def test_same_tokens_after_prefix_hits_on_a_prompt_and_on_its_answer(server):
    prompt = new_prompt(60)
    (answer,) = generate(server, [prompt], 25)
    for again, cached in [(prompt, 48), (prompt + answer + new_prompt(9), 80)]:
        hits = growth(server, "bulkhead_prefix_cache_hit_tokens_total")
        generate(server, [again], 10)
        assert hits() == cached


def test_same_tokens_with_accepted_rejected_and_lost_drafts(server):
    guessed, accepted = (
        growth(server, f"bulkhead_speculation_{n}_tokens_total") for n in ("guessed", "accepted")
    )
    server.injector.inject("kill", "after drafts", server.last_rank)
    generate(server, [new_prompt(20), new_prompt(31)], 80, allowed_token_ids=[5, 6, 7])
    assert server.new_incidents()[0].action == "swap"
    server.wait_until_idle()
    assert accepted() < guessed()


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory, written):
    """Its ranks update states in place, which changes no step that the engine sends."""
    folder = written("qwen3_5_text")
    faults = tmp_path_factory.mktemp("server")
    worker = FaultInjector(faults).settings["worker_cls"].replace("FaultyWorker", "InPlaceWorker")
    with FaultServer(
        faults, folder, worker_cls=worker, enable_prefix_caching=False, max_restarts=9
    ) as server:
        yield server


def test_without_the_rollback_a_lost_step_changes_the_tokens(plain_server):
    undisturbed = plain_server.run_streams()
    assert plain_server.run_streams() == undisturbed
    plain_server.injector.inject("kill", "after decode", rank=0)
    assert plain_server.run_streams() != undisturbed
    assert plain_server.new_incidents()[0].action == "swap"


def test_a_swap_computes_only_the_lost_step_again_however_long_the_context(plain_server):
    def recomputed(length, fault):
        plain_server.wait_for_standbys()
        computed = plain_server.injector.count_tokens()
        plain_server.injector.inject(fault, "after decode", rank=0)
        plain_server.generate(new_prompt(length), max_tokens=8, temperature=0, ignore_eos=True)
        plain_server.new_incidents()
        return computed() - (length + 7)

    assert [recomputed(length, "kill") for length in (50, 490)] == [1, 1]
    assert recomputed(490, "device") > 490
