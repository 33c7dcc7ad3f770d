"""From a patch's pixels to its first hidden state."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.vision.context import tower_context
from bulkhead.models.loader.weight_loader import WeightSlice


@dataclass(kw_only=True)
class PatchEmbedding(Layer):
    """A convolution whose stride is its size, and so a product. It takes [channel, row, column] a patch."""

    module: str
    patch_size: int
    size: int
    bias: bool = True
    frames: int = 0
    """If it was made for videos, how many frames a patch spans. A picture stands in each of them."""

    def load(self, context: LoadContext) -> None:
        kernel = (*([self.frames] if self.frames else []), self.patch_size, self.patch_size)
        stored = context.weights.open_convolution(context.scope + self.module, (self.size, 3, *kernel))
        (self._gemm,) = context.weights.gemms([stored], self.bias)
        self._out = context.add_buffer("embedded", self.size)

    def __call__(self, x: Hidden) -> Hidden:
        pixels, out = x.tensor, Hidden(x.context, self._out)
        if self.frames:
            pixels = pixels.view(len(pixels), 3, 1, -1).repeat(1, 1, self.frames, 1).flatten(1)
        x.context.kernels.linear(out.tensor, pixels, self._gemm.matrix, self._gemm.bias)
        return out


@dataclass
class GridEmbedding(Layer):
    """Adds a learned vector for each place in a square of `side` patches, in place."""

    module: str
    side: int
    size: int

    def load(self, context: LoadContext) -> None:
        places = self.side**2
        piece = WeightSlice.of_rows(context.scope + self.module, (places, self.size), range(places))
        self._matrix = context.weights.stack([[context.weights.open(piece)]])

    def __call__(self, x: Hidden) -> Hidden:
        patches = tower_context(x).patches
        places = (patches.rows * self.side + patches.columns).int()
        x.context.kernels.embed(x.tensor, self._matrix, places, add=True)
        return x


class StretchedGridEmbedding(GridEmbedding):
    """The square is stretched over a tile of any shape, corner to corner, and interpolated linearly."""

    def load(self, context: LoadContext) -> None:
        super().load(context)
        self._corner = context.add_buffer("inner", self.size)

    def _neighbours(self, places: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        """Along one axis, the two nearest places of the square, each with its weight."""
        exact = places.float() * (self.side - 1) / max(length - 1, 1)
        before = exact.int()
        return [(before, 1 - (exact - before)), ((before + 1).clamp(max=self.side - 1), exact - before)]

    def __call__(self, x: Hidden) -> Hidden:
        patches, kernels = tower_context(x).patches, x.context.kernels
        total, corner = x.tensor, x.context.empty(self._corner)
        for (row, down), (column, across) in product(
            self._neighbours(patches.rows, patches.height), self._neighbours(patches.columns, patches.width)
        ):
            kernels.embed(corner, self._matrix, row * self.side + column)
            kernels.multiply(corner, corner, (down * across).to(kernels.dtype)[:, None])
            kernels.add(total, corner)
        return x
