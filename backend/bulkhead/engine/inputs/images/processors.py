"""Each family's rules for resizing a picture into tiles, and for the text that goes around them.

Pixels and text must equal those of transformers' processors, so each rounding follows theirs. `split` runs in
the sandbox, and gives one more text than tiles: the first goes before the first tile.
"""

import math
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from bulkhead.errors import InvalidArgument

if TYPE_CHECKING:
    from PIL.Image import Image

Split: TypeAlias = "tuple[list[str], list[Image]]"


class Idefics3(Struct, tag=True, frozen=True):
    """SmolVLM's too: a grid of square tiles, and then the whole picture in one more."""

    resample: int
    tile_size: int
    longest_edge: int | None
    """None leaves the picture at about its own size."""
    splits: bool

    MAX_EDGE = 4096

    def split(self, image: "Image") -> Split:
        side, mark = self.tile_size, "<fake_token_around_image>"
        if self.longest_edge:
            image = image.resize(self._scaled(*image.size, self.longest_edge), self.resample)
        elif max(image.size) > self.MAX_EDGE and self.splits:
            raise InvalidArgument(f"has a side of over {self.MAX_EDGE:,} pixels, and do_resize is off")
        texts, tiles, line_end = [], [], ""
        if self.splits:
            image = image.resize(self._whole_tiles(*image.size), self.resample)
        if self.splits and image.size != (side, side):
            for top in range(0, image.height, side):
                for left in range(0, image.width, side):
                    line_end = "\n" if top and not left else ""
                    texts.append(f"{line_end}{mark}<row_{top // side + 1}_col_{left // side + 1}>")
                    tiles.append(image.crop((left, top, left + side, top + side)))
            line_end = "\n\n"
        whole = image.resize((side, side), self.resample)
        return [*texts, f"{line_end}{mark}<global-img>", mark], [*tiles, whole]

    def _scaled(self, width: int, height: int, longest: int) -> tuple[int, int]:
        is_wide = width >= height
        width, height = _with_longest_side(width, height, longest)
        if is_wide:
            height = max(height + height % 2, 1)
        else:
            width = max(width + width % 2, 1)
        if max(width, height) > self.MAX_EDGE:
            width, height = _with_longest_side(width, height, self.MAX_EDGE)
        return max(width, 1), max(height, 1)

    def _whole_tiles(self, width: int, height: int) -> tuple[int, int]:
        side = self.tile_size
        width, height = _with_longest_side(width, height, math.ceil(max(width, height) / side) * side)
        return max(math.ceil(width / side), 1) * side, max(math.ceil(height / side), 1) * side


def _with_longest_side(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


class Qwen2VL(Struct, tag=True, frozen=True):
    """One tile of about the picture's own size and shape."""

    resample: int
    token_size: int
    min_pixels: int
    max_pixels: int

    MAX_RATIO = 200

    def split(self, image: "Image") -> Split:
        unit, area = self.token_size, image.width * image.height
        if max(image.size) / min(image.size) > self.MAX_RATIO:
            raise InvalidArgument(f"is over {self.MAX_RATIO} times as long as it is wide; crop it")
        columns, rows = (round(side / unit) for side in image.size)
        if columns * rows * unit**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            columns, rows = (max(1, math.floor(side / shrink / unit)) for side in image.size)
        elif columns * rows * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            columns, rows = (math.ceil(side * grow / unit) for side in image.size)
        return ["", ""], [image.resize((columns * unit, rows * unit), self.resample)]


class PanAndScan(Struct, frozen=True):
    min_crop_size: int
    max_crops: int
    min_ratio: float

    def crops(self, image: "Image") -> "list[Image]":
        """A long picture, cut across into nearly square parts."""
        long, short = max(image.size), min(image.size)
        count = min(math.floor(long / short + 0.5), long // self.min_crop_size)
        length = math.ceil(long / min(max(count, 2), self.max_crops))
        if long / short < self.min_ratio or min(length, short) < self.min_crop_size:
            return []
        parts = [(start, min(start + length, long)) for start in range(0, long, length)]
        if image.width >= image.height:
            return [image.crop((start, 0, end, short)) for start, end in parts]
        return [image.crop((0, start, short, end)) for start, end in parts]


class Gemma3(Struct, tag=True, frozen=True):
    """The whole picture in one square tile."""

    resample: int
    tile_size: int
    opener: str
    closer: str
    pan_and_scan: PanAndScan | None

    def split(self, image: "Image") -> Split:
        crops = self.pan_and_scan.crops(image) if self.pan_and_scan else []
        before, after = f"\n\n{self.opener}", f"{self.closer}\n\n"
        texts = [before, after]
        if crops:
            # The model was trained on these words.
            texts = [
                f"Here is the original image {before}",
                f"{after} and here are some crops to help you see better {before}",
                *[f"{after} {before}"] * (len(crops) - 1),
                after,
            ]
        return texts, [part.resize((self.tile_size,) * 2, self.resample) for part in (image, *crops)]


class Gemma4(Struct, tag=True, frozen=True):
    """The largest tile of the picture's shape that has at most `max_tokens` tokens."""

    resample: int
    token_size: int
    max_tokens: int
    opener: str
    closer: str

    def split(self, image: "Image") -> Split:
        unit = self.token_size
        scale = math.sqrt(self.max_tokens * unit**2 / (image.width * image.height))
        columns, rows = (math.floor(scale * side / unit) for side in image.size)
        if not (columns and rows):
            line = min(max(image.size) // min(image.size), self.max_tokens)
            columns, rows = (line, 1) if image.width > image.height else (1, line)
        return [self.opener, self.closer], [image.resize((columns * unit, rows * unit), self.resample)]


AnyProcessor = Idefics3 | Qwen2VL | Gemma3 | Gemma4
