"""Between text and tokens."""

from bulkhead.engine.text.stream import TextStream
from bulkhead.engine.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
