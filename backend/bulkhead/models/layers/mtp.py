"""A head for multi-token prediction: a block that sees a position's final state and the token after it."""

from dataclasses import dataclass, replace

from torch import Tensor

from bulkhead.models.layers.base import Layer
from bulkhead.models.layers.context import LoadContext
from bulkhead.models.layers.hidden import Hidden
from bulkhead.models.layers.linear import ReplicatedLinear
from bulkhead.models.layers.norm import RMSNorm


@dataclass(kw_only=True)
class MtpHead(Layer):
    """It shares the model's embedding and output layer. Its result can stand for the next final state."""

    scope: str
    """What stands before the names of its modules."""
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection_module: str
    block: Layer
    block_scope: str = ""
    """What stands between `scope` and the names within the block."""
    norm: RMSNorm

    def __post_init__(self) -> None:
        size = self.norm.size
        self.projection = ReplicatedLinear((self.projection_module,), 2 * size, (size,), buffer="residual")

    def load(self, context: LoadContext) -> None:
        for layer in (self.embedding_norm, self.hidden_norm, self.projection, self.norm):
            layer.load(replace(context, scope=self.scope))
        self.block.load(replace(context, scope=self.scope + self.block_scope))
        self._joined = context.add_buffer("joined", self.projection.inputs)

    def predict(self, embedded: Hidden, previous: Tensor) -> Hidden:
        """The state that predicts the token after the `embedded` one."""
        joined, kernels, size = (
            Hidden(embedded.context, self._joined),
            embedded.context.kernels,
            self.norm.size,
        )
        kernels.norm(joined.tensor[:, :size], embedded.tensor, self.embedding_norm.weights)
        kernels.norm(joined.tensor[:, size:], previous, self.hidden_norm.weights)
        return self.norm(self.block(self.projection(joined)))
