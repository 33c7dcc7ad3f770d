"""What a layer keeps of a sequence's past. Each layer declares its specs, with its rank's own sizes.

A new kind of paged cache is one more class in the `CacheSpec` union. Its methods tell the KV cache manager
what a step reads, and `models/caches.py` lays out its tensors.
"""

from msgspec import Struct


class _PagedSpec(Struct, frozen=True, tag=True):
    """Something for every position, unless a subclass reads fewer."""

    @property
    def width(self) -> int:
        """How many numbers it holds for a position."""
        raise NotImplementedError

    def first_needed(self, position: int) -> int:
        """The oldest position that the token at `position` reads. It never falls as `position` grows."""
        return 0

    def max_needed(self, num_tokens: int, length: int) -> int:
        """The most positions that `num_tokens` adjacent tokens read, in a sequence of `length`."""
        return length


class KeysAndValuesSpec(_PagedSpec, frozen=True):
    kv_heads: int
    head_size: int

    @property
    def width(self) -> int:
        return 2 * self.kv_heads * self.head_size


class FullAttentionSpec(KeysAndValuesSpec, frozen=True):
    """The keys and values of every position."""


class SlidingWindowSpec(KeysAndValuesSpec, frozen=True):
    """The keys and values of the last `window` positions, a token's own included."""

    window: int

    def first_needed(self, position: int) -> int:
        return max(0, position - self.window + 1)

    def max_needed(self, num_tokens: int, length: int) -> int:
        return min(self.window - 1 + num_tokens, length)


class ChunkedAttentionSpec(KeysAndValuesSpec, frozen=True):
    """The keys and values since the last multiple of `chunk`."""

    chunk: int

    def first_needed(self, position: int) -> int:
        return position - position % self.chunk

    def max_needed(self, num_tokens: int, length: int) -> int:
        return min(self.chunk - 1 + num_tokens, length)


class LatentSpec(_PagedSpec, frozen=True):
    """For every position, the vector from which all heads' keys and values follow, and the rotated key."""

    latent_size: int
    rope_size: int

    @property
    def width(self) -> int:
        return self.latent_size + self.rope_size


class IndexerSpec(_PagedSpec, frozen=True):
    """For every position, the key by which a sparse indexer scores it."""

    head_size: int

    @property
    def width(self) -> int:
        return self.head_size


CacheSpec = FullAttentionSpec | SlidingWindowSpec | ChunkedAttentionSpec | LatentSpec | IndexerSpec


def keeping_everything(spec: CacheSpec) -> CacheSpec:
    """The same cache with no window."""
    return FullAttentionSpec(spec.kv_heads, spec.head_size) if isinstance(spec, KeysAndValuesSpec) else spec


class StateSpec(Struct, frozen=True):
    """A recurrent state: float32 numbers that stand for all of a sequence's past. It has slots, not pages."""

    size: int
