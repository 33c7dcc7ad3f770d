"""A checkpoint's tokenizer. Each token stands for fixed bytes, so decoding never looks back."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import tokenizers

from bulkhead.engine.text.loading import TokenizerFiles

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the others, in order, from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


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
        left = self.files.config.get("truncation_side") == "left"
        # One token to spare, since the last of a shortened text may be part of a word.
        chars = (most + 1) * self.longest_token
        ids = self.encode(text[-chars:] if left else text[:chars])
        start, end = self.start_tokens, len(ids) - self._end_tokens
        surplus = max(min(len(ids) - most, end - start), 0)
        return ids[:start] + ids[start + surplus :] if left else ids[: end - surplus] + ids[end:]

    def encode_each(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        # The library's batch calls are the ones that release the GIL.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        kept = [token for token in ids if not (skip_special_tokens and token in self.special_ids)]
        pieces = [*map(self.opening_piece, kept[:1]), *map(self.piece, kept[1:])]
        return b"".join(pieces).decode(errors="replace")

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
