import pytest
from msgspec.structs import replace

from bulkhead.ipc.messages import Drafting, Probe, StepOutput, Verified, scratch_step
from bulkhead.supervisor.health.step_timeout import StepTimeout


def make_step_timeout():
    return StepTimeout(2, layers=40, hidden_size=1000, warm_up=[(1, 0.2), (16, 1.0)])


def test_timeout_stretches_only_for_a_step_that_is_expected_to_be_slow():
    step_timeout = make_step_timeout()
    small, large = scratch_step(0, [16]), scratch_step(0, [512])
    timeouts = [step_timeout.for_command(command, 0) for command in (Probe(), small, large)]
    assert timeouts == pytest.approx([2, 2, 9.6])
    for seconds in (10, 200, 10):
        step_timeout.record_step(large, seconds)
    assert step_timeout.for_command(large, 0) == pytest.approx(3)


def test_timeout_follows_the_context():
    deep = replace(scratch_step(0, [512]), positions=[6000])
    assert make_step_timeout().for_command(deep, 0) == pytest.approx(3 * 9.6)


def test_timeout_grows_with_its_scale_and_for_a_while_after_a_long_stall():
    step_timeout, step = make_step_timeout(), scratch_step(0, [1])
    assert [step_timeout.for_command(step, 0, timeout_scale) for timeout_scale in (1, 2, 8)] == [2, 4, 16]
    step_timeout.record_stall(3, now=0)
    step_timeout.record_stall(0.1, now=30)
    assert [step_timeout.for_command(step, 50, timeout_scale) for timeout_scale in (1, 2, 8)] == [6, 12, 16]
    assert step_timeout.for_command(step, 70) == 2


def test_chunk_of_a_long_prompt_follows_the_speed_and_the_context():
    step_timeout = StepTimeout(2, layers=40, hidden_size=1000, warm_up=[(1, 0.01), (512, 0.512)])
    assert [step_timeout.chunk_tokens(position) for position in (0, 3000, 100_000)] == [200, 100, 16]
    step_timeout.record_step(scratch_step(0, [200]), 0.4)
    assert step_timeout.chunk_tokens(0) == 100


def test_timeout_allows_for_what_a_draft_model_has_to_read():
    step = replace(scratch_step(0, [6]), drafting=Drafting(catch_up_tokens=506))
    assert make_step_timeout().for_command(step, 0) == pytest.approx(9.6)


def test_neither_drafting_nor_room_left_empty_counts_toward_the_speed_of_a_step():
    step_timeout, step = make_step_timeout(), replace(scratch_step(0, [6]), num_samples=[6])
    output = StepOutput(0, [1, 2], verified=[Verified(1, 0, 0)], draft_s=5.0, model_s=0.3)
    step_timeout.record_step(step, 5.3, output)
    assert step_timeout.predict_s(scratch_step(0, [2])) == pytest.approx(0.3)
