"""One sample's text, a token at a time, at a cost that does not grow with its length."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from bulkhead.engine.text.tokenizer import Tokenizer
from bulkhead.sampling_params import SamplingParams


class TextStream:
    """Holds back part of a character, and whatever may yet turn out to start a stop string."""

    __slots__ = (
        "_after_added",
        "_held",
        "_opening",
        "_params",
        "_partial",
        "_stops",
        "_tokenizer",
        "stopped",
    )

    def __init__(
        self, tokenizer: Tokenizer | None, prompt_ids: Sequence[int], params: SamplingParams
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer if params.detokenize else None
        self._params = params
        self._stops = sorted(params.stop)
        self._partial = b""
        self._held = ""
        self._after_added = False
        skipped = tokenizer.special_ids if tokenizer and params.skip_special_tokens else frozenset()
        self._opening = skipped.issuperset(prompt_ids[:64]) and skipped.issuperset(prompt_ids)

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that is now safe to send. A stop string that ends here counts only if `may_stop`."""
        tokenizer = self._tokenizer
        if tokenizer is None or self.stopped:
            return ""
        if self._params.skip_special_tokens and token in tokenizer.special_ids:
            return ""
        piece = tokenizer.opening_piece(token) if self._opening else tokenizer.piece(token)
        self._opening = False
        if not (self._params.spaces_between_special_tokens or self._params.skip_special_tokens):
            if self._after_added and token in tokenizer.added:
                piece = tokenizer.added[token].encode()
            self._after_added = token in tokenizer.added
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._screen(text, may_stop) if self._stops else text

    def flush(self) -> str:
        """What was held back, once the sample has ended."""
        held = "" if self._params.include_stop_str_in_output else self._held
        rest = "" if self.stopped else held + self._partial.decode(errors="replace")
        self._held, self._partial = "", b""
        return rest

    def _screen(self, text: str, may_stop: bool) -> str:
        old = len(self._held)
        window = self._held + text
        include = self._params.include_stop_str_in_output
        if may_stop:
            # The match that ends first wins, so that the result does not depend on how tokens cut the text.
            matches = [
                (start + len(stop), start)
                for stop in self._stops
                if (start := window.find(stop, max(0, old - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start = min(matches)
                self.stopped = True
                return window[old:end] if include else window[:start]
        # A position that fails is never looked at again.
        safe = 0
        while safe < len(window) and not self._starts_a_stop(window[safe:]):
            safe += 1
        self._held = window[safe:]
        return text if include else window[:safe]

    def _starts_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
