"""Tool calls through the official client. The models are random, so some tests force their output."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.checkpoints import EOS
from tests.gateway.helpers import HELLO, MARKERS


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]
    hourly: bool


WEATHER = openai.pydantic_function_tool(Weather, name="weather")
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Tells the time."}}
MODELS = ["llm", "hermes", "llama"]


def forced_output(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


def streamed_and_not(client, **ask):
    """The content, the calls and the finish reason, which must not depend on streaming."""
    ask = {"messages": HELLO, "seed": 1, "max_tokens": 400} | ask
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ask, stream=True):
        state.handle_chunk(chunk)
    found = []
    for answer in (client.chat.completions.create(**ask), state.current_completion_snapshot):
        (choice,) = answer.choices
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls) and all(c.type == "function" for c in calls)
        said = [(call.function.name, call.function.arguments) for call in calls]
        found.append((choice.message.content, said, choice.finish_reason))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize("model", MODELS)
def test_named_function_is_called_with_arguments_that_fit(client, model):
    choice = {"type": "function", "function": {"name": "weather"}}
    content, [(name, arguments)], reason = streamed_and_not(
        client, model=model, tools=[CLOCK, WEATHER], tool_choice=choice
    )
    assert (content, name, reason) == (None, "weather", "tool_calls")
    Weather.model_validate_json(arguments, strict=True)


@pytest.mark.parametrize("model", MODELS)
def test_required_call_comes_even_from_a_model_that_wants_to_stop(client, model):
    found = streamed_and_not(
        client, model=model, tools=[CLOCK], tool_choice="required", logit_bias={EOS: 100, ord("]") - 33: 100}
    )
    assert found == (None, [("clock", "{}")], "tool_calls")


def test_call_that_is_cut_short_finishes_with_length(client):
    found = streamed_and_not(client, model="llm", tools=[WEATHER], tool_choice="required", max_tokens=48)
    assert found == (None, [("weather", '{"c')], "length")


@pytest.mark.parametrize("model", ["hermes", "llama"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_strict_call_is_made_with_markers_that_are_special_tokens(client, model, choice):
    """The model wants the markers' tokens and cannot spell them. vLLM's default must not hide them."""
    bias = dict.fromkeys(MARKERS.values(), 100) | {ord("<") - 33: -100}
    ask = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False, "logit_bias": bias}
    content, [(name, arguments)], reason = streamed_and_not(
        client, model=model, **ask, extra_body={"skip_special_tokens": True}
    )
    assert (content, name, reason) == (None, "weather", "tool_calls")
    Weather.model_validate_json(arguments, strict=True)


def test_special_tokens_stay_out_of_the_content_if_no_needed_marker_is_one(client):
    found = streamed_and_not(client, model="llama", tools=[CLOCK], logit_bias={256: 100}, max_tokens=3)
    assert found == ("", [], "length")


@pytest.mark.parametrize("cut", [{"max_tokens": 66}, {"max_tokens": 84}, {"stop": 'call>\n<tool_call>\n{"'}])
def test_second_call_that_is_cut_short_leaves_no_markup(client, cut):
    spelled = dict.fromkeys((EOS, *MARKERS.values()), -100)
    ask = {"model": "hermes", "tools": [CLOCK], "tool_choice": "required", "logit_bias": spelled}
    assert streamed_and_not(client, **ask, **cut)[:2] == (None, [("clock", "{}")])


def test_first_call_that_a_stop_string_cuts_short_leaves_no_markup(client):
    found = streamed_and_not(client, model="llm", tools=[CLOCK], tool_choice="required", stop="clock")
    assert found == ("", [], "stop")


@pytest.mark.parametrize("model", ["llm", "hermes"])
def test_tool_loop_goes_on_with_the_gateways_own_messages(client, model):
    ask = {"model": model, "tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    ask |= {"logit_bias": {token: -100 for token in MARKERS.values() if model == "hermes"}}
    messages = list(HELLO)
    for max_tokens, reason in ((200, "tool_calls"), (48, "length"), (200, "tool_calls")):
        (choice,) = client.chat.completions.create(**ask, messages=messages, max_tokens=max_tokens).choices
        assert (choice.message.content, choice.finish_reason) == (None, reason)
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Rain"}
        messages += [choice.message, result]


class Tagged(pydantic.BaseModel):
    id: pydantic.UUID4
    tags: set[Literal["a", "b"]] = pydantic.Field(max_length=2)


@pytest.mark.parametrize("stream", [False, True])
def test_strict_error_names_the_clients_key_the_field_and_the_remedy(client, stream):
    tool = openai.pydantic_function_tool(Tagged)
    shape = {"name": "n", "schema": tool["function"]["parameters"], "strict": True}
    for ask, start in [
        ({"tools": [CLOCK, tool]}, "tools cannot be used: the field 'tags' of the function 'Tagged'"),
        (
            {"response_format": {"type": "json_schema", "json_schema": shape}},
            "response_format cannot be used: the field 'tags' of the answer",
        ),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(model="llm", messages=HELLO, stream=stream, **ask)
        assert refused.value.body["message"] == start + (
            " has the keyword 'uniqueItems', which cannot be enforced;"
            " use a list in place of a set, or set strict to false"
        )


def test_schema_that_is_not_strict_is_served_with_what_can_be_enforced(client):
    schema = Tagged.model_json_schema() | {"additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    Tagged.model_validate_json(streamed_and_not(client, model="llm", response_format=shape)[0])


def test_look_ahead_in_a_tool_that_is_not_strict_is_ignored(client):
    schema = {
        "properties": {"pin": {"type": "string", "pattern": "^(?!0)", "maxLength": 2}},
        "required": ["pin"],
    }
    tool = {"type": "function", "function": {"name": "unlock", "parameters": schema}}
    _, [(_, arguments)], _ = streamed_and_not(client, model="llama", tools=[tool], tool_choice="required")
    assert len(json.loads(arguments)["pin"]) <= 2


@pytest.mark.parametrize("model", ["llm", "hermes"])
def test_hermes_calls_are_found_after_text(client, model):
    call = '<tool_call>\n{"name": "clock", "arguments": {"zone": "%s"}}\n</tool_call>'
    found = streamed_and_not(
        client, model=model, tools=[CLOCK], **forced_output(f"Wait.\n{call % 'É'}\n{call % 'Z'}")
    )
    assert found == ("Wait.", [("clock", '{"zone": "É"}'), ("clock", '{"zone": "Z"}')], "tool_calls")


def test_llama_call_is_found_unless_tool_choice_is_none(client):
    call = '{"name": "clock", "parameters": {"zone": "Z"}}'
    ask = {"model": "llama", "tools": [CLOCK], **forced_output(call)}
    assert streamed_and_not(client, **ask) == (None, [("clock", '{"zone": "Z"}')], "tool_calls")
    assert streamed_and_not(client, **ask, tool_choice="none") == (call, [], "stop")


@pytest.mark.parametrize("model", MODELS)
def test_plain_answer_stays_text(client, model):
    assert streamed_and_not(client, model=model, tools=[CLOCK], **forced_output("1 < 2")) == (
        "1 < 2",
        [],
        "stop",
    )


def test_response_format_holds_beside_tools(client):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [7]}}}
    forbid_opener = {ord("<") - 33: -100, MARKERS["<tool_call>"]: -100}
    content, calls, _ = streamed_and_not(
        client, model="hermes", tools=[WEATHER], response_format=shape, logit_bias=forbid_opener
    )
    assert (json.loads(content), calls) == ([7], [])


@pytest.mark.parametrize("model", ["llm", "hermes"])
def test_tools_calls_and_results_reach_the_model_whatever_its_template(client, model):
    """A token is a byte here, so the prompt's length tells what is in it."""

    def prompt_tokens(description="", zone="", result=""):
        tool = {"type": "function", "function": {"name": "clock", "description": description}}
        function = {"name": "clock", "arguments": json.dumps({"zone": zone})}
        turns = [
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "c", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "c", "content": result},
        ]
        answer = client.chat.completions.create(
            model=model, messages=HELLO + turns, tools=[tool], max_tokens=1
        )
        return answer.usage.prompt_tokens

    assert prompt_tokens("a", "bb", "cccc") == prompt_tokens() + 7
