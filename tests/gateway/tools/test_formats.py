"""Each format, from a template of its shape through the grammar and the parser."""

import json
import random
import re
from itertools import islice

import jsonschema
import pytest

from bulkhead.chat_formats.tools import TOOL_FORMATS
from bulkhead.errors import InvalidArgument
from bulkhead.gateway.tools.plan import ReasoningRequest
from bulkhead.gateway.tools.writer import write_calls
from tests.chat_shapes import END, SHAPES

APART = ReasoningRequest(separate=True)
USER = {"role": "user", "content": "Go"}
WORDS = [
    "a",
    "Köln",
    "日本",
    " ",
    "\n",
    '"',
    "'",
    "\\",
    "<b>",
    "</",
    "{",
    "}",
    "]",
    ")",
    ", ",
    "12",
    "true",
    "=",
]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)[:2]}


def closed(**properties):
    return record(**properties) | {"additionalProperties": False}


def tool(name, schema, **more):
    return {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": schema} | more,
    }


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "edit": record(text=STRING, count=INTEGER, force={"type": "boolean"}, scale={"type": "number"}),
    "edit.all": record(
        rows={"type": "array", "items": {"$ref": "#/$defs/row"}},
        unit={"enum": ["m", "mm", "7"]},
        limit={"anyOf": [INTEGER, {"type": "null"}]},
    )
    | {"$defs": {"row": closed(tags={"type": "array", "items": STRING}, id=INTEGER)}},
    "now": record(),
}


def tools(strict=False):
    return [tool(name, schema, strict=strict) for name, schema in SCHEMAS.items()]


def random_value(rng, schema, root, words):
    if "$ref" in schema:
        return random_value(rng, root["$defs"]["row"], root, words)
    if "anyOf" in schema:
        return random_value(rng, rng.choice(schema["anyOf"]), root, words)
    match schema.get("type"):
        case "object":
            keys = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.6]
            return {key: random_value(rng, schema["properties"][key], root, words) for key in keys}
        case "array":
            return [random_value(rng, schema["items"], root, words) for _ in range(rng.randint(0, 2))]
        case "string":
            return "".join(rng.choices(words, k=rng.randint(0, 6)))
    choices = {
        "integer": [0, -7, 12345],
        "number": [0.5, -2, 1e-05],
        "boolean": [True, False],
        "null": [None],
    }
    return rng.choice(schema.get("enum") or choices[schema["type"]])


def random_calls(rng, most, words=WORDS):
    names = rng.choices(list(SCHEMAS), k=rng.randint(1, most))
    return [(name, random_value(rng, SCHEMAS[name], SCHEMAS[name], words)) for name in names]


def assistant(calls, text="", reasoning=None):
    listed = [
        {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for at, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, "reasoning": reasoning} | (
        {"tool_calls": listed} if calls else {}
    )


def rendered(model, message):
    """What the model would write after the generation prompt, to make this message."""
    asked = {"tool_fields": {"tools": tools()}}
    prompt, longer = model.ask([USER], **asked).prompt, model.ask([USER, message], **asked).prompt
    assert longer.startswith(prompt)
    return longer[len(prompt) :].partition(END)[0]


def parsed(said):
    return said._replace(calls=[(name, json.loads(arguments)) for name, arguments in said.calls])


@pytest.fixture(params=SHAPES)
def shape(request):
    return request.param


def format_of(shape):
    return TOOL_FORMATS[shape.split()[0]]


def test_every_format_has_a_shape():
    assert {shape.split()[0] for shape in SHAPES} == TOOL_FORMATS.keys()


@pytest.mark.parametrize("special", [True, False])
def test_what_a_template_renders_is_allowed_and_read_back(shaped, shape, special):
    model, rng, tool_format = shaped(shape, special), random.Random(shape), format_of(shape)
    assert model.card.tool_format == shape.split()[0]
    free, strict, required = (
        model.ask(tool_fields=asked, reasoning=APART)
        for asked in (
            {"tools": tools()},
            {"tools": tools(True)},
            {"tools": tools(), "tool_choice": "required"},
        )
    )
    considered = write_calls(tool_format, [("now", {})])
    for _ in range(12):
        calls = random_calls(rng, 3) if rng.random() < 0.85 else []
        text = rng.choice(["", "Let me <look>."]) if calls and tool_format.anywhere else "1 < 2" * (not calls)
        thoughts = ["Hm.", "a\n\n< b", f"Or {considered} perhaps?"] + [""] * (not SHAPES[shape].opens)
        reasoning = rng.choice(thoughts)
        output = rendered(model, assistant(calls, text, reasoning))
        for turn in (free, strict, required):
            assert parsed(turn.read(output, rng)) == (reasoning, text, calls), output
        fits = tool_format.parallel or len(calls) < 2
        assert strict.allows(output) == fits, output
        assert required.allows(output) == bool(fits and calls and not text), output


def test_grammar_refuses_calls_that_break_the_rules(shaped, shape):
    model = shaped(shape)
    good = ("edit", {"text": "a", "count": 1})
    row = {"tags": [], "id": 1}
    wrong = [
        ("remove", {}),
        ("edit", {"text": "a"}),
        ("edit", {"text": "a", "count": "many"}),
        ("edit", good[1] | {"zoom": 1}),
        ("edit.all", {"rows": [], "unit": "km"}),
        ("edit.all", {"rows": [row | {"id": 0.5}], "unit": "m"}),
    ]
    turn = model.ask(tool_fields={"tools": tools(True), "parallel_tool_calls": False}, reasoning=APART)
    outputs = [rendered(model, assistant(calls, "", "Hm.")) for calls in ([good], [good] * 2, *zip(wrong))]
    assert list(map(turn.allows, outputs)) == [True] + [False] * 7


BOUNDED = closed(
    code={"type": "string", "pattern": r"^[A-Z]\d$|^x/$"},
    day={"type": "string", "format": "date"},
    note={"type": ["string", "null"], "minLength": 1, "maxLength": 3},
    pair={
        "type": "array",
        "items": {"type": "integer", "minimum": 1, "maximum": 9},
        "minItems": 2,
        "maxItems": 3,
    },
    tree={"$ref": "#/$defs/tree"},
) | {"$defs": {"tree": closed(leaf={"const": True}, kind={"enum": ["a", 2]}, left={"$ref": "#/$defs/tree"})}}


def test_whatever_a_strict_grammar_allows_is_read_as_calls_that_fit(shaped, shape):
    model, rng = shaped(shape), random.Random(shape)
    asked = {"tools": [tool("f", BOUNDED, strict=True)], "tool_choice": "required"}
    turn = model.ask(tool_fields=asked, template_kwargs={"enable_thinking": False})
    # A random model may go on calling beyond the limit.
    outputs = list(islice(filter(None, (turn.sample(rng.choice, 1000) for _ in range(30))), 2))
    assert len(outputs) == 2
    for output in outputs:
        said = parsed(turn.read(output, rng))
        assert said.calls and not said.text, output
        for _, arguments in said.calls:
            jsonschema.validate(arguments, BOUNDED, format_checker=jsonschema.FormatChecker())


def test_no_markup_is_text_wherever_the_answer_is_cut_off(shaped, shape):
    model = shaped(shape, special=False)
    calls = [("edit", {"text": "ab", "count": 12}), ("now", {})]
    turn = model.ask(tool_fields={"tools": tools()}, reasoning=APART)
    output = rendered(model, assistant(calls, "", "Hm."))
    whole = turn.read(output).calls
    for end in range(len(output)):
        said = turn.read(output[:end], finish_reason="length")
        assert not said.text and "Hm.".startswith(said.reasoning), output[:end]
        for (name, arguments), full in zip(said.calls, whole, strict=False):
            assert name == full[0] and full[1].startswith(arguments), output[:end]


def test_a_long_string_is_streamed_before_it_ends(shaped, shape):
    model = shaped(shape)
    output = rendered(model, assistant([("edit", {"text": "so far and more"})], "", "Hm."))
    turn = model.ask(tool_fields={"tools": tools()}, reasoning=APART)
    assert turn.read(output.partition(" and more")[0], finish_reason=None).calls == [
        ("edit", '{"text": "so far')
    ]


def test_calls_that_the_gateway_writes_itself_are_read_back(shaped, shape):
    turn = shaped(shape).ask(tool_fields={"tools": tools()}, template_kwargs={"enable_thinking": False})
    calls = random_calls(random.Random(1), 6)
    assert parsed(turn.read(write_calls(format_of(shape), calls))).calls == calls


@pytest.mark.parametrize(
    ("shape", "text", "arguments"),
    [
        ("qwen3_xml", "<tool_call><function=edit><parameter=text>a</parameter></tool_call>", {"text": "a"}),
        (
            "qwen3_xml",
            "<tool_call>\n<function=edit>\n<parameter=x>\n['a', None]\n</parameter>",
            {"x": ["a", None]},
        ),
        ("glm47", "<tool_call>edit\n<arg_key>count</arg_key> <arg_value>NaN</arg_value>", {"count": "NaN"}),
        ("gemma4", '<|tool_call>call:edit{<|"|>text<|"|>: a b, count: None}', {"text": "a b", "count": None}),
        ("lfm2", "<|tool_call_start|>[edit(text='it's \\d\\x41',x=(1,))]", {"text": "it's \\dA", "x": [1]}),
        ("openai", "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{}<|call|>", {}),
    ],
)
def test_a_model_may_depart_from_its_template(shaped, shape, text, arguments):
    turn = shaped(shape).ask(tool_fields={"tools": tools()}, template_kwargs={"enable_thinking": False})
    assert parsed(turn.read(text, random.Random(0))) == ("", "", [("edit", arguments)])


@pytest.mark.parametrize(
    ("shape", "text"),
    [
        ("qwen3_xml", "</think><tool_call>\n<function=now>\n</function>\n</tool_call>\n"),
        (
            "minimax_m2",
            '</think>\n\n\n<minimax:tool_call>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
        ),
        ("mistral_v3", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]'),
    ],
)
def test_grammar_allows_the_blanks_that_some_templates_put_around_calls(shaped, shape, text):
    turn = shaped(shape).ask(tool_fields={"tools": tools(), "tool_choice": "required"}, reasoning=APART)
    assert turn.allows(text) and turn.read(text) == ("", "", [("now", "{}")])


def test_harmony_may_say_something_before_a_call(shaped):
    text = (
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.now"
    )
    said = shaped("openai").ask(tool_fields={"tools": tools()}).read(text + "<|message|>{}", random.Random(0))
    assert said == ("", "Wait.", [("now", "{}")])


@pytest.mark.parametrize("shape", ["qwen3_xml", "gemma4"])
@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"format": "uuid1", "pattern": "(?!0)"}, "keyword 'pattern'"),
        ({"uniqueItems": True}, "'uniqueItems'"),
    ],
)
def test_what_cannot_be_enforced_outside_json_is_refused_only_if_strict(shaped, shape, part, problem):
    model = shaped(shape)
    asked = {"tools": [tool("f", record(a=part))], "tool_choice": "required"}
    assert model.ask(tool_fields=asked).allows(write_calls(format_of(shape), [("f", {"a": 1})]))
    with pytest.raises(InvalidArgument, match=f"the field 'a' of the function 'f' has .*{problem}"):
        model.ask(tool_fields={"tools": [tool("f", record(a=part), strict=True)]})


@pytest.mark.parametrize(("shape", "ids"), [("mistral ids", r"\w{9}"), ("kimi_k2", r"functions\.now:[01]")])
def test_ids_of_earlier_calls_get_the_form_that_the_template_needs(shaped, shape, ids):
    turn = [assistant([("now", {})]), {"role": "tool", "tool_call_id": "call_0", "content": "9"}]
    prompt = shaped(shape).ask([USER, *turn, *turn]).prompt
    answered = re.findall(f"tool ({ids}):9", prompt)
    assert len(answered) == 2 and all(prompt.count(each) >= 2 for each in answered) and "call_0" not in prompt
