import pytest

from bulkhead.gateway.tools.reader import CallReader
from bulkhead.gateway.tools.styles import HERMES, LLAMA3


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
]
TEXTS = [
    (HERMES, " a < b,  <tool> </tool_call> <tool_ca"),
    (HERMES, ADD),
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


def read(style, text, size):
    reader, content, arguments = CallReader(style, {"add"}), "", []
    for at in range(0, len(text), size):
        new, deltas = reader.read(text[at : at + size], last=at + size >= len(text))
        content += new
        for delta in deltas:
            if "id" in delta:
                assert (delta["index"], delta["function"]["name"]) == (len(arguments), "add")
                arguments.append("")
            arguments[delta["index"]] += delta["function"]["arguments"]
    return content, arguments, reader.called


@pytest.mark.parametrize(("style", "text", "content", "arguments"), CALLS)
def test_calls_are_found_however_the_text_is_cut(style, text, content, arguments):
    for size in range(1, len(text) + 1):
        assert read(style, text, size) == (content, arguments, True)


@pytest.mark.parametrize(("style", "text"), TEXTS)
def test_what_is_no_call_comes_back_whole(style, text):
    for size in range(1, len(text) + 1):
        assert read(style, text, size) == (text, [], False)


def test_arguments_and_json_answers_are_passed_on_before_they_are_whole():
    reader = CallReader(HERMES, {"add"})
    _, (delta,) = reader.read('<tool_call>{"name": "add", "arguments": {"a": "lo', last=False)
    assert delta["function"]["arguments"] == '{"a": "lo' and not reader.called
    assert CallReader(LLAMA3, {"add"}).read('{"city": "Pa', last=False) == ('{"city": "Pa', [])
