"""Answers are held compactly and within their limits, which these tests lower."""

import asyncio
import copy
import dataclasses
import json
import pickle
import tracemalloc

import msgspec
import pytest

from bulkhead import Logprob, SamplingParams, limits
from bulkhead.answer_size import answer_bytes
from bulkhead.errors import InvalidArgument, Overloaded
from tests.engine.workloads import random_prompt, submit
from tests.servers import wait_until

PROMPT = random_prompt(10)
NEVER_ENDS = {"allowed_token_ids": list(range(90)), "seed": 1}


@pytest.fixture(scope="module")
def engine(start):
    with start(limit_memory=True) as engine:
        yield engine


def generate(engine, prompt=PROMPT, **rules):
    return engine.generate(prompt, SamplingParams(**rules), progress=False, return_errors=True)[0]


def test_logprobs_take_a_few_bytes_each_until_they_are_read(engine):
    generate(engine, logprobs=20)
    tracemalloc.start()
    output = generate(engine, n=32, logprobs=20, max_tokens=100, **NEVER_ENDS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    entries = sum(len(position) for sample in output.outputs for position in sample.logprobs)
    assert entries >= 32 * 100 * 20 and peak < 40 * entries


@pytest.mark.parametrize(
    "read",
    [
        lambda output: output,
        copy.deepcopy,
        dataclasses.replace,
        lambda output: pickle.loads(pickle.dumps(output)),
        lambda output: msgspec.json.decode(msgspec.json.encode(output), type=type(output)),
    ],
    ids=["attribute", "deepcopy", "replace", "pickle", "msgspec"],
)
def test_outputs_are_plain_dataclasses_of_lists_however_they_are_first_read(engine, read):
    first, second = (generate(engine, logprobs=2, prompt_logprobs=1, **NEVER_ENDS) for _ in range(2))
    first.request_id = second.request_id
    output = read(first)
    (sample,) = output.outputs
    assert type(sample.logprobs) is type(output.prompt_logprobs) is list
    assert [next(iter(position)) for position in sample.logprobs] == sample.token_ids
    assert {type(entry) for position in sample.logprobs for entry in position.values()} == {Logprob}
    assert json.dumps(dataclasses.asdict(second)) == json.dumps(dataclasses.asdict(output))
    assert list(dataclasses.asdict(sample))[-3:] == ["cumulative_logprob", "logprobs", "stop_reason"]


def test_outputs_join_whether_or_not_their_logprobs_have_been_read(engine):
    listener = submit(engine, PROMPT, logprobs=2, **NEVER_ENDS)
    assert listener.ended.wait(120)
    assert len(listener.items[3].outputs[0].logprobs) == 1
    assert listener.wait().outputs == generate(engine, logprobs=2, **NEVER_ENDS).outputs


def test_an_answer_at_the_limit_is_served_and_one_past_it_fails_alone(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", answer_bytes(4 * 50, 4 * 50, 4 * 50 * 3))
    rules = {"n": 4, "logprobs": 2, **NEVER_ENDS}
    stream = submit(engine, PROMPT, max_tokens=200, **rules)
    assert generate(engine, max_tokens=50, **rules).finished
    error = generate(engine, max_tokens=51, **rules)
    assert isinstance(error, InvalidArgument) and "stream it" in error.reason
    assert [len(sample.logprobs) for sample in stream.wait().outputs] == [200] * 4


@pytest.mark.parametrize(
    "rules",
    [{"ignore_eos": True}, {"min_tokens": 300}, {"prompt_logprobs": 20, "max_tokens": 1}],
    ids=lambda rules: next(iter(rules)),
)
def test_an_answer_that_is_sure_to_be_too_large_takes_no_step(engine, monkeypatch, rules):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 10_000)
    engine.take_records()
    assert isinstance(generate(engine, **{"logprobs": 0, "max_tokens": 400} | rules), InvalidArgument)
    assert engine.take_records()[-1].queue_s is None


def test_a_programs_own_engine_gives_an_answer_of_any_size(cramped, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_HELD_ANSWER_BYTES", 100)
    assert generate(cramped, logprobs=5, prompt_logprobs=5, ignore_eos=True).finished


def test_a_request_with_no_max_tokens_that_stops_early_is_served(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 10_000)
    output = generate(engine, n=2, logprobs=5, max_tokens=None, allowed_token_ids=[5, 257], min_tokens=1,
                      logit_bias={257: 100})  # fmt: skip
    assert [sample.token_ids for sample in output.outputs] == [[5, 257]] * 2


def test_the_largest_answer_gives_way_when_all_together_are_too_large(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ANSWER_BYTES", 50_000)
    params = [SamplingParams(logprobs=top, max_tokens=200, **NEVER_ENDS) for top in (0, 20, 10)]
    for _ in range(2):
        small, large, middle = engine.generate([PROMPT] * 3, params, progress=False, return_errors=True)
        assert isinstance(large, Overloaded) and small.finished and middle.finished


def test_a_reader_that_falls_too_far_behind_gets_what_fits_and_then_an_error(engine, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", answer_bytes(20, 20, 20))
    cancelled, outputs = engine.stats().finishes["cancelled"], []

    async def read_late():
        async for output in engine.stream(PROMPT, SamplingParams(logprobs=0, max_tokens=500, **NEVER_ENDS)):
            outputs.append(output)
            wait_until(lambda: engine.stats().finishes["cancelled"] > cancelled)

    with pytest.raises(Overloaded, match="waiting to be delivered"):
        asyncio.run(read_late())
    assert len(outputs[-1].outputs[0].logprobs) == 20
