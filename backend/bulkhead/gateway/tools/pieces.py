"""What a model's text is read into. The pieces of one kind add up, however the text was chunked."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON text of the latest call's arguments."""

    index: int
    text: str


Piece = Reasoning | Text | CallStart | Arguments
