"""Has a request's images decoded in the sandbox, and puts their tokens into its prompt."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import chain
from typing import Any

import msgspec

from bulkhead import limits
from bulkhead.engine.core.prompt_tiles import PromptTile, PromptTiles
from bulkhead.engine.inputs.images.config import ProcessorConfig
from bulkhead.engine.inputs.images.packed import PackedImage, pack_images
from bulkhead.engine.inputs.sandbox import NeedsNextTier, Sandbox
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.ipc.vision import Tile, VisionSpec

_TIER_PIXELS = (4 << 20, limits.MAX_IMAGE_PIXELS)
_TIER_CPU_S = (2, limits.IMAGE_CPU_S)


@dataclass(frozen=True, slots=True)
class DecodedImage:
    texts: list[str]
    """What goes before each tile, and after the last."""
    tiles: list[PromptTile]
    """They have no place yet."""

    @property
    def num_bytes(self) -> int:
        return sum(len(tile.image.pixels) for tile in self.tiles)

    @property
    def num_tokens(self) -> int:
        return sum(tile.num_tokens for tile in self.tiles)


class ImagePreprocessor:
    """Safe to use from several threads.

    A prompt is expanded in two stages. Each placeholder becomes its image's text, with one image token for
    each tile, and that is tokenized: the text may merge with its neighbours. Then each of those tokens grows.
    """

    def __init__(
        self,
        spec: VisionSpec,
        config: ProcessorConfig,
        tokenizer: Tokenizer | None,
        max_images: int,
        step_tokens: int,
    ) -> None:
        self._spec, self._config, self._tokenizer = spec, config, tokenizer
        self._max_images, self._step_tokens = max_images, step_tokens
        self.max_tokens = config.max_tokens
        self._image_token = tokenizer.added.get(spec.image_token_id) if tokenizer else None
        self._placeholder = config.placeholder or self._image_token
        self._sandboxes = [
            Sandbox(
                cpu_s, final=cpu_s == _TIER_CPU_S[-1], memory=limits.IMAGE_SANDBOX_BYTES, advice="shrink it"
            )
            for cpu_s in _TIER_CPU_S
        ]

    def pack(self, sources: list[Any]) -> list[PackedImage]:
        if len(sources) > self._max_images:
            raise InvalidArgument(
                f"the request has {len(sources):,} images and this model allows {self._max_images:,} "
                "(limit_mm_per_prompt); send fewer"
            )
        return pack_images(sources)

    def decode(self, what: str, image: PackedImage, salt: str | None, tier: int) -> DecodedImage:
        """Requests share encoded tiles only if their `salt` is equal."""
        from bulkhead.engine.inputs.images.decoding import make_tiles

        config, unit = self._config, self._spec.token_size
        made = self._sandboxes[tier].call(
            what, make_tiles, *image, msgspec.to_builtins(config.processor), _TIER_PIXELS[tier]
        )
        if made is None:
            raise NeedsNextTier
        texts, tiles = made[0], []
        for height, width, pixels, digest in made[1]:
            if salt is not None:
                digest = blake2b(digest + salt.encode(), digest_size=len(digest)).digest()
            pixels = Tile(height, width, pixels, config.rescale, config.mean, config.std)
            tiles.append(PromptTile(0, height // unit, width // unit, digest, pixels))
            self._check_tile(what, tiles[-1].num_tokens)
        return DecodedImage(texts, tiles)

    def _check_tile(self, what: str, num_tokens: int) -> None:
        if num_tokens > self._spec.max_tile_tokens:
            raise InvalidArgument(
                f"{what} takes {num_tokens:,} tokens and the limit is {self._spec.max_tile_tokens:,}; crop it"
            )
        if self._spec.bidirectional and num_tokens > self._step_tokens:
            raise Unsupported(
                f"{what} takes {num_tokens:,} tokens, which this model must compute in one step; "
                f"raise max_num_batched_tokens, which is {self._step_tokens:,}"
            )

    def mark_text(self, text: str, images: Sequence[DecodedImage]) -> str:
        if not (self._image_token and self._placeholder):
            raise Unsupported(
                f"the tokenizer has no special token {self._spec.image_token_id} for images; send token ids"
            )
        self._check_count(text.count(self._placeholder), images)
        marked = (self._image_token.join(image.texts) for image in images)
        first, *others = text.split(self._placeholder)
        return "".join([first, *chain.from_iterable(zip(marked, others, strict=True))])

    def mark_ids(self, ids: "array[int]", images: Sequence[DecodedImage]) -> "array[int]":
        """Ids from transformers' processor, which has expanded them already, are taken too."""
        token, tiles = self._spec.image_token_id, _tiles_of(images)
        if ids.count(token) == sum(tile.num_tokens for tile in tiles):
            runs = [(array("i", [token]) * tile.num_tokens, [token]) for tile in tiles]
            return self._replace(ids, token, runs)
        placeholder = self._encode(self._config.placeholder)[0] if self._config.placeholder else token
        self._check_count(ids.count(placeholder), images)
        marked = []
        for image in images:
            parts = [part for text in image.texts for part in (token, *self._encode(text))]
            marked.append((array("i", [placeholder]), parts[1:]))
        return self._replace(ids, placeholder, marked)

    def expand(
        self, ids: list[int], images: Sequence[DecodedImage], truncated: bool
    ) -> tuple[list[int], PromptTiles]:
        """`ids` have one image token for each tile."""
        token, tiles = self._spec.image_token_id, _tiles_of(images)
        if truncated and ids.count(token) < len(tiles):
            raise InvalidArgument(
                "truncate_prompt_tokens would cut an image; raise it, or shorten the prompt"
            )
        if ids.count(token) != len(tiles):
            raise InvalidArgument(f"the prompt has {self._image_token or token} outside an image; remove it")
        expanded: list[int] = []
        placed, start = [], 0
        for tile in tiles:
            at = ids.index(token, start)
            expanded += ids[start:at]
            placed.append(replace(tile, start=len(expanded)))
            expanded += [token] * tile.num_tokens
            start = at + 1
        return expanded + ids[start:], PromptTiles(placed)

    def _replace(
        self, ids: "array[int]", first: int, changes: "list[tuple[array[int], list[int]]]"
    ) -> "array[int]":
        """Each run that is taken out begins with the token `first`."""
        result, start = array("i"), 0
        for old, new in changes:
            at = ids.index(first, start)
            if ids[at : at + len(old)] != old:
                raise InvalidArgument("the prompt's runs of image tokens do not fit its images' sizes")
            result += ids[start:at] + array("i", new)
            start = at + len(old)
        return result + ids[start:]

    def _encode(self, text: str) -> list[int]:
        if text and not self._tokenizer:
            raise Unsupported("this model has no tokenizer, so its images' tokens must come expanded")
        return self._tokenizer.encode(text, False) if text and self._tokenizer else []

    def _check_count(self, found: int, images: Sequence[DecodedImage]) -> None:
        if found != len(images):
            name = self._placeholder or f"the token {self._spec.image_token_id}"
            raise InvalidArgument(
                f"the request has {len(images):,} image(s) and its prompt has {found:,} placeholder(s); "
                f"write {name} once for each image, or in messages give each an image part"
            )

    def close(self) -> None:
        for sandbox in self._sandboxes:
            sandbox.close()


def _tiles_of(images: Sequence[DecodedImage]) -> list[PromptTile]:
    return [tile for image in images for tile in image.tiles]
