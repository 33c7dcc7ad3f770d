import pytest

from bulkhead.chat_formats.reasoning import THINK
from bulkhead.chat_formats.tools import PROMPTED, TOOL_FORMATS
from bulkhead.gateway.tools.definitions import Function
from bulkhead.gateway.tools.parser import Markup, OutputParser
from tests.chat_shapes import join

HERMES, LLAMA3 = TOOL_FORMATS["hermes"], TOOL_FORMATS["llama3"]


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


ADD = '{"name": "add", "arguments": {"a": 1}}'
AWKWARD = r'{"s": "} </tool_call> \" \\", "deep": [{"é": {}}]}'
CALLS = [
    (HERMES, tagged(ADD), "", ['{"a": 1}']),
    (HERMES, f"I will add.\n{tagged(ADD)}\n{tagged(ADD)}\n", "I will add.", ['{"a": 1}'] * 2),
    (HERMES, f"a <<tool_call>{ADD}</tool_call> done", "a < done", ['{"a": 1}']),
    (HERMES, tagged(f'{{"name": "add", "arguments": {AWKWARD}}}'), "", [AWKWARD]),
    (HERMES, tagged('{"arguments": {"a":1}, "name": "add"}'), "", ['{"a": 1}']),
    (HERMES, tagged('{"name": "add"}'), "", ["{}"]),
    (HERMES, tagged(r'{"name": "add", "arguments": "{\"a\": 1}"}'), "", ['{"a": 1}']),
    (HERMES, tagged(ADD[:-1]), "", ['{"a": 1}']),
    (HERMES, tagged(ADD)[:-4], "", ['{"a": 1}']),
    (HERMES, f"<tool_call>{ADD}", "", ['{"a": 1}']),
    (LLAMA3, ' {"name": "add", "parameters": {"a": 1}}', "", ['{"a": 1}']),
    (LLAMA3, '<|python_tag|>{"type": "function", "name": "add", "parameters": {}}', "", ["{}"]),
    (LLAMA3, f"{ADD}; {ADD}", "", ['{"a": 1}'] * 2),
    (PROMPTED, f"<tool_call>[\n{ADD},\n{ADD}\n]</tool_call>", "", ['{"a": 1}'] * 2),
    (PROMPTED, f"So:\n{tagged(ADD)}\n{tagged(ADD)}", "So:", ['{"a": 1}'] * 2),
    (HERMES, f"<think>{tagged(ADD)}</think>\n{tagged(ADD)}", f"<think>{tagged(ADD)}</think>", ['{"a": 1}']),
]
TEXTS = [
    (HERMES, " a < b,  <tool> </tool_call> <tool_ca"),
    (HERMES, ADD),
    (HERMES, f"\n<think>Or {tagged(ADD)}?</think>\n\nNo. "),
    (HERMES, f"<think>Or {tagged(ADD)} </thi"),
    (HERMES, tagged("add(1)")),
    (HERMES, tagged(ADD.replace("add", "remove_all"))),
    (HERMES, tagged('{"name": "add" "arguments"')),
    (HERMES, '<tool_call>{"name": "ad'),
    (HERMES, " \n"),
    (LLAMA3, f"Write {ADD} for that."),
    (LLAMA3, '{"name": "add"}'),
    (LLAMA3, '{"name": "Ann", "parameters": {}}'),
    (LLAMA3, '{"city": "Paris"} '),
]


def parser_for(tool_format):
    return OutputParser(Markup(THINK, False, tool_format, {"add": Function({}, strict=False)}))


def read(tool_format, text, size, truncated=False):
    parser, pieces = parser_for(tool_format), []
    for at in range(0, len(text), size):
        reason = None if at + size < len(text) else "length" if truncated else "stop"
        pieces += parser.read(text[at : at + size], reason)
    said = join(pieces)
    assert all(name == "add" for name, _ in said.calls)
    return said.text, [arguments for _, arguments in said.calls], parser.called


@pytest.mark.parametrize(("tool_format", "text", "content", "arguments"), CALLS)
def test_calls_are_found_however_the_text_is_cut(tool_format, text, content, arguments):
    for size in range(1, len(text) + 1):
        assert read(tool_format, text, size) == (content, arguments, True)


@pytest.mark.parametrize(("tool_format", "text"), TEXTS)
def test_what_is_no_call_comes_back_whole(tool_format, text):
    for size in range(1, len(text) + 1):
        assert read(tool_format, text, size) == (text, [], False)


@pytest.mark.parametrize(
    ("tool_format", "content_before", "calls"),
    [
        (HERMES, "", f"{tagged(ADD)}\n{tagged(ADD)}"),
        (HERMES, "Wait.", f"{tagged(ADD)}\n{tagged(ADD)}"),
        (HERMES, "", tagged('{"arguments": {"a": 1}, "name": "add"}') * 2),
        (LLAMA3, "", f"{ADD}; {ADD}"),
        (LLAMA3, "", '{"type": "function", "name": "add", "parameters": {"a": 1}}'),
        (LLAMA3, "", f"<|python_tag|>{ADD}"),
    ],
)
def test_no_markup_is_content_wherever_the_text_is_cut_off(tool_format, content_before, calls):
    for end in range(1, len(calls) + 1):
        for size in (1, 7, 1000):
            content, arguments, _ = read(tool_format, content_before + calls[:end], size, truncated=True)
            assert content == content_before and all(map('{"a": 1}'.startswith, arguments)), calls[:end]


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (HERMES, "a < b "),
        (HERMES, '{"name": "ad'),
        (LLAMA3, '{"name": "An'),
        (LLAMA3, '{"name": "add", "age"'),
    ],
)
def test_an_answer_that_is_cut_off_stays_whole(tool_format, text):
    assert read(tool_format, text, 1, truncated=True) == (text, [], False)


def test_arguments_and_json_answers_are_passed_on_before_they_are_whole():
    parser = parser_for(HERMES)
    said = join(parser.read('<tool_call>{"name": "add", "arguments": {"a": "lo', None))
    assert said.calls == [("add", '{"a": "lo')] and not parser.called
    assert join(parser_for(LLAMA3).read('{"city": "Pa', None)).text == '{"city": "Pa'
