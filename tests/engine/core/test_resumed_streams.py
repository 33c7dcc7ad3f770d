"""Resumed streams in the simulator: amid faults, in a shared prefix cache, and under suspicion."""

import random

import pytest

from bulkhead import ResumeRecord
from bulkhead.engine.inputs.model_fingerprint import ModelFingerprint
from bulkhead.engine.inputs.resumption import Resumption
from bulkhead.engine.outputs import catch_up
from bulkhead.resume import DeliveredSample
from tests.engine.core.simulator import BLOCK, GRAMMAR, MAX_LENGTH
from tests.simulated_speculation import SimulatedSpeculation

MODEL = ModelFingerprint()
PROMPT = [0, 1, 2, 1, 0, 2, 2, 1, 1, 0]
POISON = 7


def begin(sim, max_tokens, prompt=PROMPT, **rules):
    client = sim.arrive(prompt, max_tokens, **rules)
    client.request.resumption = Resumption.begin(MODEL, (1, 2), None)
    return client


def resume(sim, original, delivered, **rules):
    """Each of the simulator's tokens is one letter."""
    params = original.params
    client = sim.arrive(original.prompt, params.max_tokens, **rules)
    samples = [DeliveredSample(tokens, len(tokens)) for tokens in delivered]
    record = ResumeRecord(original.output.resume_token, samples)
    client.request.resumption = Resumption.read(record, params.n, MODEL, MAX_LENGTH)
    return client


def run_with_poison(sim):
    """A step with POISON in it brings the ranks down. Gives how often one did."""

    def poisoned():
        in_flight = sim.supervisor.in_flight
        return bool(in_flight) and POISON in sim.sent[-in_flight].tokens

    for faults in range(20):
        sim.run_out(poisoned)
        if not poisoned():
            return faults
        sim.fail()
        sim.recover()
    raise AssertionError("the request was never convicted")


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"stages": 2},
        {"windows": [[6, 0]]},
        {"speculation": SimulatedSpeculation()},
        {"prefix_caching": False},
    ],
)
def test_samples_cut_anywhere_go_on_exactly_through_faults_and_leave_a_true_cache(simulation, layout):
    for seed in range(25):
        rng, sim = random.Random(seed), simulation(blocks=10, **layout)
        rules = {"n": rng.randint(1, 4), "temperature": 1, "seed": seed, "presence_penalty": seed % 2}
        rules |= rng.choice([{}, {"structured_outputs": {"regex": GRAMMAR}}])
        original = begin(sim, 14, **rules)
        sim.run_out()
        if seed % 3:
            sim = simulation(blocks=rng.choice([10, 40]), **layout)
        whole = original.expected_tokens
        delivered = [tokens[: rng.choice([0, 99, rng.randint(1, 13)])] for tokens in whole]
        resumed = resume(sim, original, delivered, **rules)
        sim.run_out(lambda: rng.random() < 0.2)  # noqa: B023
        if sim.supervisor.in_flight:
            sim.fail()
            sim.recover(rng.random() < 0.5)
        sim.run_out()
        assert resumed.ended and not resumed.error
        assert [had + new for had, new in zip(delivered, resumed.tokens, strict=True)] == whole
        # These find whatever the resumed samples have left in the cache.
        followers = [sim.arrive(PROMPT + tokens, 3) for tokens in whole]
        sim.run_out()
        for follower in followers:
            assert follower.tokens == follower.expected_tokens
        assert sim.scheduler.kv_cache.num_free_blocks == sim.scheduler.kv_cache.num_blocks


def test_samples_share_the_prompt_and_each_token_counts_once(simulation):
    rules, prompt = {"n": 4, "temperature": 1, "seed": 1}, PROMPT * 4
    original = begin(sim := simulation(blocks=64), 9, prompt, **rules)
    sim.run_out()
    cuts, sim = (9, 6, 2, 0), simulation(blocks=64, prefix_caching=False)
    resume(sim, original, [tokens[:cut] for tokens, cut in zip(original.tokens, cuts, strict=True)], **rules)
    sim.run_out()
    assert sum(len(step.tokens) for step in sim.sent) < len(prompt) + 3 * (9 + BLOCK)
    stats = sim.engine.stats
    assert (stats.prompt_tokens, stats.generated_tokens) == (0, 4 * 9 - sum(cuts))
    [record] = stats.take_records()
    assert (record.prompt_tokens, record.generated_tokens, record.first_token_s) == (40, 36, None)


def test_a_forged_record_convicts_only_its_own_stream(simulation):
    sim = simulation()
    forger, honest = begin(sim, 6), begin(sim, 6)
    sim.run_out()
    forged = resume(sim, forger, [[POISON]])
    assert run_with_poison(sim) and "brought the model's ranks down" in forged.error.reason
    again, same_request = resume(sim, forger, [[0, POISON]]), begin(sim, 6)
    other_stream = resume(sim, honest, [honest.tokens[0][:2]])
    assert not run_with_poison(sim) and "it is refused" in again.error.reason
    assert same_request.tokens == honest.tokens and other_stream.tokens == [honest.tokens[0][2:]]


@pytest.mark.parametrize("temperature", [0, 1], ids=["for certain", "by chance"])
def test_a_convicted_request_stays_convicted_when_it_comes_back_with_a_record(simulation, temperature):
    # With two stages every step spells out its tokens.
    rules, sim = {"allowed_token_ids": [POISON], "temperature": temperature}, simulation(stages=2)
    original = begin(sim, 3, **rules)
    assert run_with_poison(sim) and "brought the model's ranks down" in original.error.reason
    # A record in which all has ended does not pardon it either.
    for delivered in ([POISON] * 3, [POISON]):
        resumed = resume(sim, original, [delivered], **rules)
        assert not run_with_poison(sim) and "it is refused" in resumed.error.reason


def test_a_long_record_takes_turns_with_a_short_one_and_can_be_cancelled(simulation, monkeypatch):
    monkeypatch.setattr(catch_up, "_TURN_S", 0)
    original = begin(sim := simulation(blocks=64), 200)
    sim.run_out()
    long, short = (resume(sim, original, [original.tokens[0][:cut]]) for cut in (199, 2))
    for _ in range(200):
        sim.threads.turn()
        for pool in sim.busy_pools:
            sim.run_job(pool)
        if sim.supervisor.in_flight:
            break
    assert sim.scheduler.running == [short.sequence]
    assert 0 < long.request.samples[0].num_generated < 20
    sim.cancel(long)
    sim.run_out()
    assert long.error.code == "CANCELLED" and long.request.samples[0].num_generated < 20
    assert short.tokens == [original.tokens[0][2:]]
