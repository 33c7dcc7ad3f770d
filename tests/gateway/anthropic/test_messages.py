"""`/v1/messages` through Anthropic's client. The models are random, so some tests force their output."""

from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, ModelInfo, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from tests.checkpoints import EOS
from tests.gateway.helpers import API_KEY, FAILS_AFTER_A_TOKEN, HELLO, connect_anthropic, forced, hermes_call
from tests.gateway.strict import named_events, validated

CLOCK = {"name": "clock", "description": "Tells the time.", "input_schema": {"type": "object"}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "clock", "input": {"zone": "Q"}}
SHORT = {"model": "llm", "messages": HELLO, "max_tokens": 1}


def create(server, **ask):
    """The message, which the client must also get by adding up a stream."""
    ask = SHORT | {"seed": 1, "max_tokens": 300} | ask
    status, whole = server.post("/v1/messages", ask)
    assert status == 200, whole
    whole = validated(Message, whole)
    events = named_events(server.post("/v1/messages", ask | {"stream": True})[1])
    names = [validated(RawMessageStreamEvent, event).type for event in events if event["type"] != "ping"]
    assert [names[0], *names[-2:]] == ["message_start", "message_delta", "message_stop"]
    assert names.count("content_block_start") == names.count("content_block_stop") == len(whole.content)
    with server.anthropic.messages.stream(**SHORT, extra_body=ask) as stream:
        streamed = stream.get_final_message()
    for name in ("stop_reason", "stop_sequence"):
        assert getattr(streamed, name) == getattr(whole, name)
    assert (said(streamed), streamed.usage.output_tokens) == (said(whole), whole.usage.output_tokens)
    return whole


def said(message):
    return [
        (block.name, block.input) if block.type == "tool_use" else (block.type, getattr(block, block.type))
        for block in message.content
    ]


def test_answer_and_count_are_those_of_the_same_chat(server, client):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    extra = {"ignore_eos": True, "cache_salt": "messages"}
    chat = client.chat.completions.create(
        model="llm", messages=messages, seed=1, max_tokens=20, extra_body=extra
    )
    found = create(server, system="Be brief.", max_tokens=20, **extra)
    assert (said(found), found.stop_reason) == ([("text", chat.choices[0].message.content)], "max_tokens")
    usage, total = found.usage, chat.usage.prompt_tokens
    assert usage.cache_read_input_tokens == (total - 1) // 16 * 16 == total - usage.input_tokens
    assert (
        server.anthropic.messages.count_tokens(model="llm", system="Be brief.", messages=HELLO).input_tokens
        == total
    )


def test_count_has_the_tools_and_may_exceed_the_models_length(server):
    ask = {"model": "llm", "messages": HELLO, "tools": [CLOCK]}
    usage = create(server, **ask, max_tokens=1).usage
    counted = validated(MessageTokensCount, server.post("/v1/messages/count_tokens", ask)[1])
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    long = [{"role": "user", "content": "a" * 3000}]
    assert server.anthropic.messages.count_tokens(model="llama", messages=long).input_tokens > 3000


def test_request_for_no_tokens_fills_the_cache(server):
    found = create(server, max_tokens=0, cache_salt="warm")
    assert (found.content, found.stop_reason, found.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(server, max_tokens=1, cache_salt="warm").usage.cache_read_input_tokens > 0


def test_models_are_listed_in_anthropics_form_for_its_client(server):
    listed = server.anthropic.models.list()
    assert not listed.has_next_page() and listed.last_id == listed.data[-1].id
    found = server.anthropic.models.retrieve("llama")
    assert found in listed.data and validated(ModelInfo, found.to_dict(mode="json")).max_input_tokens == 2048


def test_each_way_to_stop_has_its_reason(server):
    assert create(server, **forced("one two")).stop_reason == "end_turn"
    found = create(server, stop_sequences=["x", " tw"], **forced("one two"))
    assert (said(found), found.stop_reason, found.stop_sequence) == (
        [("text", "one")],
        "stop_sequence",
        " tw",
    )
    long = [{"role": "user", "content": "a" * 2020}]
    found = create(server, model="llama", messages=long, ignore_eos=True)
    assert found.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("eager", [False, True])
def test_text_and_parallel_calls_are_blocks_in_their_order(server, eager):
    text = f"Wait.\n{hermes_call('clock', zone='É')}\n{hermes_call('clock')}"
    found = create(server, model="hermes", tools=[CLOCK | {"eager_input_streaming": eager}], **forced(text))
    assert said(found) == [("text", "Wait."), ("clock", {"zone": "É"}), ("clock", {})]
    assert found.stop_reason == "tool_use"


def test_input_that_is_not_json_does_not_make_the_client_raise(server):
    text = hermes_call("clock", zone=1).replace("1", "one")
    assert said(create(server, model="hermes", tools=[CLOCK], **forced(text))) == [("clock", {})]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "bell"}])
def test_tool_choice_forces_a_call(server, choice):
    schema = {"type": "object", "properties": {"loud": {"const": True}}, "required": ["loud"]}
    found = create(
        server, tools=[{"name": "bell", "input_schema": schema}], tool_choice=choice, logit_bias={EOS: 100}
    )
    assert said(found) == [("bell", {"loud": True})]


def test_request_in_claude_codes_form_reaches_the_template(server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy tea."}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("no zone")], "is_error": True}
    ask = {
        "model": "hermes",
        "max_tokens": 1,
        "system": [text("x-anthropic-billing-header: cch=1;"), text("You code."), text("Be brief.")],
        "messages": [
            {"role": "user", "content": [note]},
            {"role": "system", "content": "It is late."},
            {
                "role": "assistant",
                "content": [{"type": "redacted_thinking", "data": "x"}, text("Wait."), CALL],
            },
            {"role": "user", "content": [text("Go on."), result]},
        ],
        "tools": [CLOCK | {"cache_control": {"type": "ephemeral"}}],
        "metadata": {"user_id": "ann"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "max"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert (
        server.anthropic.beta.messages.create(**ask, betas=["claude-code-20250219"]).usage.output_tokens == 1
    )
    turns = server.prompt_of("/v1/messages", ask).split("<|start|>")[1:]
    assert ["".join(turn.removesuffix("<|end|>").split("\n")) for turn in turns] == [
        "system You code.Be brief.",
        "user NoteBuy tea.It is late.",
        "assistant Wait.<tool_call>clockzone=Q</tool_call>",
        "tool The call failed.no zone",
        "user Go on.",
        "assistant",
    ]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]


def test_client_parses_a_structured_answer(server):
    found = server.anthropic.messages.parse(
        model="llm", messages=HELLO, max_tokens=200, output_format=Weather
    )
    assert isinstance(found.parsed_output, Weather)


def user_block(**block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"max_tokens": None}, 400, "max_tokens must be"),
        ({"model": "claude"}, 404, "there is no model"),
        ({"model": "llama", **user_block(type="text", text="a" * 3000)}, 400, "tokens > 2047 maximum"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "tools[0] has the type"),
        ({"tools": [{"name": "f"}]}, 400, "tools[0].input_schema must be"),
        ({"thinking": {"type": "enabled"}}, 400, "thinking.budget_tokens must be"),
        ({"stop": ["a"]}, 400, "this route calls it 'stop_sequences'"),
        ({"stop_sequences": [""]}, 400, "each entry of stop_sequences must be"),
        ({"messages": [*HELLO, {"role": "assistant", "content": [CALL]}]}, 400, "ends with a tool call"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers is not supported"),
        (user_block(type="document", source={"type": "base64"}), 400, "content[0].source is a PDF"),
        (user_block(type="tool_use"), 400, "messages[0].content[0] is a block of the type 'tool_use'"),
    ],
)
def test_wrong_request_is_refused_in_anthropics_shape(server, change, status, words):
    found, answer = server.post("/v1/messages", SHORT | change | {"stream": True})
    error = validated(ErrorResponse, answer).error
    assert (found, error.type) == (status, "not_found_error" if status == 404 else "invalid_request_error")
    assert words in error.message


def test_key_is_taken_from_either_header_and_errors_outside_the_route_have_the_shape(server):
    with connect_anthropic(server.address, auth_token=API_KEY) as bearer:
        assert bearer.messages.create(**SHORT).usage.output_tokens == 1
    with (
        connect_anthropic(server.address, api_key="wrong") as wrong,
        pytest.raises(anthropic.AuthenticationError) as refused,
    ):
        wrong.messages.create(**SHORT)
    assert validated(ErrorResponse, refused.value.body).error.type == "authentication_error"
    assert (
        validated(ErrorResponse, server.post("/v1/messages/batches", {})[1]).error.type == "not_found_error"
    )


def test_error_in_a_stream_is_an_event_that_the_client_raises(server):
    ask = SHORT | {"max_tokens": 9, "stream": True}
    events = named_events(server.post("/v1/messages", ask | FAILS_AFTER_A_TOKEN)[1])
    assert validated(ErrorResponse, events[-1]).error.type == "invalid_request_error"
    with pytest.raises(anthropic.APIStatusError, match="no token can be chosen"):
        list(server.anthropic.messages.create(**ask, extra_body=FAILS_AFTER_A_TOKEN))


def test_no_key_of_the_client_is_unknown_and_no_odd_value_fails_inside(server):
    changes = [
        change
        for odd in (0.5, "\ud800", [{}], {"type": []})
        for change in (
            *({key: odd} for key in MessageCreateParamsBase.__annotations__),
            *({"tools": [CLOCK | {key: odd}]} for key in (*CLOCK, "type", "strict", "input_examples")),
            *(
                user_block(type=kind, source=odd, content=odd)
                for kind in ("image", "document", "tool_result")
            ),
        )
    ]
    for change in changes:
        status, answer = server.post("/v1/messages", SHORT | change)
        assert status == 200 or (status in (400, 404) and "unknown parameter" not in str(answer)), change
