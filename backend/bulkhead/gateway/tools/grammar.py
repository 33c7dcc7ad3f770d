"""The Lark grammar, in llguidance's dialect, that holds a model to what a request demands of its calls."""

import json

from bulkhead.gateway.fields import Body
from bulkhead.gateway.tools.offer import Function, Offer
from bulkhead.gateway.tools.styles import Style

# As chat templates write JSON. With no choice of blanks a model cannot spend its tokens on them.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_ANY_TEXT = r"(.|\n)*"


def for_calls(offer: Offer, style: Style, answer_schema: Body | None) -> str | None:
    """None if the model is free. `answer_schema` is for an answer that is not a call."""
    strict = any(function.strict for function in offer.functions.values())
    if not (offer.required or strict or answer_schema is not None or not offer.several):
        return None
    # Llama's templates refuse a turn with several calls, so none is asked for.
    several = offer.several and style.tagged
    opener = json.dumps(style.opener)
    rules = {"calls": 'call ("\\n" call)*' if several else "call"}
    if style.tagged:
        rules["rest"] = f'"\\n" object {json.dumps(chr(10) + style.closer)}'
    rules["call"] = f"{opener} rest" if style.tagged else "object"
    if offer.required:
        rules["start"] = "calls"
    elif answer_schema is not None:
        rules["start"] = "calls | answer"
        rules["answer"] = _json(answer_schema, lenient=False)
    elif style.tagged:
        rules["start"] = "TEXT | lead rest" + ' ("\\n" call)*' * several
        rules["lead[lazy]"] = f"TEXT {opener}"
        rules["TEXT"] = f"/{_ANY_TEXT}/"
    else:
        rules["start"] = "calls | TEXT"
        rules["TEXT"] = rf"/\s*[^{{\s]{_ANY_TEXT}/"

    objects = []
    for at, (name, function) in enumerate(offer.functions.items()):
        head = f'{{"name": "{name}", "{style.arguments_key}": '
        objects.append(f'{json.dumps(head)} arguments{at} "}}"')
        rules[f"arguments{at}"] = _arguments(function, offer.required)
    rules["object"] = " | ".join(objects)
    return "\n".join(f"{name}: {body}" for name, body in rules.items())


def _arguments(function: Function, required: bool) -> str:
    schema: Body = function.schema if function.strict or required else {"type": "object"}
    # A plain list of parameters is meant to be complete, though as a schema it lets a model invent more.
    named, needed = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYS and isinstance(named, dict) and isinstance(needed, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in needed):
        schema = schema | {"additionalProperties": False}
    return _json(schema, lenient=not function.strict)


def _json(schema: Body, lenient: bool) -> str:
    """Each schema is a document of its own, so that its `$ref`s keep their meaning."""
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | {'lenient': lenient}})}"
