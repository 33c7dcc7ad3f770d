"""`/v1/responses` through the official client. The models are random, so some tests force their output."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from tests.checkpoints import EOS
from tests.gateway.helpers import API_KEY, FAILS_AFTER_A_TOKEN, HELLO, MARKERS, forced, hermes_call
from tests.gateway.strict import named_events, validated

CLOCK = {"type": "function", "name": "clock", "parameters": {"type": "object"}, "strict": False}
SHORT = {"model": "llm", "input": "Hello", "max_output_tokens": 1}


def respond(server, **ask):
    """The response, which a stream must add up to, with every event in its place."""
    ask = {"model": "llm", "input": "Hello", "seed": 1, "max_output_tokens": 300} | ask
    status, whole = server.post("/v1/responses", ask)
    assert status == 200, whole
    events = named_events(server.post("/v1/responses", ask | {"stream": True})[1])
    events = [validated(ResponseStreamEvent, event) for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    whole, streamed = validated(Response, whole), events[-1].response
    assert [each.type for each in (*events[:2], events[-1])] == [
        f"response.{name}" for name in ("created", "in_progress", whole.status)
    ]
    assert list(map(said, streamed.output)) == list(map(said, whole.output))
    for index, item in enumerate(streamed.output):
        added, *inner, done = [event for event in events if getattr(event, "output_index", None) == index]
        assert (added.type, added.item.id, done.item) == ("response.output_item.added", item.id, item)
        assert {event.item_id for event in inner} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in inner) == said(item)[-1]
    return whole


def said(item):
    if item.type in ("message", "reasoning"):
        return item.type, item.content[0].text
    return item.name, item.arguments if item.type == "function_call" else item.input


def test_answer_is_that_of_the_same_chat(server, client):
    messages = [{"role": "system", "content": "Be brief.\nBe kind."}, *HELLO]
    extra = {"ignore_eos": True, "cache_salt": "responses"}
    chat = client.chat.completions.create(
        model="llm", messages=messages, seed=1, max_tokens=20, extra_body=extra
    )
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}, *HELLO]
    found = respond(server, instructions="Be brief.", input=items, max_output_tokens=20, **extra)
    assert found.output_text == chat.choices[0].message.content
    assert (found.status, found.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (found.usage.input_tokens, found.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    assert found.usage.input_tokens_details.cached_tokens == (chat.usage.prompt_tokens - 1) // 16 * 16 > 0


def test_text_and_parallel_calls_are_items_in_their_order(server):
    text = f"Wait.\n{hermes_call('clock', zone='É')}\n{hermes_call('clock', zone='Z')}"
    found = respond(server, model="hermes", tools=[CLOCK], **forced(text))
    assert list(map(said, found.output)) == [
        ("message", "Wait."),
        ("clock", '{"zone": "É"}'),
        ("clock", '{"zone": "Z"}'),
    ]
    assert found.status == "completed" and found.output[1].call_id != found.output[2].call_id


def test_model_that_says_nothing_still_gives_a_message(server):
    assert list(map(said, respond(server, logit_bias={EOS: 100}).output)) == [("message", "")]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "bell"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "bell"}]},
    ],
)
def test_tool_choice_forces_its_function(server, choice):
    bell = CLOCK | {"name": "bell", "parameters": None}
    found = respond(server, tools=[CLOCK, bell], tool_choice=choice, logit_bias={EOS: 100})
    assert list(map(said, found.output)) == [("bell", "{}")]


def test_request_in_codexs_form_gets_custom_and_namespaced_calls_and_takes_them_back(server):
    patch = {"type": "custom", "name": "apply_patch", "description": "Edits."}
    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    ask = {
        "model": "hermes",
        "instructions": "You write code.",
        "tools": [patch, {"type": "namespace", "name": "time", "description": "", "tools": [CLOCK]}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "xhigh", "summary": "auto"},
        "text": {"verbosity": "low"},
        "prompt_cache_key": "thread",
        "client_metadata": {"installation": "1"},
    }
    text = f"{hermes_call('apply_patch', input='+ a é')}\n{hermes_call('time.clock')}"
    edit, clock = respond(server, **ask, **forced(text)).output
    assert (edit.type, edit.input, clock.namespace, clock.name) == (
        "custom_tool_call",
        "+ a é",
        "time",
        "clock",
    )

    items = [*HELLO, edit.to_dict(), clock.to_dict()]
    items += [{"type": "custom_tool_call_output", "call_id": edit.call_id, "output": "done"}]
    noon = [{"type": "input_text", "text": "noon"}]
    items += [{"type": "function_call_output", "call_id": clock.call_id, "output": noon}]
    prompt = server.prompt_of("/v1/responses", ask | {"input": items})
    assert prompt.count("<|start|>assistant") == 2
    for part in ("input=+ a é", "<tool_call>time.clock", "tool done", "tool noon", r"start: \"x\""):
        assert part in prompt


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]
    hourly: bool


def test_clients_helpers_parse_a_structured_answer(client):
    ask = {"model": "llm", "input": "Hello", "text_format": Weather, "temperature": 0}
    with client.responses.stream(**ask) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Weather) and streamed == client.responses.parse(**ask).output_parsed


def test_logprobs_spell_the_text(server):
    found = respond(server, include=["message.output_text.logprobs"], top_logprobs=2, **forced("né"))
    scores = found.output[0].content[0].logprobs
    assert bytes(byte for score in scores for byte in score.bytes).startswith("né".encode())
    assert {len(score.top_logprobs) for score in scores} == {2}


def test_error_in_a_stream_is_a_failed_response_that_the_client_raises(server, client):
    ask = {"model": "llm", "input": "Hello", "stream": True}
    *_, failed, error = named_events(server.post("/v1/responses", ask | FAILS_AFTER_A_TOKEN)[1])
    assert validated(ResponseStreamEvent, failed).response.error.code == "invalid_prompt"
    assert validated(ResponseStreamEvent, error, "error").code == "invalid_arg"
    with pytest.raises(openai.APIError, match="no token can be chosen"):
        list(client.responses.create(**ask, extra_body=FAILS_AFTER_A_TOKEN))


def test_long_prompt_is_an_event_for_codex_and_a_status_for_others(server, client):
    ask, events = {"model": "llama", "input": "a" * 3000}, []
    assert server.post("/v1/responses", ask | {"stream": True})[0] == 400
    with (
        pytest.raises(openai.APIError, match="prompt is too long"),
        client.responses.stream(**ask, extra_headers={"originator": "codex_cli_rs"}) as stream,
    ):
        events.extend(stream)
    assert [event.type for event in events] == ["response.created", "response.failed"]
    assert events[1].response.error.code == "context_length_exceeded"


def user_part(**part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing, so send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0] refers to an earlier item"),
        ({"tools": [CLOCK, {"type": "web_search"}]}, "tools[1] has the type 'web_search', and hosted"),
        ({"tool_choice": {"type": "file_search"}}, "hosted"),
        ({"background": True}, "background is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"input": None}, "input must be"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id must be"),
        (user_part(type="input_file", file_id="f"), "input[0].content[0] has the type 'input_file'"),
        (user_part(type="input_image", file_id="f"), "send a data URL"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "str"}}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"max_tokens": 5}, "this route calls it 'max_output_tokens'"),
        ({"reasoning_effort": "low"}, "this route calls it 'reasoning.effort'"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            "tools[0] has a chat completion's form",
        ),
        ({"tools": [CLOCK | {"parameters": 3}]}, "tools[0].parameters must be"),
    ],
)
def test_wrong_request_is_400_and_names_its_cause(server, change, words):
    status, answer = server.post("/v1/responses", SHORT | change | {"stream": True})
    assert status == 400 and words in answer["error"]["message"]


def test_no_key_of_the_client_is_unknown_and_no_odd_value_fails_inside(server):
    for key in response_create_params.ResponseCreateParamsBase.__annotations__:
        for odd in (0.5, "\ud800", [{}], {"type": []}):
            status, answer = server.post("/v1/responses", SHORT | {key: odd})
            assert status in (200, 400, 404) and (answer["error"] or {}).get("code") != "unknown_parameter", (
                key
            )
    for item in ({"type": "reasoning"}, {"type": "function_call", "call_id": "c", "name": "f"}, HELLO[0]):
        for key in ("type", "content", "summary", "arguments", "namespace", "role"):
            for odd in (0.5, "\ud800", [{}], {"type": []}):
                assert server.post("/v1/responses", SHORT | {"input": [item | {key: odd}]})[0] in (200, 400)


@pytest.mark.parametrize("streamed", [False, True])
def test_agents_sdk_calls_a_tool_and_answers_in_a_second_turn(server, streamed, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Köln"]) -> str:
        """Tells the weather."""
        asked.append(city)
        return "Rain"

    # The SDK requires a call only until there has been one.
    bias = {EOS: 100} | dict.fromkeys(MARKERS.values(), -100)
    settings = agents.ModelSettings(tool_choice="required", extra_body={"seed": 1, "logit_bias": bias})
    agent = agents.Agent(
        "Forecaster", tools=[weather], model="hermes", model_settings=settings, output_type=Weather
    )

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"http://{server.address}/v1", api_key=API_KEY, http_client=direct
        ) as client:
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, "Is it wet?", run_config=config)
            result = agents.Runner.run_streamed(agent, "Is it wet?", run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(run())
    call, output, _ = result.to_input_list()[1:]
    assert [json.loads(call["arguments"])["city"]] == asked and output["output"] == "Rain"
    assert isinstance(result.final_output, Weather)
    assert [each.response_id[:5] for each in result.raw_responses] == ["resp_"] * 2
