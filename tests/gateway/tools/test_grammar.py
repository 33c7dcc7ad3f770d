"""What each grammar lets a model write, as the engine's own matcher sees it."""

import itertools
import re

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from bulkhead.chat_formats.reasoning import THINK
from bulkhead.chat_formats.tools import TOOL_FORMATS
from bulkhead.client.cards import ModelCard
from bulkhead.engine.structured_output.translation import translate
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.gateway.fields import label_schema
from bulkhead.gateway.tools.definitions import read_tools
from bulkhead.gateway.tools.grammar import tool_call_grammar
from bulkhead.gateway.tools.plan import plan_chat

HERMES, LLAMA3 = TOOL_FORMATS["hermes"], TOOL_FORMATS["llama3"]
SCHEMA = {"properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"], "$defs": {"n": {"type": "integer"}}}
MARKERS = {"<tool_call>": 257, "</tool_call>": 258, "<|python_tag|>": 259}


class ByteVocabulary:
    """A token for each byte, an end token, and each marker as a special token."""

    bos_token_id, eos_token_id, special_token_ids = None, 256, range(256, 260)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>", *map(str.encode, MARKERS))

    def __call__(self, text):
        return list(text)


TOKENIZER = LLTokenizer(TokenizerWrapper(ByteVocabulary()))


def grammar(tool_format, answer=None, strict=False, schema=SCHEMA, special=(), **body):
    tools = [
        {"function": {"name": "add", "parameters": schema, "strict": strict}},
        {"function": {"name": "nop"}},
    ]
    return tool_call_grammar(
        read_tools({"tools": tools, **body}),
        tool_format,
        THINK,
        answer,
        {marker: MARKERS[marker] for marker in special},
    )


def allows(source, text, as_tokens=()):
    tokens = []
    for part in re.split(f"({'|'.join(map(re.escape, MARKERS))})", text):
        tokens += [MARKERS[part]] if part in as_tokens else part.encode()
    matcher = LLMatcher(TOKENIZER, translate("grammar", source), log_level=0)
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def hermes(name="add", arguments='{"a": 1}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(arguments='{"a": 1}'):
    return f'{{"name": "add", "parameters": {arguments}}}'


TWO, BAD = f"{hermes()}\n{hermes('nop', '{}')}", hermes(arguments='{"a": "1"}')
NAMED = {"type": "function", "function": {"name": "add"}}


@pytest.mark.parametrize(
    ("tool_format", "options", "allowed", "forbidden"),
    [
        (HERMES, {"tool_choice": "required"}, [hermes(), TWO], ["Hi", "", BAD, hermes("nop"), hermes("x")]),
        (HERMES, {"tool_choice": "required", "parallel_tool_calls": False}, [hermes()], [TWO]),
        (HERMES, {"tool_choice": NAMED}, [hermes()], [hermes("nop", "{}"), f"{hermes()}\n{hermes()}"]),
        (HERMES, {"tool_choice": NAMED}, [], [hermes(arguments='{"a": 1, "invented": 2}')]),
        (HERMES, {"strict": True}, ["Hi <b>\n", f"Hi\n{TWO}", hermes()], [BAD, f"Hi {BAD}"]),
        (HERMES, {"parallel_tool_calls": False}, ["Hi", BAD], [TWO]),
        (
            HERMES,
            {"answer": label_schema({"type": "array"}, "the answer", True)},
            ["[1, 2]", TWO],
            ["Hi", "{}"],
        ),
        (LLAMA3, {"tool_choice": "required"}, [llama()], ["Hi", llama("{}"), hermes()]),
        (LLAMA3, {"strict": True}, [llama(), "Hi {\n"], [llama("{}"), f" {llama('{}')}"]),
        (LLAMA3, {"tool_choice": "required"}, [f"<|python_tag|>{llama()}"], ["<|python_tag|>Hi"]),
        (LLAMA3, {"strict": True}, [f"<|python_tag|>{llama()}", "<b>"], [f"<|python_tag|>{llama('{}')}"]),
    ],
)
def test_grammar_allows_what_the_request_does(tool_format, options, allowed, forbidden):
    """Whichever markers are special tokens, and whether the model writes those or spells them."""
    for special in itertools.chain(*(itertools.combinations(MARKERS, count) for count in range(4))):
        source = grammar(tool_format, special=special, **options)
        for as_tokens in {(), special}:
            assert [text for text in allowed + forbidden if allows(source, text, as_tokens)] == allowed


def plan(tool_format, **body):
    asked = {"tools": [{"function": {"name": "add"}}, {"function": {"name": "nop"}}], **body}
    card = ModelCard("ready", tool_format=tool_format)
    return plan_chat(card, [{"role": "user", "content": "Go"}], {}, tool_fields=asked)


def test_plain_automatic_choice_leaves_the_model_free():
    assert plan("hermes").sampling == plan("llama3").sampling == {}


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_limit_the_calls_and_not_what_the_model_is_shown(mode):
    limited = plan("hermes", tool_choice=allowed_tools(mode, "nop"))
    source = limited.sampling["structured_outputs"]["grammar"]
    texts = (hermes("nop", "{}"), hermes("add", "{}"), "Hi")
    assert [allows(source, text) for text in texts] == [True, False, mode == "auto"]
    assert len(limited.chat.tools) == 2


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        (allowed_tools("auto", "sub"), r"tools\[0\] names 'sub', which is not among tools"),
        (allowed_tools("required"), "lists no tools"),
        (allowed_tools("some", "add"), "allowed_tools.mode"),
        ({"type": "allowed_tools"}, "must be an object"),
    ],
)
def test_wrong_allowed_tools_are_refused(choice, reason):
    with pytest.raises(InvalidArgument, match=reason):
        plan("hermes", tool_choice=choice)


@pytest.mark.parametrize(
    ("part", "fits", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "[1]", "uniqueItems"),
        ({"type": "string", "pattern": "^(?=.*1).+$"}, '"1"', "pattern"),
        ({"type": "string", "pattern": r"(a)\1"}, '"aa"', "pattern"),
        ({"type": "object", "patternProperties": {"^(?!_)": {}}}, '{"b": 1}', "patternProperties"),
    ],
)
def test_keyword_that_cannot_be_enforced_is_refused_only_if_strict(part, fits, keyword):
    schema = {"properties": {"a": part, "pattern": {"type": "null"}}}
    source = grammar(HERMES, schema=schema, tool_choice="required")
    assert allows(source, hermes(arguments=f'{{"a": {fits}, "pattern": null}}'))
    assert not allows(source, hermes(arguments='{"a": 1}'))
    with pytest.raises(
        InvalidArgument, match=f"the field 'a' of the function 'add' has the keyword '{keyword}'"
    ):
        allows(grammar(HERMES, schema=schema, strict=True), "")


def test_schemas_too_large_for_a_grammar_are_refused_as_tools():
    with pytest.raises(InvalidArgument, match="send fewer tools"):
        grammar(HERMES, schema={"properties": {"a": {"const": "a" * 300_000}}}, strict=True)


def test_unknown_format_can_be_forced_but_not_left_to_choose():
    source = plan("other", tool_choice="required").sampling["structured_outputs"]["grammar"]
    assert allows(source, hermes("nop", "{}"))
    with pytest.raises(Unsupported, match="set tool_choice to required"):
        plan("other")
