"""A checkpoint's image processor, from its files and from `mm_processor_kwargs`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bulkhead import values
from bulkhead.engine.inputs.images.processors import (
    AnyProcessor,
    Gemma3,
    Gemma4,
    Idefics3,
    PanAndScan,
    Qwen2VL,
)
from bulkhead.errors import Unsupported
from bulkhead.files import read_object
from bulkhead.ipc.vision import VisionSpec

log = logging.getLogger("bulkhead")
Value = TypeVar("Value")
Triple = tuple[float, float, float]

CPU_QWEN_TOKENS = 1280
"""Qwen's files allow 16,384 tokens a picture. One block of its tower would then take a CPU minutes."""
_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_positive, _resample = values.integer(1), values.integer(0, 5)


@dataclass(frozen=True)
class ProcessorConfig:
    processor: AnyProcessor
    max_tokens: int
    """About the most that a picture's tiles have."""
    rescale: float
    mean: Triple
    std: Triple
    placeholder: str | None
    """What marks a picture's place in a prompt, if not the image token."""


class _Options:
    """The settings' value of a key, or else the files'."""

    def __init__(self, folder: Path, kwargs: Mapping[str, Any]) -> None:
        nested = read_object(folder / "processor_config.json", optional=True).get("image_processor")
        stored = nested or read_object(folder / "preprocessor_config.json", optional=True)
        self.given = _flat({**kwargs, **values.mapping("images_kwargs", kwargs.get("images_kwargs") or {})})
        self._all = _flat(values.mapping("image_processor", stored)) | self.given
        self.unread = self.given.keys() - {"images_kwargs"}

    def get(self, key: str, read: Callable[[str, Any], Value], default: Value) -> Value:
        self.unread.discard(key)
        return read(key, self._all[key]) if key in self._all else default

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, values.boolean, default)


def _flat(entries: Mapping[str, Any]) -> dict[str, Any]:
    """With keys such as `size.longest_edge`, under which Qwen's older `max_pixels` goes too."""
    flat = {key: value for key, value in entries.items() if value is not None}
    for key in flat.keys() & {"size", "max_image_size"}:
        size = flat.pop(key)
        sides = size if isinstance(size, Mapping) else {"longest_edge": size}
        flat |= {f"{key}.{name}": side for name, side in sides.items() if side is not None}
    for older, key in (("min_pixels", "size.shortest_edge"), ("max_pixels", "size.longest_edge")):
        for spelling in (f"size.{older}", older):
            if spelling in flat:
                flat[key] = flat.pop(spelling)
    return flat


def read_processor(
    folder: Path, spec: VisionSpec, kwargs: Mapping[str, Any], named_tokens: Mapping[str, str], device: str
) -> ProcessorConfig:
    options, unit = _Options(folder, kwargs), spec.token_size
    mean, std, normalizes, placeholder = _HALVES, _HALVES, True, None
    tile_tokens = (spec.tile_size // unit) ** 2
    processor: AnyProcessor
    if spec.processor == "qwen2_vl":
        processor = _qwen(options, spec, device)
        mean, std, max_tokens = _CLIP_MEAN, _CLIP_STD, processor.max_pixels // unit**2
    elif spec.processor == "gemma3":
        processor = _gemma3(options, spec, named_tokens)
        max_crops = processor.pan_and_scan.max_crops if processor.pan_and_scan else 0
        placeholder, max_tokens = processor.opener, (1 + max_crops) * tile_tokens
    elif spec.processor == "gemma4":
        processor = _gemma4(options, spec, named_tokens)
        mean, std, normalizes, max_tokens = (0, 0, 0), (1, 1, 1), False, processor.max_tokens
    else:
        processor = _idefics3(options, spec)
        edge = min(processor.longest_edge or processor.MAX_EDGE, processor.MAX_EDGE)
        max_tokens = (1 + processor.splits * (-(-edge // spec.tile_size)) ** 2) * tile_tokens
    mean = options.get("image_mean", _channels(values.number(-1e3, 1e3)), mean)
    std = options.get("image_std", _channels(values.number(0, 1e3, above=True)), std)
    if not options.flag("do_normalize", normalizes):
        mean, std = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    rescale = options.get("rescale_factor", values.number(0, 1e3, above=True), 1 / 255)
    rescale = rescale if options.flag("do_rescale", True) else 1.0
    if options.unread:
        log.warning("mm_processor_kwargs: %s has no effect on this model", ", ".join(sorted(options.unread)))
    return ProcessorConfig(processor, max_tokens, rescale, mean, std, placeholder)


def _channels(read: Callable[[str, object], float]) -> Callable[[str, object], Triple]:
    def read_three(key: str, value: object) -> Triple:
        found = values.several(read, 3)(key, value)
        if len(found) not in (1, 3):
            raise values.wrong(key, "one number or three", value)
        red, green, blue = found * (3 // len(found))
        return red, green, blue

    return read_three


def _tile_size(options: _Options, spec: VisionSpec, *keys: str) -> int:
    for key in keys:
        if (side := options.get(key, _positive, spec.tile_size)) != spec.tile_size:
            raise Unsupported(f"{key} is {side:,}, and the vision tower takes tiles of {spec.tile_size:,}")
    return spec.tile_size


def _idefics3(options: _Options, spec: VisionSpec) -> Idefics3:
    side = _tile_size(options, spec, "max_image_size.longest_edge")
    longest_edge = options.get("size.longest_edge", _positive, 4 * side)
    return Idefics3(
        options.get("resample", _resample, _LANCZOS),
        side,
        longest_edge if options.flag("do_resize", True) else None,
        options.flag("do_image_splitting", True),
    )


def _qwen(options: _Options, spec: VisionSpec, device: str) -> Qwen2VL:
    area = spec.token_size**2
    max_pixels = options.get("size.longest_edge", _positive, 28 * 28 * 1280)
    most = spec.max_tile_tokens
    if device == "cpu" and "size.longest_edge" not in options.given:
        most = min(most, CPU_QWEN_TOKENS)
    if max_pixels > most * area:
        max_pixels = most * area
        log.info("Images are scaled down to at most %s pixels (max_pixels)", f"{max_pixels:,}")
    min_pixels = options.get("size.shortest_edge", _positive, 56 * 56)
    resample = options.get("resample", _resample, _BICUBIC)
    return Qwen2VL(resample, spec.token_size, min(min_pixels, most * area), max_pixels)


def _gemma3(options: _Options, spec: VisionSpec, named_tokens: Mapping[str, str]) -> Gemma3:
    pan_and_scan = PanAndScan(
        options.get("pan_and_scan_min_crop_size", _positive, 256),
        options.get("pan_and_scan_max_num_crops", values.integer(1, 64), 4),
        options.get("pan_and_scan_min_ratio_to_activate", values.number(0, 1e6), 1.2),
    )
    return Gemma3(
        options.get("resample", _resample, _BILINEAR),
        _tile_size(options, spec, "size.height", "size.width"),
        named_tokens.get("boi_token", "<start_of_image>"),
        named_tokens.get("eoi_token", "<end_of_image>"),
        pan_and_scan if options.flag("do_pan_and_scan", False) else None,
    )


def _gemma4(options: _Options, spec: VisionSpec, named_tokens: Mapping[str, str]) -> Gemma4:
    return Gemma4(
        options.get("resample", _resample, _BICUBIC),
        spec.token_size,
        options.get(
            "max_soft_tokens", values.integer(1, spec.max_tile_tokens), min(280, spec.max_tile_tokens)
        ),
        named_tokens.get("boi_token", "<|image>"),
        named_tokens.get("eoi_token", "<image|>"),
    )
