"""Reasoning in each API. `thinker` is random and never stops thinking, so a budget ends it."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.gateway.anthropic.test_messages import create
from tests.gateway.anthropic.test_messages import said as blocks
from tests.gateway.helpers import HELLO, forced
from tests.gateway.responses.test_responses import respond
from tests.gateway.responses.test_responses import said as item
from tests.gateway.strict import validated

NAMES = ("reasoning", "reasoning_content")
THOUGHT = "hhhhhh"
ASK = {"model": "thinker", "logit_bias": {ord("h") - 33: 100}, **forced("Yes.")}
BUDGET = {"thinking_token_budget": len(THOUGHT)}


def chat(server, **ask):
    """The reasoning and the content, which must not depend on streaming."""
    ask = {"messages": HELLO} | ask
    status, whole = server.post("/v1/chat/completions", ask)
    assert status == 200, whole
    message = validated(ChatCompletion, whole, *NAMES).choices[0].message.to_dict()
    chunks = server.client.chat.completions.create(model="", messages=[], stream=True, extra_body=ask)
    deltas = [
        validated(ChatCompletionChunk, each.to_dict(), *NAMES).choices[0].delta.to_dict() for each in chunks
    ]
    for name in (*NAMES, "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == message.get(name, "")
    assert message.get("reasoning") == message.get("reasoning_content")
    return message.get("reasoning"), message["content"]


def test_chat_has_reasoning_apart_only_if_it_asks(server):
    assert chat(server, **ASK, **BUDGET) == (THOUGHT, "Yes.")
    assert chat(server, **ASK, **BUDGET, include_reasoning=False) == (None, "Yes.")
    unbound = ASK | {"structured_outputs": None, "max_tokens": 3}
    assert chat(server, **unbound) == (None, "hhh")
    assert (
        chat(server, **unbound, include_reasoning=True)
        == chat(server, **unbound, reasoning_effort="high")
        == ("hhh", "")
    )
    usage = server.post("/v1/chat/completions", ASK | BUDGET | {"messages": HELLO})[1]["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": len(THOUGHT)}


@pytest.mark.parametrize("name", NAMES)
def test_chat_takes_reasoning_back(server, name):
    turns = [*HELLO, {"role": "assistant", "content": "Yes.", name: THOUGHT}, *HELLO]
    assert f"<think>{THOUGHT}</think>" in server.prompt_of(
        "/v1/chat/completions", {"model": "thinker", "messages": turns}
    )


def test_response_has_a_reasoning_item_and_takes_it_back(server):
    found = respond(server, **ASK, **BUDGET)
    assert list(map(item, found.output)) == [("reasoning", THOUGHT), ("message", "Yes.")]
    assert found.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    items = [*HELLO, *(each.to_dict() for each in found.output), *HELLO]
    assert f"<think>{THOUGHT}</think>Yes." in server.prompt_of(
        "/v1/responses", {"model": "thinker", "input": items}
    )
    assert list(map(item, respond(server, **ASK, reasoning={"effort": "none"}).output)) == [
        ("message", "Yes.")
    ]


@pytest.mark.parametrize(("display", "shown"), [("summarized", THOUGHT), ("omitted", "")])
def test_message_has_a_thinking_block_and_takes_it_back(server, display, shown):
    found = create(
        server, **ASK, thinking={"type": "enabled", "budget_tokens": len(THOUGHT), "display": display}
    )
    assert blocks(found) == [("thinking", shown), ("text", "Yes.")]
    turns = [*HELLO, {"role": "assistant", "content": found.to_dict()["content"]}, *HELLO]
    assert f"<think>{THOUGHT}</think>Yes." in server.prompt_of(
        "/v1/messages", {"model": "thinker", "messages": turns}
    )


def test_message_has_no_thinking_unless_it_asks(server):
    assert blocks(create(server, **ASK)) == [("text", "Yes.")]


def test_last_message_of_the_assistant_is_continued(server, client):
    ask = {"model": "llm", "messages": [*HELLO, {"role": "assistant", "content": "Once upon"}]}
    prompt = server.prompt_of("/v1/messages", ask)
    assert prompt.endswith("<|start|>assistant\nOnce upon")
    drawn = {"seed": 1, "max_tokens": 9}
    expected = client.completions.create(model="llm", prompt=prompt, **drawn).choices[0].text
    continues = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(server, **ask, **drawn, **continues) == (None, expected)
    assert blocks(create(server, **ask, **drawn)) == [("text", expected)]
