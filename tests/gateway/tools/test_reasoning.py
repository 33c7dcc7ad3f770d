"""Reasoning, from a request through the template and the engine's masks, and back through the parser."""

import random

import pytest
import tokenizers

from bulkhead.chat_formats.reasoning import THINK
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.structured_output.reasoning import ReasoningTokens
from bulkhead.gateway.fields import label_schema
from bulkhead.gateway.tools.plan import ReasoningRequest
from tests.chat_shapes import SHAPES
from tests.gateway.tools.test_formats import APART, USER, assistant, rendered, tools
from tests.vocabularies import write_byte_level

THINKERS = ["hermes", "qwen3_xml", "seed_oss", "gemma4", "openai", "mistral", "kimi_k3", "minimax_m3"]
SEVEN = label_schema({"const": [7]}, "the answer", strict=True)
CALL = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("shape", THINKERS)
def test_a_schema_binds_only_the_answer(shaped, shape, special):
    model = shaped(shape, special)
    turn = model.ask(answer_schema=SEVEN, reasoning=APART)
    good, bad = (
        rendered(model, assistant([], text, "No JSON here.")).removesuffix(SHAPES[shape].answer[1])
        for text in ("[7]", "[8]")
    )
    assert turn.allows(good) and not turn.allows(bad)
    assert not turn.allows(good.partition(" here")[0])
    assert turn.read(good, random.Random(0)) == ("No JSON here.", "[7]", [])
    if not SHAPES[shape].opens:
        assert turn.allows(SHAPES[shape].answer[0] + "[7]")


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("shape", THINKERS)
def test_a_budget_ends_the_reasoning_after_so_many_tokens(shaped, shape, budget, special):
    model = shaped(shape, special)
    asked = {"reasoning": ReasoningRequest(budget=budget), "template_kwargs": {"enable_thinking": True}}
    turn = model.ask(answer_schema=SEVEN, sampling={"bad_words": ["<<"]}, **asked)
    opener = "" if SHAPES[shape].opens else SHAPES[shape].think[0].strip()
    script, (letter,) = model.tokenizer.encode(opener, False), model.tokenizer.encode("Z", False)

    def choose(allowed):
        """A model that would think for ever."""
        return script.pop(0) if script else letter if letter in allowed else max(allowed, key=is_seven)

    def is_seven(token):
        return model.tokenizer.token_text(token) in "[7]"

    assert turn.read(turn.sample(choose, 200)) == ("Z" * budget, "[7]", [])


def test_a_closer_that_the_budget_interrupts_is_only_finished(shaped):
    turn = shaped("openai").ask(reasoning=ReasoningRequest(budget=2))
    assert turn.allows(
        "<|channel|>analysis<|message|>Z<|end|><|start|>assistant<|channel|>final<|message|>ZZZ"
    )
    assert not turn.allows("<|channel|>analysis<|message|>Z<|end|><|end|><|start|>assistant")


def test_no_token_may_end_a_spelled_closer_and_start_the_answer(tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(write_byte_level(tmp_path) / "tokenizer.json"))
    backend.add_tokens([">The", ">\n"])
    backend.save(str(tmp_path / "tokenizer.json"))
    found = ReasoningTokens(THINK, Tokenizer.load(tmp_path)).overshooting
    assert found == {b"</think": 1 << backend.token_to_id(">The")}


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_stays_in_the_text_unless_asked_for_and_its_calls_are_not_read(shaped, opened):
    template = SHAPES["hermes"]._replace(opens=opened).template
    thought = "<think>\n" * (not opened) + f"Or {CALL}?\n</think>"
    asked = {"tool_fields": {"tools": tools(strict=True)}}
    turn = shaped(template, False).ask(**asked)
    assert turn.read(f"{thought}\n\nNo.", random.Random(0)) == ("", f"{thought}\n\nNo.", [])
    assert turn.read(f"{thought}\n\n{CALL}") == ("", thought, [("now", "{}")])
    assert turn.allows(thought.replace("now", "anything"))
    for turn in (
        shaped(template, False).ask(**asked, reasoning=ReasoningRequest(effort="low")),
        shaped(template, False, reasoning_parser="qwen3").ask(**asked),
    ):
        assert turn.read(f"{thought}\n\nNo.") == (f"Or {CALL}?", "No.", [])


def test_a_grammar_binds_at_once_for_a_client_that_does_not_ask_for_reasoning(shaped):
    turn = shaped("qwen3_xml").ask(answer_schema=SEVEN, tool_fields={"tools": tools()})
    call = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    assert turn.allows("[7]") and not turn.allows("Hm.</think>[7]")
    assert turn.read(call) == ("", "", [("now", "{}")])


@pytest.mark.parametrize(
    ("prefill", "said"),
    [("<think>So", ("far", "on", [])), ("<think>a</think>So", ("", " far</think>on", []))],
)
def test_a_continued_message_may_be_inside_its_reasoning(shaped, prefill, said):
    messages = [USER, {"role": "assistant", "content": prefill}]
    turn = shaped("hermes").ask(messages, reasoning=APART, continue_final_message=True)
    assert turn.prompt.endswith(prefill) and turn.read(" far</think>on") == said


EFFORT = "{{ messages[0].content }}<think>"
CHECKED = "{% if reasoning_effort is defined and reasoning_effort not in VALUES %}{{ raise_exception('No') }}"
ANY, MAX = "{{ reasoning_effort }}", "{{ reasoning_effort == 'max' }}{{ thinking }}"
THREE, TWO = (
    CHECKED.replace("VALUES", values) + "{% endif %}" + ANY
    for values in ("('low', 'medium', 'xhigh')", "('none', 'high')")
)
ON, OFF = {"enable_thinking": True}, {"enable_thinking": False}


@pytest.mark.parametrize(
    ("template", "request_", "variables"),
    [
        (ANY, {"effort": "minimal"}, ON | {"reasoning_effort": "low"}),
        (ANY, {"effort": "none"}, OFF | {"reasoning_effort": "low"}),
        (ANY, {"separate": True}, None),
        (THREE, {"effort": "high"}, ON | {"reasoning_effort": "xhigh"}),
        (TWO, {"effort": "low"}, ON | {"reasoning_effort": "high"}),
        (TWO, {"enabled": True}, ON | {"reasoning_effort": "high"}),
        (TWO, {"enabled": False}, OFF | {"reasoning_effort": "none"}),
        (MAX, {"effort": "high"}, {"thinking": True}),
        (MAX, {"effort": "xhigh"}, {"thinking": True, "reasoning_effort": "max"}),
        ("{{ thinking_mode == 'enabled' }}", {"budget": 0}, {"thinking_mode": "disabled"}),
        ("{{ thinking_budget }}", {"budget": 300}, ON | {"thinking_budget": 300}),
    ],
)
def test_effort_and_budget_become_what_the_template_takes(shaped, template, request_, variables):
    turn = shaped(EFFORT + template).ask(reasoning=ReasoningRequest(**request_))
    assert turn.plan.chat.chat_template_kwargs == variables


def test_a_model_that_does_not_think_accepts_an_effort_and_a_budget(shaped):
    turn = shaped("{{ messages[0].content }}").ask(reasoning=ReasoningRequest("max", True, 5))
    assert not turn.inputs.constraints and turn.read(" Hi ") == ("", " Hi ", [])


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{# [THINK] #}{{ messages[1].content }}", "[THINK]Hm.[/THINK]Wait."),
        ("{# <|channel|>analysis #}{{ messages[1].thinking }}|{{ messages[1].content }}", "Hm.\n\nWait.|"),
    ],
)
def test_earlier_reasoning_reaches_templates_that_have_no_plain_key_for_it(shaped, template, prompt):
    model = shaped("{{ tools | tojson if tools }}{{ messages[1].tool_calls | tojson }}@" + template)
    assert model.ask([USER, assistant([("now", {})], "Wait.", "Hm.")]).prompt.endswith(f"@{prompt}")
