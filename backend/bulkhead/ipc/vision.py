"""What the stub and the ranks tell each other of images.

The stub turns a picture into *tiles* of pixels. The ranks run each tile through the model's vision *tower*,
which gives one embedding for each of the tile's tokens. They keep those in private memory under a key that
the stub chose, until the stub frees it. New ranks have no tiles, so after a swap the stub sends them again.
"""

from typing import Literal

from msgspec import Struct

MAX_UNFINISHED_TILES = 4
"""How many tiles may be between their first block and their last. Each holds a state for every patch."""
_LEAST_CACHE_TOKENS = 16_384

Processor = Literal["idefics3", "smolvlm", "qwen2_vl", "gemma3", "gemma4"]
"""Whose rules resize a picture and expand its placeholder. Qwen3-VL and Qwen3.5 follow Qwen2-VL's."""


class VisionSpec(Struct, frozen=True, kw_only=True):
    """All that the stub needs of a tower's part of `config.json`."""

    processor: Processor
    image_token_id: int
    """What stands in a prompt for each of a tile's tokens. Outside a span it is a token like any other."""
    patch_size: int
    merge_size: int
    """A square of `merge_size` patches a side, each of `patch_size` pixels a side, makes one token."""
    tile_size: int = 0
    """The side of every tile, in pixels. If 0, each side is any multiple of `token_size`."""
    max_tile_tokens: int
    blocks: int
    width: int
    block_weights: int
    """The tower has `blocks` blocks, each with so many weights, and a patch's state has `width` numbers."""
    feature_size: int
    """How many numbers the ranks keep for each token of a finished tile."""
    mrope: bool = False
    """Steps need `Step.rope_shifts`."""
    bidirectional: bool = False
    """A tile's tokens see each other in the language model, so a step never ends within a tile. It may
    begin within one, after a prefix hit."""

    @property
    def token_size(self) -> int:
        """The side, in pixels, of the square that one token stands for."""
        return self.patch_size * self.merge_size

    def block_flops(self, tokens: int) -> int:
        """The arithmetic of one block on a tile of so many tokens. A block with windows does less."""
        patches = tokens * self.merge_size**2
        return 2 * patches * self.block_weights + 4 * patches**2 * self.width

    def cache_tokens(self, step_tokens: int) -> int:
        """The largest tile can be encoded beside all that a step uses."""
        return max(_LEAST_CACHE_TOKENS, step_tokens) + self.max_tile_tokens

    def stored_numbers(self, step_tokens: int) -> int:
        """The most that a rank holds of tiles, with one step's copy. Patches of Qwen's also have angles."""
        unfinished = min(MAX_UNFINISHED_TILES * self.max_tile_tokens, self.cache_tokens(step_tokens))
        states = unfinished * self.merge_size**2 * self.width * 5 // 4
        return states + (self.cache_tokens(step_tokens) + step_tokens) * self.feature_size


class LoadedTower(Struct, frozen=True):
    cache_tokens: int
    """The ranks have room for tiles, finished or not, of this many tokens in all. The stub keeps to it."""
    seconds_per_flop: float
    """In the warm-up, by `VisionSpec.block_flops`."""


class Tile(Struct, frozen=True):
    """The tower takes `(pixel * rescale - mean) / std`."""

    height: int
    width: int
    pixels: bytes
    """[height, width, 3] of uint8, RGB."""
    rescale: float = 1 / 255
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)


class EncodeTile(Struct, tag=True):
    """Run the tower's blocks from `first_block` up to `end_block`, which is left out, on one tile.

    A tile's ranges follow each other from 0 to `VisionSpec.blocks`, with any commands between them. Any later
    step may then use it. The answer is a `StepOutput` that has only a digest. In a pipeline the first stage
    does the work, and the others answer at once.
    """

    key: int
    """Not negative. A key that is in use may begin again, with any tile."""
    first_block: int
    end_block: int
    tile: Tile | None = None
    """Given if, and only if, `first_block` is 0."""
    free: list[int] = []
    """Keys to forget first, finished or not. Earlier steps may still be using them, and no later one may."""


class ImageSpan(Struct, array_like=True):
    """Adjacent tokens of one sequence that take their embeddings from one tile."""

    first: int
    """The index in `Step.tokens`."""
    count: int
    key: int
    offset: int
    """How many of the tile's tokens come before these."""
    rows: int
    columns: int
    """The whole tile's tokens, which go row by row."""


def rope_shift(rows: int, columns: int) -> int:
    """How many positions a tile saves under M-RoPE, where it takes only as many as its longer side."""
    return rows * columns - max(rows, columns)
