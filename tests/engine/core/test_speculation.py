"""The stub's side of speculation, against simulated ranks whose work has known costs."""

import random

import pytest

from bulkhead.ipc.messages import DRAFT, LAST_SAMPLED
from bulkhead.settings import Speculation
from tests.cache_layouts import RECURRENT
from tests.simulated_speculation import SimulatedSpeculation

PROMPT = [0, 1] * 10


def drafting(most=5, adaptive=True, **rest):
    settings = Speculation(method="draft_model", num_speculative_tokens=most, adaptive=adaptive)
    return SimulatedSpeculation(settings, **rest)


@pytest.fixture
def serving(simulation):
    return lambda ranks, **sizes: simulation(
        **{"rows": 8, "step_tokens": 64, "blocks": 200, "speculation": ranks, **sizes}
    )


def seconds_per_token(sim, ranks, streams=1, rounds=6, tokens=60):
    """A step of up to `free_tokens` takes one."""
    started = ranks.now
    for _ in range(rounds):
        seeds = range(len(sim.clients), len(sim.clients) + streams)
        clients = [sim.arrive([seed % 8, seed // 8], tokens, temperature=1, seed=seed) for seed in seeds]
        sim.run_out()
        clients[0].check()
    return (ranks.now - started) / (rounds * tokens)


@pytest.mark.parametrize(
    ("agreement", "draft_s", "free_tokens"), [(0.75, 0.08, 6), (0.9, 0.02, 3), (0.5, 0.2, 8)]
)
def test_lengths_come_near_the_best_fixed_one(serving, agreement, draft_s, free_tokens):
    def expected(length):
        step_s = max(1, (1 + length) / free_tokens) + length * draft_s * (1 + agreement / 8) + draft_s / 8
        return step_s / sum(agreement**power for power in range(length + 1))

    ranks = drafting(12, agreement=agreement, draft_s=draft_s, free_tokens=free_tokens)
    sim = serving(ranks)
    seconds_per_token(sim, ranks, rounds=3)
    assert seconds_per_token(sim, ranks) < 1.15 * min(map(expected, range(13))) < expected(12)


def test_drafter_stands_idle_under_load_and_returns_after_it(serving):
    ranks = drafting(agreement=0.75, free_tokens=6)
    sim = serving(ranks)
    seconds_per_token(sim, ranks, streams=8, rounds=1)
    tried = ranks.drafter_tokens
    assert seconds_per_token(sim, ranks, streams=8, rounds=2) <= 1.02 * 8 / 6
    assert ranks.drafter_tokens == tried
    assert seconds_per_token(sim, ranks, rounds=3) < 0.6


def busy_host(seed):
    chance = random.Random(seed)
    while True:
        level = chance.uniform(1, 1.3)
        yield from (level * chance.uniform(1, 1.1) for _ in range(chance.randint(3, 30)))


@pytest.mark.parametrize(("streams", "least_gain"), [(1, 1.6), (2, 1.15), (4, 0.97), (8, 0.98)])
@pytest.mark.parametrize("seed", range(2))
def test_drafts_cost_no_time_on_a_busy_host_that_is_bound_by_arithmetic(serving, streams, least_gain, seed):
    def seconds(most):
        costs = {"draft_s": 0.065, "free_tokens": 3, "fixed_s": 0.55, "slowdowns": busy_host(seed)}
        sim = serving(ranks := drafting(most, agreement=0.75, **costs), blocks=1000)
        for burst in range(3):
            for stream in range(streams):
                sim.arrive([stream, burst, *[1] * 38], 60, temperature=1, seed=stream)
            sim.run_out()
        return ranks.now

    assert seconds(0) / seconds(5) > least_gain


def test_drafter_that_is_wrong_costs_little_and_is_tried_again(serving):
    ranks = drafting(agreement=0, draft_s=0.15)
    sim = serving(ranks)
    seconds_per_token(sim, ranks, rounds=2)
    assert seconds_per_token(sim, ranks) < 1.04
    ranks.agreement = 1
    seconds_per_token(sim, ranks, rounds=3)
    assert seconds_per_token(sim, ranks, rounds=2) < 0.4


@pytest.mark.parametrize("hybrid", [False, True])
def test_next_step_is_sent_before_the_drafts_are_verified(serving, hybrid):
    sizes = {"windows": [[RECURRENT, 0]], "state_slots": 20} if hybrid else {}
    sim = serving(drafting(3, adaptive=False), **sizes)
    client = sim.arrive(PROMPT, 40)
    sim.settle()
    while sum(map(len, client.tokens)) < 25:
        assert sim.supervisor.in_flight == 2
        assert sim.sent[-1].tokens == [LAST_SAMPLED, DRAFT, DRAFT, DRAFT]
        sim.reply()
    sim.run_out()
    client.check()


def test_draft_model_reads_nothing_again_after_a_swap_or_a_prefix_hit(serving):
    ranks = drafting(1, adaptive=False, agreement=0)
    sim = serving(ranks)
    client = sim.arrive(PROMPT, 20)
    sim.run_out(lambda: sum(map(len, client.tokens)) > 5)
    sim.fail(0)
    sim.recover()
    sim.run_out(lambda: sum(map(len, client.tokens)) == 15)
    assert ranks.drafter_tokens == len(PROMPT) + 14
    sim.run_out()
    ranks.drafter_tokens = 0
    sim.arrive([*PROMPT, 2], 3)
    sim.run_out()
    assert ranks.drafter_tokens == 2


@pytest.mark.parametrize("keep_cache", [True, False], ids=["swap", "replay"])
def test_lost_steps_verify_as_many_drafts_again_from_their_true_positions(serving, keep_cache):
    # The drafter reads 8 tokens in a pass, and after a replay has several passes to make up.
    sim = serving(drafting(3, adaptive=False, agreement=0), chunk=1)
    client = sim.arrive(PROMPT, 30)
    sim.run_out(lambda: sum(map(len, client.tokens)) == 10)
    sim.fail()
    # The second is then sent only once the first has been committed.
    sim.supervisor.step_timeout.predict_s = lambda step: 1.0
    sim.recover(keep_cache)
    drafted = sim.engine.drafts.num_drafted
    sim.run_out(lambda: sum(map(len, client.tokens)) == 12)
    assert sim.engine.drafts.num_drafted == drafted + 6
    sim.run_out()
    client.check()
    assert sim.supervisor.attributions == {"host": 1}
