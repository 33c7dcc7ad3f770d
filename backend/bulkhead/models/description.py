"""What a family makes of `config.json`: a model's layers, still without weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from bulkhead.errors import BulkheadError, InvalidArgument
from bulkhead.ipc.messages import ModelSizes
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.ipc.vision import VisionSpec
from bulkhead.models.layers.base import L, Layer
from bulkhead.models.layers.embedding import Embedding
from bulkhead.models.layers.encoder import EncoderAttention
from bulkhead.models.layers.head import LMHead
from bulkhead.models.layers.linear import Linear
from bulkhead.models.layers.mtp import MtpHead
from bulkhead.models.layers.per_layer_inputs import PerLayerInputs
from bulkhead.models.layers.pooled import Dense
from bulkhead.models.layers.rope import Rope
from bulkhead.models.layers.vision.tower import Tower
from bulkhead.models.loader.quantization.schemes import Scheme


@dataclass(frozen=True, kw_only=True)
class Description:
    embedding: Embedding
    layers: tuple[Layer, ...]
    """The blocks."""
    final_layers: tuple[Layer, ...]
    """Between the last block and the head. Mostly that is one norm."""
    head: LMHead
    hidden_size: int
    max_model_len: int
    generates: bool = True
    """If not, `head` only gives the sizes, and is never loaded."""
    overflows_float16: bool = False
    per_layer_inputs: PerLayerInputs | None = None
    """The first stage makes them from the embedding, and each stage passes them on."""
    stage_starts: tuple[int, ...] | None = None
    """The blocks at which a pipeline stage may begin, if some read what earlier ones store."""
    mtp: MtpHead | None = None
    """Loaded only for speculation, so `unused` must cover its tensors. `find` does not look into it."""

    prefixes: tuple[str, ...] = ("model.",)
    """What may stand before every module name but the head's, transformers' module path first."""
    layer_prefix: str = "layers.{}."
    """What stands before the module names within a block."""
    other_spelling: tuple[str, str] | None = None
    """How some module names begin, and how a checkpoint may begin them instead. `{}` is a block's number."""
    unused: str = r".*\.rotary_emb\.inv_freq"
    """A pattern for tensors that a checkpoint may hold and that are no weights of this model."""

    # The registry fills in the rest, which is the same for all families.
    tower: Tower | None = None
    """`find` does not look into it."""
    dtype: str = "float32"
    stored_scheme: Scheme | None = None
    load_scheme: Scheme | None = None
    """Applied while loading, to matrices that are not stored quantized."""
    pooling: PoolingSpec = field(default_factory=PoolingSpec)
    pooled_layers: tuple[Dense, ...] = ()
    """What follows the pooling: a classification head, or an embedder's Dense modules."""
    notes: tuple[str, ...] = ()
    """Lines for the log, on what in the configuration is not followed to the letter."""

    @property
    def is_encoder(self) -> bool:
        return any(any(block.find(EncoderAttention)) for block in self.layers[:1])

    def find(self, kind: type[L]) -> Iterator[L]:
        """The layers of a class, at any depth."""
        for layer in (self.embedding, self.per_layer_inputs, *self.layers, *self.final_layers, self.head):
            yield from layer.find(kind) if layer else ()

    def sizes(self) -> ModelSizes:
        scopes = [(self.layer_prefix.format(index), block) for index, block in enumerate(self.layers)]
        if self.per_layer_inputs:
            scopes.append(("", self.per_layer_inputs))
        lora_targets = {
            self.prefixes[0] + scope + module: shape
            for scope, layer in scopes
            for linear in layer.find(Linear)
            if linear.takes_lora
            for module, shape in linear.shapes().items()
        }
        head = self.head
        sizes = (head.vocab_size, head.size, len(self.layers), self.max_model_len, lora_targets)
        return ModelSizes(*sizes, is_encoder=self.is_encoder, vision=self.vision_spec())

    def without_tower(self, cause: BulkheadError) -> "Description":
        note = f"only text is served, since the vision tower cannot be: {cause.reason}"
        return replace(self, tower=None, notes=(*self.notes, note))

    def vision_spec(self) -> VisionSpec | None:
        mrope = any(rope.axes for rope in self.find(Rope))
        return self.tower.spec(self.hidden_size, mrope) if self.tower else None

    def check_ranks(self, ranks: int) -> None:
        check_split(self.find(Layer), ranks)


def check_split(layers: Iterable[Layer], ranks: int) -> None:
    limits: dict[str, int] = {}
    for layer in layers:
        for what, most in layer.split_limits().items():
            limits[what] = min(most, limits.get(what, most))
    for what, most in limits.items():
        if ranks > most:
            raise InvalidArgument(
                f"tensor_parallel_size is {ranks}, but this model has only {most} {what} and each rank "
                f"needs one; use at most {min(limits.values())}"
            )
