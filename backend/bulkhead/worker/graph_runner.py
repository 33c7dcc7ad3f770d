"""The two ways to run a forward pass: eagerly or as a graph of one size, or as a recording of any size."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Literal, TypeVar

import numpy as np
from torch import Tensor

from bulkhead.ipc.messages import Step
from bulkhead.models.protocol import ForwardBatch, ImageInputs, Model
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.input_batch import BatchShape, InputBatch
from bulkhead_kernels.interface import Replay

Result = TypeVar("Result")
GraphKind = Literal["decode", "mixed"]


class GraphRunner(ABC):
    def __init__(self, model: Model, inputs: InputBatch, communicator: RankCommunicator) -> None:
        self._model, self._inputs, self._communicator = model, inputs, communicator

    def graph_shape(self, step: Step, adapted: bool) -> BatchShape | None:
        """That of the graph which takes this step, if it needs one of a fixed size and has one."""
        return None

    @abstractmethod
    def run(self, shape: BatchShape, adapted: bool, wanted: list[int] | None) -> tuple[Tensor, bool]:
        """Hidden states, and whether they are only those of the `wanted` tokens."""

    def forward(
        self,
        shape: BatchShape,
        adapted: bool,
        drop_tokens: Callable[[list[Tensor]], None] | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """An eager pass."""
        inputs, tokens = self._inputs, shape.tokens
        batches = inputs.batches(shape)
        slots = inputs.slots[:tokens] if adapted else None
        batch = ForwardBatch(
            inputs.tokens[:tokens],
            inputs.positions[:tokens],
            batches,
            slots,
            drop_tokens,
            inputs.state_batch(shape),
            rope_positions=None if inputs.rope_positions is None else inputs.rope_positions[:tokens],
            images=images,
        )
        hidden = self._model.forward(batch)
        self._communicator.leave_layers()
        return hidden

    def _recorded(self, work: Callable[[], Result], tokens: int) -> tuple[Replay, Result] | None:
        results: list[Result] = []
        replay = self._communicator.kernels.record(lambda: results.append(work()), tokens)
        return (replay, results[-1]) if replay else None


def kind_of(shape: BatchShape) -> GraphKind:
    return "decode" if shape.longest == 1 else "mixed"


class BucketedGraphRunner(GraphRunner):
    """A step is padded to the next size that has a graph.

    A *decode* graph serves one token a sequence. A *mixed* graph serves any step with as many tokens or
    fewer, since its kernels read the sequences' lengths on the device.
    """

    def __init__(self, model: Model, inputs: InputBatch, communicator: RankCommunicator) -> None:
        super().__init__(model, inputs, communicator)
        # None is ever dropped: destroying a graph can free the cuBLAS workspace that the others use.
        self._graphs: dict[tuple[BatchShape, bool], tuple[Replay, Tensor]] = {}
        self._shapes: dict[tuple[GraphKind, bool], list[BatchShape]] = {}
        """Of the graphs in use, rising."""

    def record(self, shape: BatchShape, adapted: bool) -> None:
        """The inputs must hold a scratch step of this shape."""
        if graph := self._recorded(lambda: self.forward(shape, adapted), shape.tokens):
            self._graphs[shape, adapted] = graph
            insort(self._shapes.setdefault((kind_of(shape), adapted), []), shape)

    @property
    def graphs(self) -> list[tuple[GraphKind, int, bool]]:
        return [(kind, s.tokens, adapted) for (kind, adapted), shapes in self._shapes.items() for s in shapes]

    def disable(self, kinds: set[GraphKind]) -> None:
        self._shapes = {key: shapes for key, shapes in self._shapes.items() if key[0] not in kinds}

    def run(self, shape: BatchShape, adapted: bool, wanted: list[int] | None) -> tuple[Tensor, bool]:
        if shape not in self._shapes.get((kind_of(shape), adapted), ()):
            return self.forward(shape, adapted), False
        replay, hidden = self._graphs[shape, adapted]
        replay(shape.tokens)
        return hidden, False

    def graph_shape(self, step: Step, adapted: bool) -> BatchShape | None:
        if step.image_spans:
            return None
        tokens = len(step.tokens)
        kinds: tuple[GraphKind, ...] = ("decode", "mixed") if tokens == len(step.rows) else ("mixed",)
        for kind in kinds:
            shapes = self._shapes.get((kind, adapted))
            if shapes and tokens <= shapes[-1].tokens:
                return shapes[bisect_left(shapes, (tokens,))]
        return None


class DynamicGraphRunner(GraphRunner):
    """Tokens whose states nobody wants stop at the last attention, which has stored their keys."""

    def __init__(self, model: Model, inputs: InputBatch, communicator: RankCommunicator) -> None:
        super().__init__(model, inputs, communicator)
        self._recordings: dict[bool, Replay] = {}
        self._wanted: list[int] | None = None
        self._dropped = False

    def record(self, tokens: int, adapted: bool) -> None:
        def drop_tokens(states: list[Tensor]) -> None:
            # The kept tokens may still read a cache. Nothing reads these columns after the pass.
            states = [*states, self._inputs.positions, self._inputs.rows, self._inputs.slots]
            self._communicator.kernels.call_host(lambda _: self._keep_wanted(states), tokens)

        shape = BatchShape(tokens, tokens, 1)
        recorded = self._recorded(lambda: self.forward(shape, adapted, drop_tokens), tokens)
        assert recorded
        self._recordings[adapted], self.hidden = recorded

    def run(self, shape: BatchShape, adapted: bool, wanted: list[int] | None) -> tuple[Tensor, bool]:
        tokens = shape.tokens
        self._wanted = None if wanted is None or len(wanted) == tokens else wanted
        self._dropped = False
        self._recordings[adapted](tokens)
        return self.hidden, self._dropped

    def _keep_wanted(self, states: list[Tensor]) -> int | None:
        """Move the wanted tokens to the front, and give how many the replay goes on with."""
        if self._wanted is None:
            return None
        # One token always goes on, so that no collective is empty.
        kept = self._communicator.device.upload(np.array(self._wanted or [0], np.int32))
        for rows in states:
            rows[: len(kept)] = rows.index_select(0, kept)
        self._dropped = True
        return len(kept)
