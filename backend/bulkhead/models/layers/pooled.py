"""Layers that take one pooled vector for each text: classification heads, and an embedder's Dense modules.

Every rank holds them whole. They take and give float32 [texts, width], and are not recorded.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bulkhead.ipc.pooling import PoolingMode
from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.norm import NormLayer
from bulkhead.models.loader.weight_loader import WeightSlice
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import Activation

OUTSIDE = "/"
"""Before a module's name: it stands beside the base model, and so has no prefix in the checkpoint."""

DenseActivation = Activation | Literal["tanh"]
_ACTIVATIONS: Mapping[DenseActivation, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass
class Dense(Layer):
    """norm(activation(linear(x))), with the parts that it has."""

    module: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: DenseActivation | None = None
    _: KW_ONLY
    norm: NormLayer | None = None
    folder: str | None = None
    """Where the checkpoint keeps its weights, if in a file of their own."""

    def load(self, context: LoadContext) -> None:
        weights = context.weights
        piece = WeightSlice.of_rows(self.module, (self.outputs, self.inputs), range(self.outputs))
        [self._gemm] = weights.gemms([weights.open(piece)], self.bias, adds_bias=False)
        self._bias = weights.vector(self.module, "bias", self.outputs) if self.bias else None
        super().load(context)

    def apply(self, kernels: Kernels, pooled: Tensor) -> Tensor:
        x, order = pooled.to(kernels.dtype), self._gemm.order
        out = pooled.new_empty(len(x), self.outputs)
        kernels.linear(out, x if order is None else x[:, order.long()], self._gemm.matrix)
        if self._bias is not None:
            out += self._bias
        if self.activation:
            # In float32 torch rounds the end of a batch differently from the rest.
            out = _ACTIVATIONS[self.activation](out.double()).float()
        if self.norm:
            out = out.to(kernels.dtype)
            kernels.norm(out, out, self.norm.weights)
        return out.float()


class ClassificationHead(NamedTuple):
    mode: PoolingMode
    layers: tuple[Dense, ...]
    skipped_token: int | None = None
    """As in `PoolingSpec`."""
