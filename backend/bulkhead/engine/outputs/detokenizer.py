"""One sample's text, a token at a time, at a cost that does not grow with its length."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Sequence

from bulkhead.engine.inputs.tokenizer.tokenizer import Tokenizer
from bulkhead.sampling_params import SamplingParams

_PLACEHOLDERS = re.compile("[\ud800-\udfff]")


class IncrementalDetokenizer:
    """Holds back part of a character, and whatever may yet turn out to start a stop string."""

    __slots__ = (
        "_after_added",
        "_held",
        "_opening",
        "_params",
        "_partial",
        "_stops",
        "_token_stops",
        "_tokenizer",
        "stop_string",
        "stopped",
    )

    def __init__(
        self, tokenizer: Tokenizer | None, prompt_ids: Sequence[int], params: SamplingParams
    ) -> None:
        self.stopped = False
        self.stop_string: str | None = None
        """The one that has ended the text."""
        self._tokenizer = tokenizer if params.detokenize else None
        self._params = params
        self._stops = sorted(params.stop)
        self._token_stops: Sequence[str] = ()
        """The stop strings, with a placeholder for each skipped token in them that has come so far."""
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
            return self._skip(token, tokenizer.added[token], may_stop)
        piece = tokenizer.opening_piece(token) if self._opening else tokenizer.piece(token)
        self._opening = False
        if not (self._params.spaces_between_special_tokens or self._params.skip_special_tokens):
            if self._after_added and token in tokenizer.added:
                piece = tokenizer.added[token].encode()
            self._after_added = token in tokenizer.added
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._visible(self._screen(text, may_stop)) if self._stops else text

    def flush(self) -> str:
        """What was held back, once the sample has ended."""
        held = "" if self._params.include_stop_str_in_output else self._held
        rest = "" if self.stopped else held + self._partial.decode(errors="replace")
        self._held, self._partial = "", b""
        return self._visible(rest)

    def _skip(self, token: int, name: str, may_stop: bool) -> str:
        """A skipped token has no text, yet it counts in a stop string that spells it in full.

        It is screened as a placeholder of surrogates, which no text holds. By its name, `<|end|>` would
        also match the stop string `end`.
        """
        stops = self._params.stop
        if not any(name in stop for stop in stops):
            return ""
        placeholder = chr(0xD800 + (token >> 10)) + chr(0xDC00 + (token & 0x3FF))
        self._token_stops = [stop.replace(name, placeholder) for stop in self._token_stops or stops]
        self._stops = sorted({*stops, *self._token_stops})
        return self._visible(self._screen(placeholder, may_stop))

    def _visible(self, text: str) -> str:
        return _PLACEHOLDERS.sub("", text) if self._token_stops else text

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
                self.stopped, found = True, window[start:end]
                spelled = dict(zip(self._token_stops, self._params.stop, strict=False))
                self.stop_string = spelled.get(found, found)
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
