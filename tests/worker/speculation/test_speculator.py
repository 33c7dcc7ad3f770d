"""The speculator with prompt lookup, on a device whose results come late."""

import copy
from types import SimpleNamespace

import pytest

from bulkhead.ipc.messages import (
    DRAFT,
    LAST_SAMPLED,
    NOT_FINITE,
    Drafting,
    NewSequence,
    Sampling,
    Step,
    StepOutput,
    Verified,
)
from bulkhead.settings import Speculation
from bulkhead.worker.speculation.ngram import NgramProposer
from bulkhead.worker.speculation.proposer import DraftRequest
from bulkhead.worker.speculation.speculator import Speculator


def start(prompt, samples):
    """It has launched the prompt. `samples` has each step's tokens, and no result is read unasked."""
    rank = SimpleNamespace(steps=[], waits=[])

    def run(step, observe):
        output = StepOutput(0, samples[len(rank.steps)])
        rank.steps.append(copy.deepcopy(step))
        return lambda: output

    proposer = NgramProposer(Speculation(), waits_are_free=False)
    rank.run = Speculator(proposer, run, lambda: rank.waits.append(len(rank.steps)), lambda: None).run
    new = NewSequence(0, Sampling(0, len(prompt)), history=prompt)
    rank.first = rank.run(
        Step([0], [0], [len(prompt)], [1], prompt, [new], state_targets={len(prompt) - 1: 1})
    )
    return rank


def fed(position, source, targets):
    """With room for a draft for each target but the first."""
    count = len(targets)
    step = Step(
        [0], [position], [count], [count], [LAST_SAMPLED] + [DRAFT] * (count - 1), drafting=Drafting()
    )
    step.state_sources, step.state_targets = [source], dict(enumerate(targets))
    return step


def test_longest_match_decides():
    proposer = NgramProposer(Speculation(), waits_are_free=True)
    requests = [DraftRequest(0, [2, 3, 9, 1, 2, 3, 4, 5, 6, 1, 2, 3], 2), DraftRequest(1, [1, 2, 3, 2], 2)]
    assert proposer.propose(requests, 0, 0.0) == [[4, 5], []]


def test_it_does_not_wait_for_the_device_while_the_text_has_no_match():
    rank = start([1, 2, 3], [[4], [5], [6]])
    rank.run(fed(3, 1, [2, 3, 4]))
    rank.first()
    rank.run(fed(6, 4, [5, 6, 7]))
    last = rank.steps[-1]
    assert (last.tokens, last.positions, last.state_sources) == ([LAST_SAMPLED], [4], [2])
    assert last.state_targets == {0: 5} and not rank.waits


@pytest.mark.parametrize(
    ("sampled", "accepted", "token"),
    [([9, 5, 1], 0, 9), ([4, 9, 1], 1, 9), ([4, 5, 9], 2, 9), ([4, NOT_FINITE, 1], 1, 0)],
)
def test_step_behind_drafts_waits_and_goes_on_from_the_last_that_stands(sampled, accepted, token):
    rank = start([1, 2, 3, 4, 5, 1, 2], [[3], sampled, [6]])
    verifying = rank.run(fed(7, 1, [2, 3, 4]))
    rank.run(fed(10, 4, [5]))
    assert rank.steps[1].tokens == [3, 4, 5] and rank.waits == [1, 2]
    assert verifying().verified == [Verified(2, accepted, 0)]
    last = rank.steps[2]
    assert (last.tokens, last.positions, last.state_sources) == ([token], [8 + accepted], [2 + accepted])


def test_ranks_with_unlike_drafts_disagree():
    def digest(follower):
        return start([1, 2, 3, follower, 1, 2], [[3], [9, 9]]).run(fed(6, 1, [2, 3]))().digest

    assert digest(4) == digest(4) != digest(5)
