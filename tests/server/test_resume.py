"""Resumable streams on the wire, with a client that uses nothing of ours."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bulkhead.launch import write_model
from tests.server.stock_client import infer, text_of
from tests.servers import Triton, wait_until

SAMPLING = {"n": 2, "max_tokens": 12, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0, "seed": 4}
# Each token is then one byte of text.
SAMPLING["allowed_token_ids"] = list(range(65, 91))
REQUEST = {
    "text_input": "Où est-il ?",
    "stream": True,
    "sampling_parameters": SAMPLING,
    "return_finish_reason": True,
    "return_logprobs": True,
    "return_prompt_logprobs": True,
    "return_cumulative_logprob": True,
    "return_num_input_tokens": True,
}


def joined(responses, name, sample):
    return [item for response in responses for item in json.loads(response[name][sample])]


def record_of(responses, cuts=(1, 0)):
    """As if the client had got only so many tokens of each sample."""
    samples = []
    for sample, cut in enumerate(cuts):
        ids, logprobs = (joined(responses, name, sample)[:cut] for name in ("token_ids", "logprobs"))
        total = sum(place[str(token)]["logprob"] for token, place in zip(ids, logprobs, strict=True))
        samples.append({"token_ids": ids, "text_bytes": cut, "cumulative_logprob": total})
    return {"token": responses[0]["resume_token"][0].decode(), "samples": samples}


def test_another_model_with_the_same_checkpoint_sends_the_rest_and_nothing_twice(triton):
    whole = infer(triton, **REQUEST, resumable=True)
    assert [at for at, response in enumerate(whole) if "resume_token" in response] == [0]
    for cuts in ((1, 0), (12, 5), (12, 12)):
        rest = infer(triton, "small", **REQUEST, resume=record_of(whole, cuts))
        for sample, cut in enumerate(cuts):
            assert text_of(rest, sample) == text_of(whole, sample)[cut:]
            for name in ("token_ids", "logprobs"):
                assert joined(rest, name, sample) == joined(whole, name, sample)[cut:]
        assert rest[-1]["cumulative_logprob"] == pytest.approx(whole[-1]["cumulative_logprob"], rel=1e-6)
        assert list(rest[-1]["finish_reason"]) == [b"length"] * 2
        assert rest[-1]["num_input_tokens"] == whole[-1]["num_input_tokens"]
        assert not any("prompt_logprobs" in response for response in rest)


def test_describe_tells_which_copies_are_alike_and_how_old(triton):
    first, small, later = (
        json.loads(text_of(infer(triton, model, describe=True))) for model in ("llm", "small", "llm")
    )
    assert first["fingerprint"] == small["fingerprint"] != ""
    assert 0 < first["uptime_s"] < later["uptime_s"]


def test_only_a_stream_is_resumable(triton):
    [whole] = infer(triton, text_input="a", resumable=True, resume="")
    assert "resume_token" not in whole
    record = record_of(infer(triton, **REQUEST, resumable=True))
    assert infer(triton, **REQUEST | {"stream": False}, resume=record).startswith(
        "INVALID_ARG: resume is for"
    )


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ("[", "not a valid record"),
        (b'{"token": "\xff"}', "not a valid record"),
        ({"token": "x", "samples": [{"token_ids": [True], "text_bytes": 0}]}, "token_ids"),
        ({"token": "x", "samples": [{"token_ids": []}]}, "text_bytes"),
        ({"token": "x", "sample": []}, "unknown field"),
        ({"token": "x", "samples": []}, "damaged token"),
        ({"token": "x", "samples": [{}] * 129}, "128 samples"),
        ("," * 3_000_000, "2,097,152 tokens"),
        (" " * (17 << 20), "16,777,216 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and 3 < len(value) < 99 else "",
)
def test_a_malformed_record_is_refused_by_name(triton, record, named):
    error = infer(triton, **REQUEST, resume=record)
    assert error.startswith("INVALID_ARG: resume") and named in error


def test_a_stopping_server_hands_over_resumable_streams_and_lets_the_others_finish(tmp_path, deployment):
    settings = {"standby": False, "threads": 1, "hang_timeout_s": 300, "max_model_len": 64}
    write_model(tmp_path, "llm", {"model": deployment.checkpoint, **settings})
    with Triton(tmp_path, exit_timeout_s=600) as triton, ThreadPoolExecutor(4) as pool:
        with triton.paused():
            handed_over, *kept = (
                pool.submit(infer, triton, **REQUEST, **flags)
                for flags in ({"resumable": True}, {"resumable": True, "hand_over": False}, {})
            )
            gauges = ("bulkhead_requests_running", "bulkhead_requests_waiting")
            wait_until(lambda: sum(map(triton.metric, gauges)) == 3)
            drained = pool.submit(triton.drain)
            assert handed_over.result().startswith("UNAVAILABLE: the server is shutting down; resume")
        assert [len(text_of(each.result(), 1)) for each in kept] == [12, 12]
        drained.result()
