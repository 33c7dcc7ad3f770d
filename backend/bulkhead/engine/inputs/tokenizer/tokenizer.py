"""A checkpoint's tokenizer. Each token stands for fixed bytes, so decoding never looks back."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers

from bulkhead.engine.inputs.tokenizer.files import TokenizerFiles
from bulkhead.engine.inputs.tokenizer.pairs import PairTemplate
from bulkhead.errors import InvalidArgument

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the others, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

# The library takes about 130 bytes for each byte of a text, so a long one is counted a window at a time.
_WINDOW_CHARS = 1 << 15
_SHORT_CHARS = 4 * _WINDOW_CHARS
_SPACE_AFTER_WORD_REVERSED = re.compile(r" \S")
# A run of digits or of one character is split from its start, in threes or in powers of two.
_RUN_PERIOD = 3 * 256
_BATCH = 32


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        self._backend: tokenizers.Tokenizer = files.backend
        vocabulary: dict[str, int] = self._backend.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        """No token covers more characters than this."""
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {token: entry.content for token, entry in added.items()}
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self.eos_id = vocabulary.get(files.named_tokens.get("eos_token", ""))
        marks = self._backend.encode("a").special_tokens_mask
        self.start_tokens: int = marks.index(0) if 0 in marks else len(marks)
        """How many tokens `encode` puts before a text."""
        self._end_tokens: int = marks[::-1].index(0) if 0 in marks else 0
        self.truncates_left = files.config.get("truncation_side") == "left"
        length = files.config.get("model_max_length")
        self.max_length = length if type(length) is int and length > 0 else None
        # What a token adds to a text shows when it is decoded after an ordinary one.
        plain = (token for token in range(self.size) if token not in added)
        self._anchor = next((token for token in plain if self._raw([token]).isalpha()), 0)
        self._anchor_chars = len(self._raw([self._anchor]))
        self._pieces: list[bytes | None] = [None] * self.size

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(TokenizerFiles(folder))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_each([text], add_special_tokens)[0]

    def encode_at_most(self, text: str, most: int) -> list[int]:
        """Cut as transformers does: on the tokenizer's `truncation_side`, within the start and end tokens."""
        ids = self.encode(text)
        start, end = self.start_tokens, len(ids) - self._end_tokens
        surplus = max(min(len(ids) - most, end - start), 0)
        if self.truncates_left:
            return ids[:start] + ids[start + surplus :]
        return ids[: end - surplus] + ids[end:]

    def encode_pair(
        self, first: str, second: str, most: int, most_of_second: int | None
    ) -> tuple[list[int], int]:
        """As `PairTemplate.join`."""
        first_ids, second_ids = self.encode_each([first, second], False)
        return self._pair_template.join(first_ids, second_ids[:most_of_second], most, self.truncates_left)

    @cached_property
    def _pair_template(self) -> PairTemplate:
        inputs = self.files.config.get("model_input_names")
        return PairTemplate.of(self._backend, not isinstance(inputs, list) or "token_type_ids" in inputs)

    def encode_each(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # The library's batch calls are the ones that release the GIL. They share one pool of threads.
        try:
            found = [
                encoding.ids
                for at in range(0, len(texts), _BATCH)
                for encoding in self._backend.encode_batch_fast(
                    texts[at : at + _BATCH], add_special_tokens=add_special_tokens
                )
            ]
        except BaseException as error:
            # The class cannot be imported.
            if type(error).__name__ != "PanicException":
                raise
            raise InvalidArgument(
                "this model's tokenizer fails on the text; change the text, or send token ids"
            ) from None
        # A text that a client has rendered may bring its own start token.
        doubled = [self.files.single_start] * 2 if add_special_tokens else None
        return [ids[1:] if ids[:2] == doubled else ids for ids in found]

    def head(self, text: str, tokens: int, most_chars: int) -> str:
        """A start of `text` with the same first `tokens` tokens, and more. All of it, if none is found."""
        return text[: self._reach(text, tokens, most_chars, from_end=False)]

    def tail(self, text: str, tokens: int, most_chars: int) -> str:
        """The same for its end."""
        cut = len(text) - self._reach(text, tokens, most_chars, from_end=True)
        # A word's tokens depend on where it starts, but not on the words before it.
        earliest = max(cut - _SHORT_CHARS, 0) // _RUN_PERIOD * _RUN_PERIOD
        space = _SPACE_AFTER_WORD_REVERSED.search(text[earliest:cut][::-1])
        return text[cut - space.start() - 1 if space else earliest :]

    def _reach(self, text: str, tokens: int, most_chars: int, from_end: bool) -> int:
        """How many characters surely hold more than `tokens` tokens, looking at `most_chars` at most."""
        if len(text) > max(_SHORT_CHARS, tokens):
            # A window's edge may cut a token, or a word that is too long to have tokens, into many.
            spare = max(self.longest_token, 128)
            for seen in range(0, min(len(text), most_chars), _WINDOW_CHARS):
                start = len(text) - seen - _WINDOW_CHARS if from_end else seen
                tokens -= len(self.encode(text[max(start, 0) : start + _WINDOW_CHARS], False)) - spare
                if tokens < 0:
                    return min(seen + _WINDOW_CHARS, len(text))
        return len(text)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        kept = [token for token in ids if not (skip_special_tokens and token in self.special_ids)]
        pieces = [*map(self.opening_piece, kept[:1]), *map(self.piece, kept[1:])]
        return b"".join(pieces).decode(errors="replace")

    def names(self, ids: Iterable[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._backend.id_to_token(token) or "" for token in ids]

    def token_text(self, token: int) -> str:
        """The token as it reads within a text. Part of a character reads as U+FFFD."""
        return self.piece(token).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """The bytes that the token adds to a text. An id with no token adds none."""
        if not 0 <= token < self.size:
            return b""
        piece = self._pieces[token]
        if piece is None:
            text = self._raw([self._anchor, token])[self._anchor_chars :]
            piece = self._pieces[token] = self._bytes(token, text)
        return piece

    def opening_piece(self, token: int) -> bytes:
        """The same at the very start of a text, where SentencePiece drops the space that it added."""
        return self._bytes(token, self._raw([token])) if 0 <= token < self.size else b""

    def _raw(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _bytes(self, token: int, text: str) -> bytes:
        """The library hides part of a character behind U+FFFD; the token's name still spells it."""
        if "\ufffd" not in text:
            return text.encode()
        name = self._backend.id_to_token(token) or ""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        if token in self.added:
            return name.encode()
        return bytes(map(_BYTE_OF.__getitem__, name)) if _BYTE_OF.keys() >= set(name) else text.encode()
