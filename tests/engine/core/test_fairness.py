"""No request keeps the others from their share of the steps and the rows."""

import pytest

from bulkhead import SamplingParams
from bulkhead.engine.core.scheduler import Scheduler
from bulkhead.engine.core.sequence import Sequence
from bulkhead.ipc.messages import Sampling
from tests.engine.workloads import Listener


def test_short_prompt_overtakes_long_ones_which_go_one_by_one(simulation):
    sim = simulation(step_tokens=8, blocks=60)
    first, second = (sim.arrive([token] * 80, 1) for token in (0, 1))
    sim.settle()
    assert sim.sent[0].num_scheduled_tokens == [4]
    short, middling = sim.arrive([2, 1, 2], 1), sim.arrive([2] * 12, 1)
    sim.run_out(until=lambda: middling.ended)
    assert sim.finished == [short, middling]
    assert (first.sequence.num_computed_tokens < 40, second.sequence.row) == (True, -1)
    sim.run_out()
    assert sim.finished[2:] == [first, second]
    assert all(client.tokens == client.expected_tokens for client in sim.finished)


def test_long_prompt_keeps_to_its_chunk_and_a_short_one_to_two(simulation):
    sim = simulation(step_tokens=16, blocks=60, chunk=3)
    sim.arrive([0] * 80, 1)
    sim.arrive([1] * 10, 1)
    sim.arrive([2] * 5, 1)
    sim.settle()
    assert sim.sent[0].num_scheduled_tokens == [3, 6, 5]


def test_later_samples_of_a_request_share_one_chunk_and_all_finish(simulation):
    sim = simulation(rows=16, step_tokens=64, blocks=100, chunk=4)
    scheduler = Scheduler(sim.config)
    for index in range(10):
        scheduler.add(Sequence(0, index, [1, 2], 5, Sampling(0, 2)))
    scheduler.add(Sequence(1, 0, [2], 4, Sampling(0, 1)))
    assert [entry.num_scheduled_tokens for entry in scheduler.schedule(chunk=lambda at: 4)] == [2, 2, 2, 1]

    # In the engine the later samples start when the first has a token, so that one is decoding by then.
    clients = [sim.arrive([1, 2], 3, n=10), sim.arrive([2], 3)]
    sim.run_out()
    assert sim.sent[2].num_scheduled_tokens == [1, 1, 2, 2]
    assert [client.tokens for client in clients] == [client.expected_tokens for client in clients]


def test_samples_leave_rows_to_a_later_request_and_are_not_overtaken_beyond_those(simulation):
    sim = simulation(rows=16, step_tokens=64, blocks=100)
    sim.arrive([1], 3, n=30)
    sim.settle()
    later = [sim.arrive([2], 3) for _ in range(3)]
    sim.settle()
    sim.reply()
    assert [client.sequence.row >= 0 for client in later] == [True, False, False]
    sim.run_out()
    assert sum(len(client.tokens) for client in sim.finished if not client.error) == 33


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("stream_is_running", [False, True], ids=["a later request", "a stream"])
def test_long_prompt_holds_up_nobody_in_a_pipeline(simulation, stages, stream_is_running):
    sim = simulation(blocks=60, stages=stages)
    if stream_is_running:
        small = sim.arrive([1], 4, priority=1)
        sim.settle()
    long = sim.arrive([0] * 200, 1)
    if not stream_is_running:
        small = sim.arrive([1], 4)
    sim.run_out()
    assert sim.finished == [small, long]


def test_two_streams_that_both_have_drafts_advance_together_through_two_stages(start):
    speculation = {"method": "ngram", "adaptive": False, "num_speculative_tokens": 3}
    repeating = SamplingParams(max_tokens=120, temperature=0, allowed_token_ids=[7])
    with start(pipeline_parallel_size=2, speculative_config=speculation) as engine:
        listeners, tokens_at_first_end = [Listener(), Listener()], []

        def listen(listener, item):
            listener(item)
            if item.finished and not tokens_at_first_end:
                tokens_at_first_end.extend(
                    sum(len(o.outputs[0].token_ids) for o in x.items) for x in listeners
                )

        def submit_both(item):
            # On the engine's thread, so that neither has a head start.
            for first, listener in enumerate(listeners):
                engine.submit([first, 7, 7, 7], repeating, lambda item, mine=listener: listen(mine, item))

        engine.submit([1], SamplingParams(max_tokens=1), submit_both)
        assert [len(listener.wait().outputs[0].token_ids) for listener in listeners] == [120, 120]
        assert engine.stats().accepted_guesses > 100
    assert min(tokens_at_first_end) > 60
