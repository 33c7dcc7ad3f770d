"""Answers near and past the limit on their size, through a real server."""

import json

import pytest

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from tests.server.stock_client import infer

NEVER_ENDS = {"allowed_token_ids": list(range(90)), "seed": 1, "logprobs": 20, "returns": ["logprobs"]}


def test_the_most_samples_with_logprobs_end_at_the_limit_and_leave_the_stub_small(triton):
    stub = triton.stub()
    before = most = stub.memory_info().rss
    call = triton.submit("Hello", stream=False, n=128, max_tokens=1000, **NEVER_ENDS)
    while not call.done:
        assert triton.generate("Hi", max_tokens=3, ignore_eos=True).num_tokens == 3
        most = max(most, stub.memory_info().rss)
    with pytest.raises(InvalidArgument, match=f"limit of {limits.MAX_ANSWER_BYTES:,} bytes; stream it"):
        call.result()
    assert most - before < 60 << 20


def test_a_large_answer_equals_its_stream(triton):
    rules = {**NEVER_ENDS, "n": 2, "max_tokens": 300, "prompt_logprobs": 20}
    rules["returns"] = ["logprobs", "prompt_logprobs", "cumulative_logprob"]
    whole, streamed = (triton.generate("Hello " * 50, stream=stream, **rules) for stream in (False, True))
    assert (whole.samples, whole.prompt_logprobs) == (streamed.samples, streamed.prompt_logprobs)
    assert [len(sample.logprobs) for sample in whole.samples] == [300, 300]
    assert len(whole.prompt_logprobs) == 300 and whole.prompt_logprobs[0] is None


def test_a_prompt_that_is_echoed_for_each_sample_counts_each_time(triton):
    rules = {"n": 128, "max_tokens": 1, "truncate_prompt_tokens": 5}
    for size in (limits.MAX_PROMPT_BYTES, limits.MAX_ANSWER_BYTES // 128):
        error = infer(triton, text_input="a" * size, sampling_parameters=rules)
        assert error.startswith("INVALID_ARG") and "exclude_input_in_output" in error
    (response,) = infer(triton, text_input="a" * 10_000, sampling_parameters=rules)
    assert [text[:10_000] for text in response["text_output"]] == [b"a" * 10_000] * 128


def test_logprobs_have_bytes_only_for_a_client_that_asks(triton):
    rules = {"logprobs": 0, "max_tokens": 2, "structured_outputs": {"choice": ["é"]}}

    def entries(**parameters):
        inputs = {"text_input": "a", "sampling_parameters": rules, "return_logprobs": True}
        (response,) = infer(triton, parameters=parameters, **inputs)
        return [entry for position in json.loads(response["logprobs"][0]) for entry in position.values()]

    assert [list(entry) for entry in entries()] == [["logprob", "rank", "decoded_token"]] * 2
    assert [entry["bytes"] for entry in entries(logprob_bytes=True)] == [[0xC3], [0xA9]]
