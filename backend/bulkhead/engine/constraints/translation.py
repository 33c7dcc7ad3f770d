"""From each kind of structured output to llguidance's grammar. This runs in the sandbox process."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark

from bulkhead.errors import InvalidArgument

LIMITS = LLParserLimits(verbose_errors=False)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# Room for any indentation, but not for a model that would write blanks until its tokens run out.
_JSON_BLANKS = r"[ \t\r\n]{1,40}"


def translate(kind: str, source: Any) -> str:
    """The grammar, once it has been seen to compile within the sandbox's limits."""
    try:
        grammar = _grammar(kind, source)
    except MemoryError:
        raise
    except Exception as error:  # The GBNF parser raises plain exceptions.
        raise InvalidArgument(f"is not valid: {error}") from None
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    if failed:
        raise InvalidArgument(f"cannot be used: {_brief(messages[0])}")
    return grammar


def _brief(message: str) -> str:
    """Without the excerpt of the grammar, which can be long enough to hide the cause."""
    words = " ".join(re.split(r"\n *\d+ \|", message)[0].split())
    return words if len(words) < 300 else f"{words[:150]} ... {words[-150:]}"


def _grammar(kind: str, source: Any) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(source)
    if kind == "choice":
        # As one terminal the choices cost the parser one item, however many they are.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
        choices = choices.replace("\x7f", "\\u007f")
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
    if kind == "grammar":
        return LLMatcher.grammar_from_lark(gbnf_to_lark(source) if _GBNF_RULE.search(source) else source)
    schema = '{"type": "object"}' if kind == "json_object" else source
    return LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_pattern": _JSON_BLANKS})
