"""Clients, ranks, stubs and the gateway itself go away."""

import json
import os
import signal

import openai
import pytest

from bulkhead.client import Request
from tests.gateway.helpers import GREEDY, HELLO, MARKERS, health, raw_request
from tests.servers import wait_until

ALL_READY = {"hermes": "ready", "llama": "ready", "llm": "ready", "thinker": "ready"}


@pytest.mark.parametrize(("stream", "prompts"), [(False, 1), (True, 1), (False, 3), (True, 3)])
def test_dropped_connection_cancels_the_work(server, stream, prompts):
    def cancelled():
        return server.metric("bulkhead_requests_finished_total", reason="cancelled")

    wait_until(lambda: not server.open_requests())
    before = cancelled()
    body = {"model": "llm", "prompt": ["a"] * prompts, "max_tokens": 60_000, "ignore_eos": True}
    with raw_request(server.address, json.dumps(body | {"stream": stream}).encode()):
        wait_until(lambda: server.open_requests() == prompts)
    wait_until(lambda: cancelled() == before + prompts and not server.open_requests(), 20)


@pytest.mark.parametrize(
    ("path", "ask"),
    [
        ("/v1/responses", {"input": "a", "stream": True}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 60_000}),
    ],
)
def test_dropped_connection_cancels_a_chat(server, path, ask):
    wait_until(lambda: not server.open_requests())
    before = server.metric("bulkhead_requests_finished_total", reason="cancelled")
    with raw_request(server.address, json.dumps(ask | {"model": "llm", "ignore_eos": True}).encode(), path):
        wait_until(server.open_requests)
    wait_until(lambda: server.metric("bulkhead_requests_finished_total", reason="cancelled") > before, 20)


def test_strict_call_after_a_special_marker_goes_on_through_a_recovery(server, client):
    marks = {"type": "array", "items": {"type": "boolean"}, "minItems": 60, "maxItems": 60}
    schema = {
        "properties": {"id": {"type": "string", "format": "uuid4"}, "marks": marks},
        "required": ["id", "marks"],
    }
    ask = {"model": "hermes", "messages": HELLO, "seed": 1, "parallel_tool_calls": False}
    ask["tools"] = [{"type": "function", "function": {"name": "grade", "parameters": schema, "strict": True}}]
    ask["logit_bias"] = dict.fromkeys(MARKERS.values(), 100)
    rank = server.rank("hermes")
    with client.chat.completions.create(**ask, stream=True) as stream:
        chunks = [next(stream)]
        os.kill(rank, signal.SIGKILL)
        chunks += stream
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    arguments = "".join(call.function.arguments for call in calls)
    assert len(json.loads(arguments)["marks"]) == 60 and chunks[-1].choices[0].finish_reason == "tool_calls"
    (undisturbed,) = client.chat.completions.create(**ask).choices[0].message.tool_calls
    assert arguments == undisturbed.function.arguments and server.rank("hermes") != rank


def test_killed_rank_changes_no_streams_text_and_health_stays_good(server, client):
    ask = {"model": "llm", "messages": HELLO, "seed": 3, "extra_body": {"ignore_eos": True}}
    rank, before = server.rank(), server.metric("vllm:generation_tokens_total")

    def recovered():
        assert health(server.address)[0] == 200
        return server.metric("bulkhead_restarts_total") == 1 and server.rank() != rank

    options = {"continuous_usage_stats": True}
    with client.chat.completions.create(**ask, stream=True, stream_options=options) as stream:
        os.kill(rank, signal.SIGKILL)
        wait_until(recovered)
        enough, text = server.metric("vllm:generation_tokens_total") - before + 50, ""
        for chunk in stream:
            text += chunk.choices[0].delta.content
            if (count := chunk.usage.completion_tokens) > enough:
                break
    undisturbed = client.chat.completions.create(**ask, max_tokens=count).choices[0].message.content
    # The stream may be holding back part of a character.
    assert count > enough and undisturbed in (text, text + "\ufffd")


def test_model_unloads_itself_under_restriction_and_health_says_so(server, client):
    assert health(server.address) == (200, ALL_READY)
    os.kill(server.rank("llama"), signal.SIGKILL)
    wait_until(lambda: health(server.address) == (503, ALL_READY | {"llama": "unloaded"}))
    assert health(server.address, "/health/llm") == (200, {"llm": "ready"})
    assert health(server.address, "/health/llama")[0] == health(server.address, "/health/never")[0] == 503
    assert "llama" not in [model.id for model in client.models.list()]
    for stream in (False, True):
        with pytest.raises(openai.InternalServerError) as refused:
            client.completions.create(model="llama", prompt="a", stream=stream)
        assert (refused.value.status_code, refused.value.type) == (503, "server_error")
    server.control("load", "llama")
    wait_until(lambda: health(server.address) == (200, ALL_READY))
    assert client.completions.create(model="llama", prompt="a", **GREEDY).usage.completion_tokens == 16


def test_serve_replaces_a_killed_gateway_and_tritons_streams_go_on(server, client):
    gateway = next(each for each in server.serve.processes() if "gateway" in each.cmdline())
    assert not any("libtorch" in region.path for region in gateway.memory_maps())
    call = server.serve.client.submit(Request("a", {"max_tokens": 20, "ignore_eos": True}))
    gateway.kill()
    wait_until(lambda: not gateway.is_running())

    def answers():
        try:
            return health(server.address) == (200, ALL_READY)
        except OSError:
            return False

    wait_until(answers)
    assert call.result().num_tokens == 20 and "The gateway ended with status -9" in server.serve.output
