"""How each family writes a call. The parser, the grammar and the writer all read these entries.

In a marker, `$name` stands for the function, `$key` for an argument's name and `$type` for its type.
`$id` and `$index` stand for what a model calls its call, which nobody reads.
"""

from dataclasses import dataclass, replace

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
FIELDS = {
    "$name": NAME,
    "$key": r'[^<>"\n/][^<>"\n]{0,255}',
    "$type": "[a-z]{1,10}",
    "$id": "[A-Za-z0-9]{9}",
    "$index": "[0-9]{1,4}",
}


@dataclass(frozen=True, slots=True)
class Tags:
    """Each argument is between two tags. A string is written as it is, and any other value as JSON."""

    opener: str
    closer: str
    after: str = ""
    """The blanks after each argument."""
    padding: str = ""
    """On both sides of a value, and no part of it."""
    types: tuple[str, ...] = ()
    """What `$type` may be. The first means a string. With none, the schema tells."""
    item: str = ""
    """If set, objects and lists are nested tags too, and this is the key of a list's items."""


@dataclass(frozen=True, slots=True)
class Literals:
    """The arguments are a list of keys and literals, as in a programming language."""

    assign: str
    separator: str
    quotes: tuple[str, ...]
    pythonic: bool
    """If true, strings have escapes, and what is nested is JSON. If false, it has this syntax, sorted."""


BARE_KEY = r"""[^\s:=,(){}\[\]<'"][^\n:=,(){}\[\]<]{0,255}"""
"""A key that `Literals` can hold without quotes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    """Calls read: `opener lead head ARGUMENTS tail (separator head ARGUMENTS tail)* closer`."""

    signs: tuple[str, ...]
    """A template has this format if its source, or a call that it renders, holds all of these."""
    opener: str
    may_space: bool = False
    """Some templates of the format put a space after the opener."""
    lead: str = ""
    heads: tuple[str, ...]
    arguments: Tags | Literals | None = None
    """None is a JSON object."""
    tails: tuple[str, ...] = ("",)
    separator: str = ""
    closer: str = ""
    anywhere: bool = True
    """Calls may follow text. If false, they start a message, and the opener is optional."""
    parallel: bool = True
    """If false, the template refuses a turn with several calls, so a grammar allows one."""
    call_id: str = ""
    """The form that the template needs of an earlier call's id."""

    @property
    def is_object(self) -> bool:
        """The whole call is a JSON object."""
        return self.heads[0].startswith("{")

    @property
    def markers(self) -> tuple[str, ...]:
        inner = self.arguments
        own = (self.opener, self.lead, *self.heads, *self.tails, self.separator, self.closer)
        if isinstance(inner, Tags):
            return (*own, inner.opener, inner.closer)
        return (*own, *inner.quotes) if inner else own


def fill(marker: str, **fields: object) -> str:
    for field, value in fields.items():
        marker = marker.replace(f"${field}", str(value))
    return marker


_OBJECT = ('{"name": "$name", "arguments": ',)
# DeepSeek's markers have a full-width bar, and a low block for a space.
_BAR = "\uff5c"


def _deepseek(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', '▁')}{_BAR}>"


def _dsml(section: str, space: str = "") -> ToolFormat:
    tag = f"{_BAR}DSML{_BAR}{space}"
    return ToolFormat(
        signs=(f"<{tag}{section}>",),
        opener=f"<{tag}{section}>",
        lead="\n",
        heads=(f'<{tag}invoke name="$name">\n',),
        arguments=Tags(
            f'<{tag}parameter name="$key" string="$type">',
            f"</{tag}parameter>",
            after="\n",
            types=("true", "false"),
        ),
        tails=(f"</{tag}invoke>", f"\n</{tag}invoke>"),
        separator="\n",
        closer=f"\n</{tag}{section}>",
    )


def _function_tags(tag: str, padding: str) -> ToolFormat:
    return ToolFormat(
        signs=(f"<{tag}>", "<function="),
        opener=f"<{tag}>",
        lead="\n",
        heads=("<function=$name>\n",),
        arguments=Tags("<parameter=$key>", "</parameter>", after="\n", padding=padding),
        tails=(f"</function>\n</{tag}>",),
        separator=f"\n<{tag}>\n",
    )


def _glm(gap: str) -> ToolFormat:
    return ToolFormat(
        signs=("<tool_call>", f"</arg_key>{gap}<arg_value>"),
        opener="<tool_call>",
        heads=(f"$name{gap}",),
        arguments=Tags(f"<arg_key>$key</arg_key>{gap}<arg_value>", "</arg_value>", after=gap),
        tails=("</tool_call>",),
        separator=f"{gap}<tool_call>",
    )


_MINIMAX = "]<]minimax[>["
_MISTRAL_V3 = ToolFormat(
    signs=("[TOOL_CALLS]",),
    opener="[TOOL_CALLS]",
    may_space=True,
    lead="[",
    heads=_OBJECT,
    tails=("}", ', "id": "$id"}'),
    separator=", ",
    closer="]",
    call_id="$id",
)
_DEEPSEEK_V31 = ToolFormat(
    signs=(_deepseek("tool calls begin"),),
    opener=_deepseek("tool calls begin"),
    heads=(f"{_deepseek('tool call begin')}$name{_deepseek('tool sep')}",),
    tails=(_deepseek("tool call end"),),
    closer=_deepseek("tool calls end"),
)

# The first whose signs fit is taken, so one that shares a marker with another stands before it.
TOOL_FORMATS = {
    "minimax_m3": ToolFormat(
        signs=(_MINIMAX,),
        opener=f"{_MINIMAX}<tool_call>",
        lead="\n",
        heads=(f'{_MINIMAX}<invoke name="$name">',),
        arguments=Tags(f"{_MINIMAX}<$key>", f"{_MINIMAX}</$key>", item="item"),
        tails=(f"{_MINIMAX}</invoke>",),
        separator="\n",
        closer=f"\n{_MINIMAX}</tool_call>",
    ),
    "minimax_m2": ToolFormat(
        signs=("<minimax:tool_call>",),
        opener="<minimax:tool_call>",
        lead="\n",
        heads=('<invoke name="$name">\n',),
        arguments=Tags('<parameter name="$key">', "</parameter>", after="\n"),
        tails=("</invoke>",),
        separator="\n",
        closer="\n</minimax:tool_call>",
    ),
    "minimax": ToolFormat(
        signs=("<tool_calls>\n{", "<beginning_of_sentence>"),
        opener="<tool_calls>",
        lead="\n",
        heads=_OBJECT,
        tails=("}",),
        separator="\n",
        closer="\n</tool_calls>",
    ),
    "seed_oss": _function_tags("seed:tool_call", padding=""),
    "qwen3_xml": _function_tags("tool_call", padding="\n"),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "gemma4": ToolFormat(
        signs=("<|tool_call>call:",),
        opener="<|tool_call>",
        heads=("call:$name{",),
        arguments=Literals(":", ",", ('<|"|>',), pythonic=False),
        tails=("}<tool_call|>",),
        separator="<|tool_call>",
    ),
    "openai": ToolFormat(
        signs=("<|channel|>commentary", "to=functions."),
        opener="",
        heads=(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name<|message|>",
            "<|channel|>commentary to=functions.$name json<|message|>",
            "<|channel|>analysis to=functions.$name <|constrain|>json<|message|>",
            "<|channel|>analysis to=functions.$name code<|message|>",
            " to=functions.$name<|channel|>commentary json<|message|>",
            " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
        ),
        # The last call's `<|call|>` is an end token, so it is no part of the text.
        separator="<|call|><|start|>assistant",
        anywhere=False,
    ),
    "mistral": ToolFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        opener="[TOOL_CALLS]",
        heads=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
        separator="[TOOL_CALLS]",
        call_id="$id",
    ),
    "mistral_v3": _MISTRAL_V3,
    "deepseek_v41": _dsml("calls", space=" "),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v3": replace(
        _DEEPSEEK_V31,
        signs=(_deepseek("tool calls begin"), "```json"),
        heads=(f"{_deepseek('tool call begin')}function{_deepseek('tool sep')}$name\n```json\n",),
        tails=(f"\n```{_deepseek('tool call end')}",),
        separator="\n",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "kimi_k3": ToolFormat(
        signs=("<|open|>tools<|sep|>",),
        opener="<|close|>response<|sep|><|open|>tools<|sep|>",
        heads=('<|open|>call tool="$name" index="$index"<|sep|>',),
        arguments=Tags(
            '<|open|>argument key="$key" type="$type"<|sep|>',
            "<|close|>argument<|sep|>",
            types=("string", "number", "boolean", "null", "object", "array"),
        ),
        tails=("<|close|>call<|sep|>",),
        closer="<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "kimi_k2": ToolFormat(
        signs=("<|tool_calls_section_begin|>",),
        opener="<|tool_calls_section_begin|>",
        heads=("<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",),
        tails=("<|tool_call_end|>",),
        closer="<|tool_calls_section_end|>",
        call_id="functions.$name:$index",
    ),
    "lfm2": ToolFormat(
        signs=("<|tool_call_start|>",),
        opener="<|tool_call_start|>",
        lead="[",
        heads=("$name(",),
        arguments=Literals("=", ", ", ('"', "'"), pythonic=True),
        tails=(")",),
        separator=", ",
        closer="]<|tool_call_end|>",
    ),
    "hermes": ToolFormat(
        signs=("<tool_call>",),
        opener="<tool_call>",
        lead="\n",
        heads=_OBJECT,
        tails=("}\n</tool_call>",),
        separator="\n<tool_call>\n",
    ),
    "llama3": ToolFormat(
        signs=("ipython", '"parameters"'),
        opener="<|python_tag|>",
        heads=('{"name": "$name", "parameters": ',),
        tails=("}",),
        separator="; ",
        anywhere=False,
        parallel=False,
    ),
}

PROMPTED = replace(TOOL_FORMATS["hermes"], lead="[", tails=("}",), separator=", ", closer="]</tool_call>")
"""What our own tool prompt asks for. Small models have mostly been taught a list of calls."""

VLLM_TOOL_PARSERS = {name: (name,) for name in TOOL_FORMATS} | {
    "glm45": ("glm45", "glm47"),
    "glm47": ("glm47", "glm45"),
    "llama3_json": ("llama3",),
    "llama4_json": ("llama3",),
    "mistral": ("mistral", "mistral_v3"),
    "qwen3_coder": ("qwen3_xml",),
}
"""The formats that each value of `tool_call_parser` covers. The template chooses among several."""
