"""What a model can still serve once it has lost a device, and its KV cache or its vision tower with it."""

from bisect import bisect_right
from typing import NamedTuple

from bulkhead.engine.core.scheduler import SchedulerConfig
from bulkhead.engine.core.sequence import Sequence
from bulkhead.errors import Unavailable
from bulkhead.ipc.cache_groups import blocks_for_sequence

_DEGRADED = "the model has lost a device, and until it is reloaded"


class Capacity(NamedTuple):
    """Its errors are `Unavailable`, since the request is sound and another replica can serve it."""

    max_length: int
    takes_images: bool

    @classmethod
    def of(cls, config: SchedulerConfig, max_model_len: int) -> "Capacity":
        def blocks_for(length: int) -> int:
            return blocks_for_sequence(config.cache_groups, length, config.step_tokens, config.block_size)

        if config.cache_groups:
            max_model_len = bisect_right(range(1, max_model_len + 1), config.blocks - 1, key=blocks_for)
        return cls(max_model_len, config.vision is not None)

    def refusal(self, sequence: Sequence) -> Unavailable | None:
        """Why the sequence can get no further token, if it cannot."""
        if sequence.tiles and not self.takes_images:
            return Unavailable(f"{_DEGRADED} it has no room for its vision tower, and takes no images")
        if len(sequence.tokens) + sequence.generates > self.max_length:
            return Unavailable(
                f"{_DEGRADED} its KV cache holds {self.max_length:,} tokens of one sequence; "
                "this request needs more"
            )
        return None

    def limit(self, sequence: Sequence) -> None:
        """Keep the scheduler from taking it past what the cache holds."""
        if sequence.generates:
            sequence.max_length = min(sequence.max_length, self.max_length)
