"""What each grammar lets a model write, as the engine's own matcher sees it."""

import pytest
from llguidance import LLMatcher, LLTokenizer

from bulkhead.engine.constraints.translation import translate
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway.tools.grammar import for_calls
from bulkhead.gateway.tools.offer import read_offer
from bulkhead.gateway.tools.styles import HERMES, LLAMA3, style_for

SCHEMA = {"properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"], "$defs": {"n": {"type": "integer"}}}


def grammar(style, answer=None, strict=False, schema=SCHEMA, **body):
    tools = [
        {"function": {"name": "add", "parameters": schema, "strict": strict}},
        {"function": {"name": "nop"}},
    ]
    return for_calls(read_offer({"tools": tools, **body}), style, answer)


def allows(source, text):
    matcher = LLMatcher(LLTokenizer("byte"), translate("grammar", source), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def hermes(name="add", arguments='{"a": 1}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(arguments='{"a": 1}'):
    return f'{{"name": "add", "parameters": {arguments}}}'


TWO, BAD = f"{hermes()}\n{hermes('nop', '{}')}", hermes(arguments='{"a": "1"}')
NAMED = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    ("style", "options", "allowed", "barred"),
    [
        (HERMES, {"tool_choice": "required"}, [hermes(), TWO], ["Hi", "", BAD, hermes("nop"), hermes("x")]),
        (HERMES, {"tool_choice": "required", "parallel_tool_calls": False}, [hermes()], [TWO]),
        (HERMES, {"tool_choice": NAMED}, [hermes()], [hermes("nop", "{}"), f"{hermes()}\n{hermes()}"]),
        (HERMES, {"tool_choice": NAMED}, [], [hermes(arguments='{"a": 1, "invented": 2}')]),
        (HERMES, {"strict": True}, ["Hi <b>\n", f"Hi\n{TWO}", hermes()], [BAD, f"Hi {BAD}"]),
        (HERMES, {"parallel_tool_calls": False}, ["Hi", BAD], [TWO]),
        (HERMES, {"answer": {"type": "array"}}, ["[1, 2]", TWO], ["Hi", "{}"]),
        (LLAMA3, {"tool_choice": "required"}, [llama()], ["Hi", llama("{}"), hermes()]),
        (LLAMA3, {"strict": True}, [llama(), "Hi {\n"], [llama("{}"), f" {llama('{}')}"]),
    ],
)
def test_grammar_allows_what_the_request_does(style, options, allowed, barred):
    source = grammar(style, **options)
    assert [text for text in allowed + barred if allows(source, text)] == allowed


def test_plain_automatic_choice_leaves_the_model_free():
    assert grammar(HERMES) is grammar(LLAMA3) is None


def test_keyword_that_cannot_be_enforced_is_refused_only_if_strict():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert allows(grammar(HERMES, schema=schema, tool_choice="required"), hermes(arguments='{"a": [1]}'))
    with pytest.raises(InvalidArgument, match="uniqueItems"):
        allows(grammar(HERMES, schema=schema, strict=True), "")


def test_unknown_format_can_be_forced_but_not_left_to_choose():
    assert style_for("other", required=True) is HERMES
    with pytest.raises(Unsupported, match="set tool_choice to required"):
        style_for("other", required=False)
