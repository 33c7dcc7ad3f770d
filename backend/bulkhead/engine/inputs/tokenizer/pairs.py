"""Two texts as one input, framed and cut as transformers does it."""

from typing import NamedTuple, Self

import tokenizers


class PairTemplate(NamedTuple):
    """The tokens that stand before, between and after the two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type_between: int | None
    """How many of `between` have the first text's token type. None if all tokens have one type."""

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, has_token_types: bool) -> Self:
        """Seen in an example. The library's own cutting takes time and memory for every piece cut off."""
        example = backend.encode("a", "a")
        ids, length = example.ids, len(backend.encode("a", add_special_tokens=False))
        plain = [at for at, special in enumerate(example.special_tokens_mask) if not special]
        if not plain:
            return cls([], [], [], None)
        first_end, types = plain[0] + length, example.type_ids
        first_type = types.index(1) - first_end if has_token_types and 1 in types else None
        return cls(ids[: plain[0]], ids[first_end : plain[length]], ids[plain[-1] + 1 :], first_type)

    def join(self, first: list[int], second: list[int], most: int, cut_left: bool) -> tuple[list[int], int]:
        """About `most` ids at most, and the position from which they have token type 1, or 0 for none."""
        room = max(most - len(self.before) - len(self.between) - len(self.after), 0)
        # The longer text gives way first. If both must, it keeps the odd token.
        shorter = min(len(first), len(second), room // 2)
        keep = (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
        first, second = (
            ids[max(len(ids) - count, 0) :] if cut_left else ids[:count]
            for ids, count in zip((first, second), keep, strict=True)
        )
        ids = self.before + first
        second_type = 0 if self.first_type_between is None else len(ids) + self.first_type_between
        return ids + self.between + second + self.after, second_type
