"""A model together with its drafter, a draft model or its own MTP head. The two are loaded as one."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import msgpack

from bulkhead.errors import BulkheadError, InvalidArgument, Unsupported
from bulkhead.ipc.messages import ModelSizes
from bulkhead.models.decoder import DecoderWeights
from bulkhead.models.layers.mtp import MtpHead
from bulkhead.models.mtp_model import MtpWeights
from bulkhead.models.parallel import Shard
from bulkhead.models.protocol import DraftedWeights, ModelDefinition, ModelLoader
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import Allocate


@contextmanager
def blaming_the_draft_model() -> Iterator[None]:
    try:
        yield
    except BulkheadError as error:
        raise type(error)(f"the draft model cannot be used: {error.reason}") from error


class DraftedDefinition:
    def __init__(
        self,
        target: ModelDefinition,
        drafter: ModelDefinition | MtpHead,
        in_int8: ModelDefinition | None = None,
    ) -> None:
        """`in_int8` is the same draft model, for kernels that multiply in integers."""
        self._target, self._drafter, self._in_int8 = target, drafter, in_int8
        self.implementation, self.sizes, self.dtype = target.implementation, target.sizes, target.dtype

    def loader(self, shard: Shard, kernels: Kernels, manifest: bytes = b"") -> ModelLoader:
        if isinstance(self._drafter, MtpHead):
            return _MtpLoader(self._target.loader(shard, kernels, manifest), self._drafter, self.sizes)
        of_target, of_draft = msgpack.decode(manifest) if manifest else (b"", b"")
        target = self._target.loader(shard, kernels, of_target)
        with blaming_the_draft_model():
            definition = self._in_int8 if self._in_int8 and kernels.int16_is_faster else self._drafter
            draft = definition.loader(shard, kernels, of_draft)
            if not draft.generates:
                raise InvalidArgument("it has no output layer; name a model that generates text")
        return _DraftModelLoader(target, draft, self._drafter.sizes)


class _DraftedLoader:
    def __init__(self, target: ModelLoader, drafter_sizes: ModelSizes) -> None:
        if not target.generates:
            raise InvalidArgument("speculative_config is for a model that generates text; remove it")
        self._target, self._sizes = target, drafter_sizes
        self.generates, self.pooling, self.kv_dtype = target.generates, target.pooling, target.kv_dtype

    @property
    def notes(self) -> list[str]:
        return list(self._target.notes)

    def manifest(self) -> bytes:
        return self._target.manifest()


class _MtpLoader(_DraftedLoader):
    def __init__(self, target: ModelLoader, head: MtpHead, sizes: ModelSizes) -> None:
        super().__init__(target, sizes)
        self._head = head

    def lay_out(self, allocate: Allocate) -> DraftedWeights:
        target = self._target.lay_out(allocate)
        assert isinstance(target, DecoderWeights)
        return DraftedWeights(target, MtpWeights(self._head, target), self._sizes)


class _DraftModelLoader(_DraftedLoader):
    def __init__(self, target: ModelLoader, draft: ModelLoader, sizes: ModelSizes) -> None:
        super().__init__(target, sizes)
        self._draft = draft

    @property
    def notes(self) -> list[str]:
        return [*self._target.notes, *(f"of the draft model: {note}" for note in self._draft.notes)]

    def manifest(self) -> bytes:
        return msgpack.encode([self._target.manifest(), self._draft.manifest()])

    def lay_out(self, allocate: Allocate) -> DraftedWeights:
        target = self._target.lay_out(allocate)
        with blaming_the_draft_model():
            draft = self._draft.lay_out(allocate)
            if draft.state_specs:
                raise Unsupported(
                    'it has recurrent layers; name one that has only attention, or use "method": "mtp"'
                )
        return DraftedWeights(target, draft, self._sizes)
