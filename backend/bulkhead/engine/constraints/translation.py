"""From each kind of structured output to llguidance's grammar. This runs in the sandbox process."""

import json
import re
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from bulkhead.errors import InvalidArgument

LIMITS = LLParserLimits(verbose_errors=False)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# Room for any indentation, but not for a model that would write blanks until its tokens run out.
_JSON_BLANKS = r"[ \t\r\n]{1,40}"
# With forcing, fixed text has to be spelled with one particular run of tokens, which bad_words or
# allowed_token_ids may forbid; and a long fixed text makes each mask take seconds.
_OPTIONS = '%llguidance {"no_forcing": true}'


def translate(kind: str, source: Any) -> str:
    """The grammar, once it has been seen to compile within the sandbox's limits."""
    try:
        grammar = json.dumps({"grammars": [{"lark_grammar": f"{_lark(kind, source)}\n{_OPTIONS}\n"}]})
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
    words = re.sub(r"^at 1\(8\): ", "", words)  # The place in the rule that _lark wraps around it.
    return words if len(words) < 300 else f"{words[:150]} ... {words[-150:]}"


def _lark(kind: str, source: Any) -> str:
    if kind == "regex":
        return f"start: /{regex_to_lark(source, 'd')}/"
    if kind == "choice":
        # As one terminal the choices cost the parser one item, however many they are.
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
        return "start: CHOICE\nCHOICE: " + choices.replace("\x7f", "\\u007f")
    if kind == "grammar":
        return gbnf_to_lark(source) if _GBNF_RULE.search(source) else str(source)
    schema: dict[str, Any] = {"type": "object"} if kind == "json_object" else json.loads(source)
    schema["x-guidance"] = {"whitespace_pattern": _JSON_BLANKS} | schema.get("x-guidance", {})
    return f"start: %json {json.dumps(schema)}"
