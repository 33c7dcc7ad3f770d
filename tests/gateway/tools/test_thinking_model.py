"""A served model whose template opens the reasoning, and whose markers are special tokens."""

import json
import os
import signal

import pytest
import tokenizers

from bulkhead.client import Request
from bulkhead.launch import write_model
from bulkhead.prompts import Chat
from tests.chat_shapes import SHAPES
from tests.checkpoints import write_checkpoint
from tests.gateway.helpers import HELLO, LIGHT_SETTINGS, GatewayServer
from tests.servers import Serve, wait_until

TOKENS = {"<think>": 259, "</think>": 260, "<tool_call>": 261, "</tool_call>": 262}
LETTER = ord("Z") - 33
SCHEMA = {
    "properties": {"city": {"enum": ["Köln"]}, "hours": {"const": [1, 2]}},
    "required": ["city", "hours"],
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("thinking")
    folder = write_checkpoint(root / "checkpoint", max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"model": folder, "chat_template": "own.jinja", "num_kv_blocks": 600}
    model = write_model(root / "repository", "llm", LIGHT_SETTINGS | settings)
    (model / "own.jinja").write_text(SHAPES["qwen3_xml"].template)
    with Serve(root / "repository", "--openai-port=0") as serve:
        server = GatewayServer(serve)
        with server.client:
            yield server


def test_reasoning_comes_apart_only_on_request(client):
    def message(**ask):
        ask |= {"model": "llm", "messages": HELLO, "logit_bias": {LETTER: 100}, "max_tokens": 6}
        found = client.chat.completions.create(**ask).choices[0].message
        return found.model_extra.get("reasoning"), found.content or ""

    assert message() == (None, "ZZZZZZ")
    assert message(reasoning_effort="high") == ("ZZZZZZ", "")
    assert message(reasoning_effort="none") == (None, "ZZZZZZ")
    assert message(extra_body={"thinking_token_budget": 2}) == ("ZZ", "ZZZ")


def test_a_budget_and_a_required_call_hold_through_a_recovery(server, client):
    ask = {"model": "llm", "messages": HELLO, "tools": [TOOL], "tool_choice": "required"}
    ask |= {"parallel_tool_calls": False, "logit_bias": {LETTER: 100, TOKENS["<tool_call>"]: 50}}
    rank = server.rank()
    with client.chat.completions.create(
        **ask, extra_body={"thinking_token_budget": 600}, stream=True
    ) as stream:
        chunks = [next(stream)]
        os.kill(rank, signal.SIGKILL)
        chunks += stream
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.model_extra.get("reasoning") or "" for delta in deltas) == "Z" * 600
    arguments = "".join(call.function.arguments for delta in deltas for call in delta.tool_calls or ())
    assert json.loads(arguments) == {"city": "Köln", "hours": [1, 2]} and not any(d.content for d in deltas)
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    wait_until(lambda: server.metric("bulkhead_restarts_total") == 1)


def test_tritons_clients_get_a_budget_for_each_sample_and_a_continued_message(server):
    sampling = {"thinking_token_budget": 3, "logit_bias": {LETTER: 100}, "max_tokens": 5, "n": 2}
    returns = ["token_ids", "starts_in_reasoning"]
    answer = server.serve.client.generate(Request(Chat(HELLO), sampling, returns=returns))
    assert answer.starts_in_reasoning
    assert [sample.token_ids for sample in answer.samples] == [
        [*[LETTER] * 3, TOKENS["</think>"], LETTER]
    ] * 2
    chat = Chat([*HELLO, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    answer = server.serve.client.generate(Request(chat, sampling, returns=returns))
    assert (answer.starts_in_reasoning, answer.text) == (False, "ZZZZZ")
