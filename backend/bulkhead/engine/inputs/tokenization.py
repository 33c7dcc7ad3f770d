"""Requests that only use the tokenizer. They pass admission control, and never reach the ranks."""

import json
from dataclasses import dataclass

from bulkhead import limits
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import InvalidArgument
from bulkhead.outputs import SampleOutput


@dataclass(frozen=True, slots=True)
class Tokenization:
    add_special_tokens: bool | None = None
    """None is as for a generation: a text gets them, and a chat has its template's."""
    token_names: bool = False
    """The output's text is a JSON list of the tokens' names in the vocabulary."""

    def encoded(self, tokenizer: Tokenizer, ids: list[int]) -> SampleOutput:
        names = json.dumps(tokenizer.names(ids), ensure_ascii=False) if self.token_names else ""
        return SampleOutput(0, names, ids, "stop")

    def decoded(self, tokenizer: Tokenizer, ids: list[int]) -> SampleOutput:
        if sum(map(len, map(tokenizer.piece, ids))) > limits.MAX_PROMPT_BYTES:
            raise InvalidArgument(
                f"the text of these tokens is over the limit of {limits.MAX_PROMPT_BYTES:,} bytes; send fewer"
            )
        return SampleOutput(0, tokenizer.decode(ids, skip_special_tokens=False), [], "stop")
