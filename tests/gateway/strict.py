"""Replies are checked against the official clients' types, which the clients themselves do not do."""

import json
from typing import Annotated, get_args, get_origin

import pydantic


def validated(kind, data, *extras):
    """`data` as a `kind`. It may have no key that the type lacks, but for `extras`."""
    found = _adapter(kind, data.get("type")).validate_json(json.dumps(data), strict=True)
    assert set(_unknown_keys(found)) <= set(extras), data
    return found


def _adapter(kind, tag):
    """Of a union of events, only the member with this type: to build them all takes long."""
    if get_origin(kind) is Annotated:
        members = get_args(get_args(kind)[0])
        (kind,) = [each for each in members if tag in get_args(each.model_fields["type"].annotation)]
    return pydantic.TypeAdapter(kind)


def _unknown_keys(value):
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = [getattr(value, name) for name in type(value).model_fields]
    for each in value if isinstance(value, list) else ():
        yield from _unknown_keys(each)


def named_events(text):
    """The data of a stream in which each event's name is its type."""
    *events, rest = text.split("\n\n")
    assert not rest
    pairs = [event.removeprefix("event: ").split("\ndata: ") for event in events]
    assert all(json.loads(data)["type"] == name for name, data in pairs)
    return [json.loads(data) for _, data in pairs]
