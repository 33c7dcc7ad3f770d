"""An entry of the table of families."""

from collections.abc import Callable
from dataclasses import dataclass

from bulkhead.models.config import Config
from bulkhead.models.description import Description
from bulkhead.models.layers.vision.tower import Tower


@dataclass(frozen=True)
class Family:
    stem: str
    """What the names of its classes in transformers start with, as a pattern."""
    describe: Callable[[Config], Description]
    section: str | None = None
    """Where `config.json` keeps the text model, if not at the top."""
    tower: Callable[[Config, Description], Tower] | None = None
    """Its vision tower, from the whole of `config.json` and the text model."""
    flat_too: bool = False
    """Older files have no `section`, and keep the text model at the top."""
