"""Cuts a long text before it is tokenized, since the tokenizer's time and memory grow with its length."""

from bulkhead import limits
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import InvalidArgument

ADDED_TOKENS = 4
"""Start and end tokens, and SentencePiece's leading space."""


class TextCutter:
    def __init__(self, tokenizer: Tokenizer, max_model_len: int) -> None:
        self._tokenizer, self._length = tokenizer, max_model_len
        self.most_chars = max(limits.TEXT_CHARS_ANY_MODEL, limits.TEXT_CHARS_PER_TOKEN * max_model_len)

    def fit(self, text: str, keep: int | None, most: int, advice: str) -> str:
        """Spare the tokenizer what cannot fit, or will not be kept."""
        if keep is not None and keep <= most:
            return self.shorten(text, keep, most + ADDED_TOKENS, from_end=True)
        tokenizer = self._tokenizer
        if len(text) > (most + ADDED_TOKENS) * tokenizer.longest_token:
            raise too_long(f"over {len(text) // tokenizer.longest_token:,}", most, self._length, advice)
        if len(tokenizer.head(text, most, self.most_chars)) < len(text):
            raise too_long(f"over {most:,}", most, self._length, advice)
        return self._within_limit(text)

    def shorten(self, text: str, keep: int, at_most: int, from_end: bool) -> str:
        """A part with the text's first or last `keep` tokens, that `at_most` of the longest would cover."""
        tokenizer = self._tokenizer
        chars = at_most * tokenizer.longest_token
        if from_end:
            return self._within_limit(tokenizer.tail(text[-chars:], keep, self.most_chars))
        return self._within_limit(tokenizer.head(text[:chars], keep, self.most_chars))

    def _within_limit(self, text: str) -> str:
        if len(text) > self.most_chars:
            raise InvalidArgument(
                f"the prompt's tokens stand for over {self.most_chars:,} characters, which is this model's "
                "limit; take out long runs of blanks or signs, or send token ids"
            )
        return text


def too_long(count: str, most: int, max_model_len: int, advice: str) -> InvalidArgument:
    answer = ", the answer included" if most < max_model_len else ""
    return InvalidArgument(
        f"the prompt has {count} tokens and this model takes {max_model_len:,}{answer}; {advice}"
    )
