"""Predicts a step's duration from recent steps, and derives its hang timeout and the prefill chunk size."""

from collections import deque
from operator import mul
from statistics import median_high

from bulkhead.ipc.messages import Command, LoadAdapter, Step, StepOutput
from bulkhead.ipc.vision import EncodeTile, LoadedTower

_MARGIN = 3
_LAYERS_PER_STALL = 4
"""Progress shows at every layer, but the output layer and sampling can take as long as several."""
_SENT_BYTES_PER_S = 20e6
_MAX_TIMEOUT_SCALE = 8
_STALL_MEMORY_S = 60
_CHUNK_S = 0.2
_CHUNK_DECODE_STEPS = 4
"""A chunk takes at least as long as this many one-token steps, or reading the weights would dominate it."""
_MIN_CHUNK_TOKENS = 16
_ENCODER_SLICES = 9
"""Enough to remember one of Qwen2.5-VL's blocks without windows, which is every eighth."""


class StepTimeout:
    """The unit of work is one token with no context. A token with a long context counts for more."""

    def __init__(
        self,
        hang_timeout_s: float,
        layers: int,
        hidden_size: int,
        warm_up: list[tuple[int, float]],
        tower: LoadedTower | None = None,
    ) -> None:
        self._hang_timeout_s = hang_timeout_s
        self._stall_fraction = min(1, _LAYERS_PER_STALL / layers)
        # Attention over about this much context takes as long as the rest of a layer.
        self._doubling_context = 3 * hidden_size
        self._recent: dict[int, deque[float]] = {}
        """Seconds per unit of work in the last few steps, bucketed by the bit length of their work."""
        for tokens, seconds in warm_up:
            self._record_work(tokens, seconds)
        self._chunk_rates = deque([min(seconds / tokens for tokens, seconds in warm_up)], maxlen=3)
        self._stall_s = self._stall_expiry = 0.0
        self._encoder_rates = deque([tower.seconds_per_flop] if tower else [], maxlen=_ENCODER_SLICES)

    def _work(self, step: Step) -> float:
        context = sum(map(mul, step.num_scheduled_tokens, step.positions))
        return len(step.tokens) + context / self._doubling_context

    def _drafter_work(self, step: Step) -> float:
        """Of a draft model's largest pass, whose layers are taken to be no slower than the model's."""
        tokens = step.drafting.catch_up_tokens if step.drafting else 0
        return tokens and tokens * (1 + max(step.positions) / self._doubling_context)

    def record_step(self, step: Step, seconds: float, output: StepOutput | None = None) -> None:
        """Only the model's own pass counts: neither the drafting, nor room that it left empty."""
        work, tokens = self._work(step), len(step.tokens)
        if output and output.verified:
            tokens -= sum(step.num_samples) - len(output.tokens)
            work = work * tokens / len(step.tokens)
            # The two clocks differ, and on a GPU the drafting may have begun before the last answer came.
            seconds = max(seconds - output.draft_s, min(seconds, output.model_s))
        self._record_work(work, seconds)
        if min(tokens, max(step.num_scheduled_tokens)) >= _MIN_CHUNK_TOKENS:
            self._chunk_rates.append(seconds / work)

    def _record_work(self, work: float, seconds: float) -> None:
        self._recent.setdefault(int(work).bit_length(), deque(maxlen=3)).append(seconds / work)

    def record_stall(self, stall_s: float, now: float) -> None:
        """Some work finished after `stall_s` without progress. Allow for more like it for a while."""
        if 2 * stall_s >= self._recent_stall_s(now):
            self._stall_s = max(stall_s, self._recent_stall_s(now))
            self._stall_expiry = now + _STALL_MEMORY_S

    def _recent_stall_s(self, now: float) -> float:
        return self._stall_s if now < self._stall_expiry else 0.0

    def _predict(self, work: float) -> float:
        # Smaller steps cost more per token, so their rate errs toward a longer timeout.
        sizes = [size for size in self._recent if size <= int(work).bit_length()]
        return work * median_high(self._recent[max(sizes)]) if sizes else 0.0

    def predict_s(self, step: Step) -> float:
        return self._predict(self._work(step))

    def chunk_tokens(self, position: int) -> int:
        """How much of a long prompt to compute in one step, so that other streams hardly wait for it."""
        seconds = max(_CHUNK_S, _CHUNK_DECODE_STEPS * self._predict(1))
        work = seconds / max(median_high(self._chunk_rates), 1e-9)
        return max(_MIN_CHUNK_TOKENS, int(work / (1 + position / self._doubling_context)))

    @property
    def encoder_slice_flops(self) -> float:
        """How much of the vision tower's work to send at once, so that streams hardly wait for it."""
        return max(_CHUNK_S, _CHUNK_DECODE_STEPS * self._predict(1)) / median_high(self._encoder_rates)

    def record_encode(self, flops: int, seconds: float) -> None:
        # A small tile's time is mostly overhead, and says nothing of a large one's.
        if seconds > _CHUNK_S / 4 or flops > self.encoder_slice_flops / 4:
            self._encoder_rates.append(max(seconds, 1e-6) / flops)

    def for_encode(self, command: EncodeTile, flops: int, now: float, timeout_scale: int) -> float:
        """As `for_command`. Cutting patches, and merging them, may each take as long as a block."""
        base_s = max(self._hang_timeout_s, 2 * _MARGIN * flops * max(self._encoder_rates))
        base_s += len(command.tile.pixels) / _SENT_BYTES_PER_S if command.tile else 0
        return self._stretched(base_s, now, timeout_scale)

    def for_command(self, command: Command, now: float, timeout_scale: int = 1) -> float:
        """Seconds without progress after which this command counts as hung."""
        base_s = self._hang_timeout_s
        if isinstance(command, Step):
            work = self._work(command) + self._drafter_work(command)
            base_s = max(base_s, _MARGIN * self._stall_fraction * self._predict(work))
        elif isinstance(command, LoadAdapter):
            size = sum(len(module.a.data) + len(module.b.data) for module in command.modules)
            base_s += size / _SENT_BYTES_PER_S
        return self._stretched(base_s, now, timeout_scale)

    def _stretched(self, base_s: float, now: float, timeout_scale: int) -> float:
        return min(timeout_scale * max(base_s, 2 * self._recent_stall_s(now)), _MAX_TIMEOUT_SCALE * base_s)
