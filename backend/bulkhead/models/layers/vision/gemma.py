"""The layers that only Gemma's towers have."""

from dataclasses import dataclass

import torch

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.vision.context import tower_context


@dataclass
class ChannelsLast(Layer):
    """Reorders a patch's pixels to [row, column, channel], and maps [0, 1] to [-1, 1] if `centered`."""

    centered: bool

    def __call__(self, x: Hidden) -> Hidden:
        pixels = x.tensor.unflatten(1, (3, -1)).transpose(1, 2).flatten(1).contiguous()
        return tower_context(x).wrap(2 * pixels - 1 if self.centered else pixels)


@dataclass
class AxisEmbedding(Layer):
    """Adds a learned vector for the patch's column and one for its row, in place."""

    parameter: str
    length: int
    size: int
    axes_first: bool
    """The table is [2, length, size], and otherwise [length, 2, size]."""

    def load(self, context: LoadContext) -> None:
        shape = (2, self.length, self.size) if self.axes_first else (self.length, 2, self.size)
        self._matrix = context.weights.stack(
            [[context.weights.open_parameter(context.scope + self.parameter, shape)]]
        )

    def __call__(self, x: Hidden) -> Hidden:
        patches = tower_context(x).patches
        for axis, places in enumerate((patches.columns, patches.rows)):
            rows = places + axis * self.length if self.axes_first else 2 * places + axis
            x.context.kernels.embed(x.tensor, self._matrix, rows.int(), add=True)
        return x


@dataclass
class Standardize(Layer):
    """(x * sqrt(size) - std_bias) * std_scale, or only the first product. Gemma 4 applies it after the
    average over a token's patches, with which it commutes."""

    size: int
    learned: bool

    def load(self, context: LoadContext) -> None:
        names = ("std_bias", "std_scale") if self.learned else ()
        self._terms = [context.weights.parameter(context.scope + name, (self.size,)) for name in names]

    def __call__(self, x: Hidden) -> Hidden:
        # In float32, since the subtraction cancels large numbers.
        result = x.tensor.float() * self.size**0.5
        if self._terms:
            result.sub_(self._terms[0]).mul_(self._terms[1])
        return tower_context(x).wrap(result.to(x.tensor.dtype))


@dataclass
class AveragePool(Layer):
    """From the states of a token's patches, side by side, to their mean."""

    size: int

    def __call__(self, x: Hidden) -> Hidden:
        mean = x.tensor.unflatten(1, (-1, self.size)).mean(1, dtype=torch.float32)
        return tower_context(x).wrap(mean.to(x.tensor.dtype))


@dataclass
class ParameterProjection(Layer):
    """A product with a bare parameter of [inputs, outputs]."""

    parameter: str
    inputs: int
    outputs: int

    def load(self, context: LoadContext) -> None:
        name, shape = context.scope + self.parameter, (self.inputs, self.outputs)
        self._matrix = context.weights.stack([[context.weights.open_parameter(name, shape, transposed=True)]])
        self._out = context.add_buffer("embedded", self.outputs)

    def __call__(self, x: Hidden) -> Hidden:
        out = Hidden(x.context, self._out)
        x.context.kernels.linear(out.tensor, x.tensor, self._matrix)
        return out
