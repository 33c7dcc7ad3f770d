"""Rotary position embeddings: their parameters in every spelling, and the table that kernels read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bulkhead import values
from bulkhead.errors import Unsupported
from bulkhead.models.config import Config
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import ForwardContext, LoadContext

_ORIGINAL = "original_max_position_embeddings"
_TABLE_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Axes:
    axes: tuple[int, ...]

    def table(self, positions: int) -> Tensor:
        """The axis of each column of a table of cosines and sines."""
        return torch.tensor(self.axes * 2)


@dataclass
class Rope(Layer):
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's elements."""
    reach: int
    """The most positions that it was made for."""
    gain: float = 1.0
    short: "Rope | None" = None
    """LongRoPE's other set, for a `max_model_len` within that set's reach."""
    axes: tuple[int, ...] = ()
    """M-RoPE: for each frequency, which of a token's time, row and column turns it."""

    def load(self, context: LoadContext) -> None:
        self._table = context.add_position_table(self)
        self._axes = context.add_position_table(_Axes(self.axes)) if self.axes else None

    def angles(self, context: ForwardContext) -> Tensor:
        """The cosines and sines of each position. Attention rotates by them as it stores its keys."""
        return context.position_tables[self._table]

    def angles_and_rows(self, context: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """A table of cosines and sines, and each token's row in it, or None if that is its position."""
        table, batch = self.angles(context), context.batch
        if self._axes is None:
            return table, None
        if not batch.images or batch.images.positions is None:
            return table, batch.rope_positions
        # No position has an image token's angles, so the pass gets a table of its own.
        made, name = context.contents, f"angles {self._table}"
        if name not in made:
            places = batch.images.positions.index_select(1, context.position_tables[self._axes])
            made[name] = table.gather(0, places)
            made["angle rows"] = torch.arange(len(places), dtype=torch.int32, device=table.device)
        return made[name], made["angle rows"]

    def table(self, positions: int) -> Tensor:
        # Cached keys cannot be turned again when a sequence grows, so one set serves every length.
        if self.short and positions <= self.short.reach:
            return self.short.table(positions)
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32)
        table = torch.empty(positions, 2 * len(frequencies))
        for first in range(0, positions, _TABLE_ROWS_AT_ONCE):
            rows = table[first : first + _TABLE_ROWS_AT_ONCE]
            # In float32, as in training: exact angles would differ from those at long range.
            angles = torch.arange(first, first + len(rows), dtype=torch.float32)[:, None] * frequencies
            rows.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain)
        return table


@dataclass(frozen=True)
class _Unscaled:
    frequencies: Tensor
    theta: float
    length: int
    original: int


def _rope(frequencies: Tensor, reach: float, gain: float = 1.0, short: Rope | None = None) -> Rope:
    return Rope(tuple(frequencies.tolist()), int(min(reach, values.INT32_MAX)), gain, short)


def _default(scaling: Config, base: _Unscaled) -> Rope:
    # Dynamic scaling starts only past max_position_embeddings, which is as far as this reaches.
    scaling.get("factor")
    return _rope(base.frequencies, base.length)


def _linear(scaling: Config, base: _Unscaled) -> Rope:
    factor = scaling.number("factor")
    return _rope(base.frequencies / factor, base.length * max(factor, 1))


def _proportional(scaling: Config, base: _Unscaled) -> Rope:
    factor = scaling.number("factor", 1)
    return _rope(base.frequencies / factor, base.length * max(factor, 1))


def _blend(base: _Unscaled, factor: float, kept: Tensor) -> Tensor:
    kept = kept.clamp(0, 1)
    return base.frequencies / factor * (1 - kept) + base.frequencies * kept


def _llama3(scaling: Config, base: _Unscaled) -> Rope:
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high < low:
        raise scaling.invalid("high_freq_factor", "at least low_freq_factor")
    turns = base.original * base.frequencies / (2 * math.pi)
    return _rope(_blend(base, scaling.number("factor"), (turns - low) / max(high - low, 1e-9)), base.length)


def _yarn(scaling: Config, base: _Unscaled) -> Rope:
    factor = scaling.number("factor", base.length / base.original)
    pairs = len(base.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(base.original / (times * 2 * math.pi)) / math.log(base.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = pair_that_turns(scaling.limit("beta_fast") or 32)
    high = pair_that_turns(scaling.limit("beta_slow") or 1)
    if scaling.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - (torch.arange(pairs) - low) / (high - low or 0.001)
    over, under = scaling.limit("mscale"), scaling.limit("mscale_all_dim")
    usual = gain(over) / gain(under) if over and under else gain(1)
    usual *= scaling.number("attn_factor", 1)
    scaling.get("finetuned")
    reach = max(base.length, base.original * factor)
    return _rope(_blend(base, factor, kept), reach, scaling.number("attention_factor", usual))


def _longrope(scaling: Config, base: _Unscaled) -> Rope:
    factor = scaling.number("factor", base.length / base.original)
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(base.original, 2)))
    gain = scaling.number("attention_factor", usual)
    positive = values.number(0, 1e30, above=True)
    short, long = (
        base.frequencies / torch.tensor(scaling.several(key, positive, len(base.frequencies)))
        for key in ("short_factor", "long_factor")
    )
    return _rope(long, base.length, gain, _rope(short, base.original, gain))


Scaling = Callable[[Config, _Unscaled], Rope]
SCALINGS: Mapping[str, Scaling] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _default,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


@dataclass(frozen=True)
class MRope:
    """How a family shares its frequencies out among a token's time, row and column."""

    sections: tuple[int, int, int]
    """How many each gets, unless `mrope_section` says."""
    interleaved: bool
    """They take turns, where otherwise each has a run."""

    def axes(self, scaling: Config, pairs: int) -> tuple[int, ...]:
        """Empty if the sections do not fit. Text needs none, so only the tower is refused for that."""
        sections = scaling.get("mrope_section", list(self.sections))
        if not isinstance(sections, list) or [type(each) for each in sections] != [int] * 3:
            return ()
        if self.interleaved:
            return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))
        if min(sections) < 0 or sum(sections) != pairs:
            return ()
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def read_rope(
    config: Config,
    head_size: int,
    theta: float = 10_000.0,
    *,
    scaling: Config | None = None,
    theta_key: str = "rope_theta",
    scalings: Mapping[str, Scaling] = SCALINGS,
    partial: bool = False,
    mrope: MRope | None = None,
) -> Rope:
    """New files keep everything in `rope_parameters`; old ones have `rope_scaling`, and the rest on top.

    `mrope` gives each frequency to time, height or width. In text all three are the position.
    """
    length = config.size("max_position_embeddings", 2048)
    if scaling is None:
        scaling = config.section(config.spelling("rope_scaling", "rope_parameters"))
        # Where a user has added rope_scaling to a new file, the base frequency still stands.
        theta = config.section("rope_parameters").number("rope_theta", theta)
    theta = scaling.number("rope_theta", config.number(theta_key, theta))
    if theta <= 1:
        raise (scaling if "rope_theta" in scaling else config).invalid("rope_theta", "above 1")
    fraction = scaling.number("partial_rotary_factor", config.number("partial_rotary_factor", 1))
    holder = scaling if "partial_rotary_factor" in scaling else config
    kind = scaling.spelling("rope_type", "type")
    if mrope:
        scalings = {**scalings, "mrope": _default}
        scaling.get("mrope_interleaved")
    # Proportional RoPE spans the whole head, and its slowest pairs stand still.
    proportional = scaling.get(kind) == "proportional"
    if not partial and not proportional:
        holder.only("partial_rotary_factor", 1)
    rotated = head_size if proportional else int(head_size * fraction)
    if rotated % 2 or not 0 < rotated <= head_size:
        key = "head_dim" if fraction == 1 else "partial_rotary_factor"
        raise holder.invalid(key, f"such that RoPE turns an even part of a head of {head_size}")
    frequencies = 1 / theta ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)
    if proportional:
        frequencies[int(min(fraction, 1) * head_size // 2) :] = 0
    original = config.size(_ORIGINAL, scaling.size(_ORIGINAL, length))
    scale = scaling.choice(kind, scalings, "default")
    rope = scale(scaling, _Unscaled(frequencies, theta, length, original))
    if mrope:
        rope = replace(rope, axes=mrope.axes(scaling, len(frequencies)))
    for key in scaling.unread():
        raise Unsupported(f"{scaling.label(values.show(key))} is not supported with this type of RoPE")
    return rope
