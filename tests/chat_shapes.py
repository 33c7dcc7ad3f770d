"""Small chat templates with the shape of each family's, and a model that has one but no weights."""

import json
import re
from typing import NamedTuple
from unittest import mock

import tokenizers

from bulkhead import SamplingParams
from bulkhead.client import Chunk
from bulkhead.client.cards import ModelCard
from bulkhead.engine.inputs import preprocessor
from bulkhead.engine.inputs.chat.detection import special_markers
from bulkhead.gateway.tools.pieces import Arguments, CallStart, Reasoning, Text
from bulkhead.gateway.tools.plan import plan_chat
from tests.vocabularies import open_preprocessor, prepare, write_byte_level

END = "<|endoftext|>"


class Shape(NamedTuple):
    call: str
    """Jinja for one call, which has `c`, `name` and `args`."""
    between: str = ""
    before: str = ""
    after: str = ""
    think: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    opens: bool = False
    """The generation prompt opens the reasoning."""
    answer: tuple[str, str] = ("", "")
    key: str = "reasoning_content"
    macros: str = ""

    @property
    def template(self):
        def say(text):
            return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

        calls = (
            "{% for c in m.tool_calls %}{% set name, args = c.function.name, c.function.arguments %}"
            f"{{% if not loop.first %}}{say(self.between)}{{% endif %}}{self.call}{{% endfor %}}"
        )
        return (
            self.macros + "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
            "{% for m in messages %}<|user|>{{ m.role }} {{ m.tool_call_id }}:{% if m.role != 'assistant' %}"
            f"{{{{ m.content }}}}{{% else %}}{{% if m.{self.key} %}}"
            f"{say(self.think[0])}{{{{ m.{self.key} }}}}{say(self.think[1])}{{% endif %}}"
            f"{{% if m.tool_calls %}}{{{{ m.content }}}}{say(self.before)}{calls}{say(self.after)}"
            f"{{% else %}}{say(self.answer[0])}{{{{ m.content }}}}{say(self.answer[1])}{{% endif %}}"
            f"{{% endif %}}{END}{{% endfor %}}{{% if add_generation_prompt %}}<|user|>assistant :"
            f"{{% if enable_thinking is false %}}{say(self.think[0] + self.think[1])}"
            f"{{% else %}}{say(self.think[0] * self.opens)}{{% endif %}}{{% endif %}}"
        )


N, NAME, ARGS = '{{ "\\n" }}', "{{ name }}", "{{ args | tojson }}"
OBJECT = f'{{"name": "{NAME}", "arguments": {ARGS} }}'.replace(" }} }", " }}}")
VALUE = "{{ v if v is string else v | tojson }}"
PYTHON_VALUE = "{{ v | tojson if v is mapping or (v is sequence and v is not string) else v }}"
MM = "]<]minimax[>["


def each(argument):
    return "{% for k, v in args.items() %}" + argument + "{% endfor %}"


def bars(text):
    return text.replace("|", "\uff5c").replace("~", "▁")


def dsml(section, space=""):
    tag = bars("|DSML|") + space
    opener = f'<{tag}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
    call = f'<{tag}invoke name="{NAME}">{N}{each(f"{opener}{VALUE}</{tag}parameter>{N}")}</{tag}invoke>'
    return Shape(call, "\n", f"<{tag}{section}>\n", f"\n</{tag}{section}>", opens=True)


def glm(gap):
    pair = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{VALUE}</arg_value>{gap}"
    return Shape(f"<tool_call>{NAME}{gap}{each(pair)}</tool_call>", "\n" * bool(gap), opens=not gap)


def function_tags(tag, gap, **more):
    pair = f"<parameter={{{{ k }}}}>{gap}{PYTHON_VALUE}{gap}</parameter>{N}"
    return Shape(f"<{tag}>{N}<function={NAME}>{N}{each(pair)}</function>{N}</{tag}>", "\n", **more)


GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}
{%- for k, x in v | dictsort %}{{ "," if not loop.first }}{{ k }}:{{ value(x) }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ "," if not loop.first }}{{ value(x) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
NESTED_TAGS = """{% macro tag(k, v) %}MM<{{ k }}>{% if v is mapping %}
{%- for j, x in v.items() %}{{ tag(j, x) }}{% endfor %}
{%- elif v is sequence and v is not string %}{% for x in v %}{{ tag("item", x) }}{% endfor %}
{%- else %}VALUE{% endif %}MM</{{ k }}>{% endmacro %}""".replace("MM", MM).replace("VALUE", VALUE)
KIND = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'null' if v is none "
    "else 'number' if v is number else 'object' if v is mapping else 'array' }}"
)
PYTHON_ARGUMENT = """{{ ", " if not loop.first }}{{ k }}={% if v is string -%}
'{{ v | replace("\\\\", "\\\\\\\\") | replace("'", "\\\\'") | replace("\\n", "\\\\n") }}'{% else %}"""
DEEPSEEK_SECTION = {"before": bars("<|tool~calls~begin|>"), "after": bars("<|tool~calls~end|>")}
CALL_BEGIN, SEP, CALL_END = map(bars, ("<|tool~call~begin|>", "<|tool~sep|>", "<|tool~call~end|>"))
MISTRAL_THINK = ("[THINK]", "[/THINK]")

SHAPES = {
    "hermes": Shape(f"<tool_call>{N}{OBJECT}{N}</tool_call>", "\n"),
    "llama3": Shape("{# ipython #}" + OBJECT.replace("arguments", "parameters"), "; "),
    "qwen3_xml": function_tags("tool_call", N, opens=True),
    "seed_oss": function_tags("seed:tool_call", "", think=("<seed:think>", "</seed:think>")),
    "glm45": glm(N),
    "glm47": glm(""),
    "gemma4": Shape(
        f"<|tool_call>call:{NAME}{{{{ value(args) }}}}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
        key="reasoning",
        macros=GEMMA_VALUE,
    ),
    "openai": Shape(
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGS}",
        "<|call|><|start|>assistant",
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer=("<|channel|>final<|message|>", ""),
        key="thinking",
    ),
    "mistral": Shape(f"[TOOL_CALLS]{NAME}[ARGS]{ARGS}", think=MISTRAL_THINK),
    "mistral ids": Shape(f"[TOOL_CALLS]{NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{ARGS}", think=MISTRAL_THINK),
    "mistral_v3": Shape(OBJECT[:-1] + ', "id": "{{ c.id }}"}', ", ", "[TOOL_CALLS][", "]"),
    "deepseek_v3": Shape(
        f"{CALL_BEGIN}function{SEP}{NAME}{N}```json{N}{ARGS}{N}```{CALL_END}", "\n", **DEEPSEEK_SECTION
    ),
    "deepseek_v31": Shape(f"{CALL_BEGIN}{NAME}{SEP}{ARGS}{CALL_END}", **DEEPSEEK_SECTION, opens=True),
    "deepseek_v32": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "deepseek_v41": dsml("calls", " "),
    "kimi_k2": Shape(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{ARGS}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "kimi_k3": Shape(
        f'<|open|>call tool="{NAME}" index="{{{{ loop.index }}}}"<|sep|>'
        + each(f'<|open|>argument key="{{{{ k }}}}" type="{KIND}"<|sep|>{VALUE}<|close|>argument<|sep|>')
        + "<|close|>call<|sep|>",
        before="<|close|>response<|sep|><|open|>tools<|sep|>",
        after="<|close|>tools<|sep|><|close|>message<|sep|>",
        think=("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"),
        opens=True,
        answer=("", "<|close|>response<|sep|><|close|>message<|sep|>"),
    ),
    "minimax": Shape("{# <beginning_of_sentence> #}" + OBJECT, "\n", "<tool_calls>\n", "\n</tool_calls>"),
    "minimax_m2": Shape(
        f'<invoke name="{NAME}">{N}'
        + each(f'<parameter name="{{{{ k }}}}">{VALUE}</parameter>{N}')
        + "</invoke>",
        "\n",
        "<minimax:tool_call>\n",
        "\n</minimax:tool_call>",
        opens=True,
    ),
    "minimax_m3": Shape(
        f'{MM}<invoke name="{NAME}">{each("{{ tag(k, v) }}")}{MM}</invoke>',
        "\n",
        f"{MM}<tool_call>\n",
        f"\n{MM}</tool_call>",
        think=("<mm:think>", "</mm:think>"),
        macros=NESTED_TAGS,
    ),
    "lfm2": Shape(
        f"{NAME}({each(PYTHON_ARGUMENT + PYTHON_VALUE + '{% endif %}')})",
        ", ",
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
        key="thinking",
    ),
}
# What publishers make a token of its own.
_TOKEN = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:\w+:)?(?:think|tool_calls?|arg_key|arg_value)>'
    r"|\uff5cDSML\uff5c|<\uff5c[\w▁]+\uff5c>|\]<\]minimax\[>\["
)


class Said(NamedTuple):
    reasoning: str
    text: str
    calls: list


def join(pieces):
    calls = []
    for piece in pieces:
        if isinstance(piece, CallStart):
            assert piece.index == len(calls)
            calls.append((piece.name, ""))
        elif isinstance(piece, Arguments):
            assert piece.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
    texts = ("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Text))
    return Said(*texts, calls)


class ShapedModel:
    """The gateway's planning and parsing, joined to the engine's rendering and masks."""

    def __init__(self, folder, sandbox, template, special=True, tokens=(), **settings):
        """With `special`, its markers are special tokens. Without, they are spelled."""
        write_byte_level(folder, chat_template=template, eos_token=END)
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        backend.add_special_tokens(sorted({*_TOKEN.findall(template), *tokens}) if special else [])
        backend.save(str(folder / "tokenizer.json"))
        with mock.patch.object(preprocessor, "Sandbox", lambda *_, **__: sandbox):
            self.inputs, self.tokenizer = open_preprocessor(folder, 16_384, **settings)
        tool_format, traits = self.inputs.tool_format, self.inputs.chat_traits
        markers = special_markers(self.tokenizer, tool_format, traits)
        self.card = ModelCard("ready", tool_format=tool_format, special_markers=markers, chat=traits)

    def ask(self, messages=({"role": "user", "content": "Go"},), sampling=(), tool_fields=(), **more):
        plan = plan_chat(self.card, list(messages), dict(sampling), tool_fields=dict(tool_fields), **more)
        return Turn(self, plan)


class Turn:
    def __init__(self, model, plan):
        self.plan, self._model, self._tokenizer = plan, model, model.tokenizer
        self._params = SamplingParams(**plan.sampling)
        self.inputs = prepare(model.inputs, plan.chat, self._params)
        self.prompt = self._tokenizer.decode(self.inputs.prompt_ids, skip_special_tokens=False)

    def masks(self, text):
        """The tokens of the text, each with the mask that it meets. The last is the end token."""
        (first,) = self.inputs.constraints
        constraint, previous = type(first)(first.rules), None
        for token in self._tokenizer.encode(text + END, False):
            yield token, int.from_bytes(constraint.advance(previous), "little")
            previous = token

    def allows(self, text):
        return all(mask >> token & 1 for token, mask in self.masks(text))

    def sample(self, choose, limit):
        """The text of a model that lets `choose` pick from the allowed tokens. None if it does not end."""
        (first,) = self.inputs.constraints
        constraint, tokens = type(first)(first.rules), []
        while len(tokens) < limit:
            mask = int.from_bytes(constraint.advance(tokens[-1] if tokens else None), "little")
            token = choose([token for token in range(self._tokenizer.size) if mask >> token & 1])
            if token == self._tokenizer.eos_id:
                return self._tokenizer.decode(tokens, skip_special_tokens=False)
            tokens.append(token)
        return None

    def read(self, text, rng=None, finish_reason="stop"):
        """As the engine would send the text, cut at random places."""
        text = self._tokenizer.decode(self._tokenizer.encode(text, False), self._params.skip_special_tokens)
        is_open = "starts_in_reasoning" in self.plan.outputs and self.inputs.starts_in_reasoning
        parser, pieces = self.plan.parser(Chunk([], starts_in_reasoning=is_open)), []
        while text:
            size = rng.choice((1, 1, 2, 3, 7, 30)) if rng else len(text)
            pieces += parser.read(text[:size], None)
            text = text[size:]
        return join(pieces + parser.read("", finish_reason))
