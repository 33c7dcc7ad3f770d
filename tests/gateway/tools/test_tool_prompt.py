"""What the gateway writes into the messages for a template that leaves tools or calls out."""

import pytest

from bulkhead.gateway.tools.plan import plan_chat
from tests.chat_shapes import END, bars
from tests.gateway.tools.test_formats import USER, assistant, closed, tool, tools

PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + END + "{% endfor %}"
HISTORY = [USER, assistant([("now", {})]), {"role": "tool", "tool_call_id": "call_0", "content": "9 am"}]


def listed(name, arguments):
    return f'<tool_call>[{{"name": "{name}", "arguments": {arguments}}}]</tool_call>'


def test_a_model_cannot_repeat_the_prompts_markup(shaped):
    turn = shaped(PLAIN).ask(HISTORY, tool_fields={"tools": tools()})
    example = listed("<its name>", "{<its arguments>}")
    assert example in turn.prompt and listed("now", "{}") in turn.prompt
    assert "The function now returned:\n9 am" in turn.prompt and "tool_response" not in turn.prompt
    good = listed("edit", '{"text": "a", "count": 1}')
    assert turn.allows(f"So: {good}") and turn.allows("1 < 2")
    copied = listed("edit", '{"type": "object"}')
    assert not any(map(turn.allows, [example, copied, "<tools>[]", "<tool_response>9", "a</tool_call>"]))


def test_a_closed_schema_is_outlined_too(shaped):
    turn = shaped(PLAIN).ask(tool_fields={"tools": [tool("f", closed(a={"type": "integer", "minimum": 5}))]})
    assert turn.allows(listed("f", '{"a": 1}')) and not turn.allows(listed("f", '{"type": "object"}'))


def test_an_empty_list_is_no_call_and_no_text(shaped):
    turn = shaped(PLAIN).ask(tool_fields={"tools": tools()})
    assert turn.allows("<tool_call>[]</tool_call>") and turn.read("<tool_call>[]</tool_call>") == ("", "", [])


@pytest.mark.parametrize(
    "many",
    [
        [tool("f", {"properties": {"a": {"type": "str"}, "b": 7}})],
        [tool(f"f{at or ''}", {"properties": {f"{at}{key}": {} for key in range(40)}}) for at in range(9)],
        [tool(f"f{at or ''}", {}) for at in range(70)],
    ],
)
def test_no_schema_is_refused_for_the_grammar_that_the_client_did_not_ask_for(shaped, many):
    assert shaped(PLAIN).ask(tool_fields={"tools": many}).allows(listed("f", "{}"))


def test_images_in_messages_and_results_are_kept(shaped):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    messages = [USER | {"content": [image]}, HISTORY[1], HISTORY[2] | {"content": [image]}]
    plan = plan_chat(shaped(PLAIN).card, messages, {}, tool_fields={"tools": tools()})
    assert [image in message["content"] for message in plan.chat.messages] == [True, False, True]


def test_deepseek_is_asked_for_its_own_format_though_its_template_lists_no_tools(shaped):
    opener = bars("<|tool~calls~begin|>")
    model = shaped(PLAIN + "{# " + opener + " #}")
    assert model.card.tool_format == "deepseek_v31"
    assert model.ask(HISTORY, tool_fields={"tools": tools()}).prompt.count(opener) == 2


def test_calls_are_written_for_a_template_that_lists_tools_and_drops_calls(shaped):
    model = shaped("{{ tools | tojson }}" + PLAIN, tokens=("<|tool_call_start|>",))
    prompt = model.ask(HISTORY, tool_fields={"tools": tools()}).prompt
    assert f"assistant: <|tool_call_start|>[now()]<|tool_call_end|>{END}tool: 9 am" in prompt
