"""How long a command may show no progress, given how fast the ranks have been."""

from collections import deque
from statistics import median_high

from bulkhead.messages import Command, LoadAdapter, Step

_MARGIN = 3
_SILENT_LAYERS = 4
"""Progress shows at every layer, but the output layer and sampling can take as long as several."""
_ADAPTER_BYTES_PER_S = 20e6


class Pace:
    def __init__(self, hang_timeout_s: float, layers: int, warm_up: list[tuple[int, float]]) -> None:
        self._hang_timeout_s = hang_timeout_s
        self._silent_share = min(1, _SILENT_LAYERS / layers)
        self._recent: dict[int, deque[float]] = {}
        """Seconds a token in the last few steps, by the number of bits in their token count."""
        for tokens, seconds in warm_up:
            self.note(tokens, seconds)

    def note(self, tokens: int, seconds: float) -> None:
        self._recent.setdefault(tokens.bit_length(), deque(maxlen=3)).append(seconds / tokens)

    def _predict(self, tokens: int) -> float:
        # A smaller step costs more for each token, so it errs towards patience.
        sizes = [size for size in self._recent if size <= tokens.bit_length()]
        return tokens * median_high(self._recent[max(sizes)]) if sizes else 0.0

    def allowance_s(self, command: Command) -> float:
        if isinstance(command, Step):
            return max(
                self._hang_timeout_s, _MARGIN * self._silent_share * self._predict(len(command.tokens))
            )
        if isinstance(command, LoadAdapter):
            size = sum(len(module.a.data) + len(module.b.data) for module in command.modules)
            return self._hang_timeout_s + size / _ADAPTER_BYTES_PER_S
        return self._hang_timeout_s
