"""Where a tower's results enter the language model."""

import torch
from torch import Tensor

from bulkhead.ipc.vision import VisionSpec
from bulkhead.models.layers.context import ForwardContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.protocol import ImageInputs


class ImageFeatures:
    """Those of one pass. A token's first part is its embedding, and part i + 1 is added after block i.

    The parts that a stage has not used go on to the next one.
    """

    def __init__(
        self, context: ForwardContext, inputs: ImageInputs, spec: VisionSpec, hidden_size: int
    ) -> None:
        self._context, self._indices, self._hidden_size = context, inputs.indices, hidden_size
        self._num_parts = spec.feature_size // hidden_size
        self._parts: dict[int, Tensor] = {}
        if inputs.features is not None:
            self._parts = dict(enumerate(inputs.features.split(hidden_size, dim=1)))

    def embed(self, x: Hidden) -> None:
        x.tensor.index_copy_(0, self._indices, self._parts.pop(0))

    def after_block(self, index: int, x: Hidden) -> None:
        if index + 1 in self._parts:
            x.tensor.index_add_(0, self._indices, self._parts.pop(index + 1))

    def send(self) -> None:
        for part in self._parts.values():
            self._context.communicator.send(part.contiguous())

    def receive(self, first_block: int) -> None:
        kernels, shape = self._context.kernels, (len(self._indices), self._hidden_size)
        for number in range(first_block + 1, self._num_parts):
            self._parts[number] = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
            self._context.communicator.receive(self._parts[number])
