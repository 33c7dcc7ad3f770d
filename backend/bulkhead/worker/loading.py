"""From a model's loader to a warm runner, on new memory or on what the host holds."""

import gc
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import msgspec
import torch
from torch import Tensor

from bulkhead.errors import BulkheadError, Unavailable
from bulkhead.ipc.cache_groups import CacheLayout, blocks_for_sequence, plan_cache
from bulkhead.ipc.cache_spec import CacheSpec
from bulkhead.ipc.messages import Load, Loaded, ModelSizes, scratch_step
from bulkhead.ipc.vision import LoadedTower
from bulkhead.models.protocol import DraftedWeights, ModelLoader, ModelWeights
from bulkhead.worker.cache_sizing import CacheSizes, RankRoom, describe, resize_caches, size_caches
from bulkhead.worker.devices.base import Region
from bulkhead.worker.distributed.communicator import RankCommunicator
from bulkhead.worker.kv_cache import lay_out_caches
from bulkhead.worker.model_runner import ModelRunner
from bulkhead.worker.self_check.graphs import Steps, wrong_graphs
from bulkhead.worker.self_check.verdict import SelfCheck
from bulkhead.worker.speculation.draft_model import DraftModelProposer
from bulkhead.worker.speculation.model_proposer import ModelProposer
from bulkhead.worker.speculation.mtp import MtpProposer
from bulkhead_kernels.checks.known_answers.calls import size_class
from bulkhead_kernels.operands import Allocate, KVCache

_ALIGNMENT = 256
Laid = TypeVar("Laid")


class _Arena:
    """Hands out one stretch of memory piece by piece. With no memory, it only counts."""

    def __init__(self, memory: Tensor | None = None) -> None:
        self._memory = memory
        self.used = 0

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._memory is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return self._memory[start : start + size].view(dtype).view(shape)


class _Memory(NamedTuple):
    """What the layers keep of their sequences."""

    caches: list[KVCache]
    states: list[Tensor]


class Runners(NamedTuple):
    model: ModelRunner
    proposer: ModelProposer | None
    """It has the drafter's runner, if there is a draft model or an MTP head."""

    @property
    def each(self) -> list[ModelRunner]:
        return [self.model, self.proposer.runner] if self.proposer else [self.model]


def _size_of(lay_out: Callable[[Allocate], object]) -> int:
    arena = _Arena()
    lay_out(arena)
    return arena.used


class RankLoader:
    def __init__(
        self,
        model_loader: ModelLoader,
        sizes: ModelSizes,
        communicator: RankCommunicator,
        memory_channel: socket.socket,
        step_tokens: int,
        command: Load,
    ) -> None:
        self._model_loader, self._sizes, self._command = model_loader, sizes, command
        self._communicator, self._memory_channel = communicator, memory_channel
        self._device, self._rendezvous = communicator.device, communicator.rendezvous
        self._settings = self._device.settings
        self._length = self._settings.max_model_len or sizes.max_model_len
        if command.earlier and command.resize:
            self._length = command.earlier.max_model_len
        # An encoder takes a text whole, however long it is.
        self._step_tokens = max(step_tokens, self._length) if sizes.is_encoder else step_tokens
        self._regions: list[Region] = []
        self._held: list[int] = []
        self._check = SelfCheck(communicator, command)
        self._sequences = min(self._settings.max_num_seqs, self._step_tokens)
        self._vocabulary = min(command.vocabulary or sizes.vocab_size, sizes.vocab_size)

    def load(self) -> tuple[Runners, Loaded]:
        model_loader, earlier = self._model_loader, self._command.earlier
        weight_bytes = _size_of(model_loader.lay_out)
        if earlier and not self._has_same_weights(earlier, weight_bytes):
            raise BulkheadError("the model's files have changed since it was loaded; load it again")
        if self._command.attach:
            # The host sent these before the command.
            self._memory_channel.settimeout(self._settings.startup_timeout_s)
            self._held = socket.recv_fds(self._memory_channel, 1, 2)[1]
        else:
            self._device.check_room(weight_bytes)
            self._require_equal_steps()  # Also a barrier: no rank fills memory while another measures it.
        weights = self._place(model_loader.lay_out, "weights")
        self._gather_specs(list(weights.cache_specs))
        self._state_specs = weights.state_specs
        if not self._command.attach:
            self._fill(weights, earlier.max_model_len if earlier else self._length)
        if not self._check.needed:
            self._regions[0].protect()
        self._rendezvous.gather(0)

        if earlier and not self._command.resize:
            sizes = CacheSizes(earlier.kv_blocks - 1, earlier.state_slots, earlier.max_model_len)
        else:
            sizes = self._size_caches(weights)
        blocks, slots, length = sizes
        memory = self._place(partial(self._lay_out_memory, sizes), "kv")
        descriptors = [region.descriptor for region in self._regions if region.descriptor is not None]
        shared = all(self._rendezvous.gather(len(descriptors) == len(self._regions)))
        if shared and not self._command.attach:
            socket.send_fds(self._memory_channel, [b"+"], descriptors)

        graph_sizes = self._device.graph_sizes(self._sequences)
        runners = self._warm_up(self._runners(weights, memory, length), graph_sizes)
        if self._check.needed:
            while self._check_graphs(runners.model, blocks, slots):
                del runners
                self._fill(weights, length)
                runners = self._warm_up(self._runners(weights, memory, length), graph_sizes)
            for runner in runners.each:
                runner.disable_graphs(*self._check.disabled_graphs)
            self._regions[0].protect()
        timings = self._time(runners.model)
        return runners, Loaded(
            kv_blocks=blocks + 1,
            max_model_len=length,
            weight_bytes=sum(self._rendezvous.gather(weight_bytes)),
            kv_bytes=sum(self._rendezvous.gather(self._kv_bytes(blocks, length))),
            shared=shared,
            timings=timings,
            generates=model_loader.generates,
            pooling=model_loader.pooling,
            cache_groups=[] if self._sizes.is_encoder else self._layout(length).groups,
            notes=[*model_loader.notes, *self._device.notes],
            manifest=b"" if self._command.attach or self._device.rank_info.rank else model_loader.manifest(),
            verdict=self._check.verdict,
            state_slots=slots,
            state_bytes=sum(self._rendezvous.gather(_size_of(partial(self._lay_out_states, slots)))),
            tower=self._time_tower(runners.model),
        )

    def _has_same_weights(self, earlier: Loaded, weight_bytes: int) -> bool:
        if self._command.resize:
            # Some weights are copied to every rank, so their total follows the number of ranks.
            return self._model_loader.manifest() == earlier.manifest
        return sum(self._rendezvous.gather(weight_bytes)) == earlier.weight_bytes

    def _fill(self, weights: ModelWeights, length: int) -> None:
        """The kernels' check borrows the weights' memory, so it needs none of its own for matrices."""

        def warm_up() -> None:
            gc.collect()  # An earlier runner's buffers must be free.
            sizes = {size_class(size): size for size in self._device.graph_sizes(self._sequences)}
            self._warm_up(self._spare_runners(weights, length), list(sizes.values()))

        if self._check.needed:
            self._check.check_kernels(warm_up, length)
            self._regions[0].memory.zero_()
            gc.collect()
            torch.cuda.empty_cache()  # The KV cache comes from the driver, not from torch's allocator.
        weights.fill(self._communicator.board.tick)
        self._device.synchronize()

    def _check_graphs(self, runner: ModelRunner, blocks: int, slots: int) -> bool:
        length, context = runner.max_model_len, self._check.context
        if self._sizes.is_encoder:
            blocks = 2 * self._step_tokens  # They take no memory, and must not limit the steps.
        steps = Steps(self._settings, self._layout(length), blocks, length, context, self._vocabulary, slots)
        return self._check.check_graphs(partial(wrong_graphs, runner, steps, self._sizes, self._step_tokens))

    def _require_equal_steps(self) -> None:
        """The default follows a GPU's size, and NCCL hangs on ranks that warm up with different steps."""
        budgets = self._rendezvous.gather(self._step_tokens)
        if min(budgets) < max(budgets):
            raise Unavailable(
                f"the ranks' GPUs differ in size, and would take steps of {min(budgets):,} and "
                f"{max(budgets):,} tokens; set max_num_batched_tokens"
            )

    def _place(self, lay_out: Callable[[Allocate], Laid], purpose: Literal["weights", "kv"]) -> Laid:
        size = max(_size_of(lay_out), _ALIGNMENT)  # A stage may have neither caches nor states.
        if self._command.attach:
            region = self._device.attach(self._held.pop(0), size, purpose)
        else:
            region = self._device.create(size, purpose)
        self._regions.append(region)
        return lay_out(_Arena(region.memory))

    def _gather_specs(self, specs: list[CacheSpec]) -> None:
        """The cache groups span all stages, and the ranks of one stage hold the same layers."""
        by_rank = msgspec.convert(self._rendezvous.gather(msgspec.to_builtins(specs)), list[list[CacheSpec]])
        self._specs, self._specs_by_stage = specs, by_rank[:: self._settings.tensor_parallel_size]

    def _layout(self, length: int) -> CacheLayout:
        stage = self._device.rank_info.rank // self._settings.tensor_parallel_size
        return plan_cache(self._specs_by_stage, stage, length)

    def _lay_out_caches(self, blocks: int, length: int, allocate: Allocate) -> list[KVCache]:
        block_size, kernels = self._settings.block_size, self._communicator.kernels
        dtype = self._model_loader.kv_dtype
        return lay_out_caches(self._layout(length), self._specs, blocks, block_size, dtype, kernels, allocate)

    def _kv_bytes(self, blocks: int, length: int) -> int:
        return _size_of(partial(self._lay_out_caches, blocks, length))

    def _lay_out_states(self, slots: int, allocate: Allocate) -> list[Tensor]:
        return [allocate((slots + 1, spec.size), torch.float32) for spec in self._state_specs]

    def _lay_out_memory(self, sizes: CacheSizes, allocate: Allocate) -> _Memory:
        caches = self._lay_out_caches(sizes.blocks, sizes.max_model_len, allocate)
        return _Memory(caches, self._lay_out_states(sizes.slots, allocate))

    def _blocks_for(self, length: int) -> int:
        groups = self._layout(length).groups
        return blocks_for_sequence(groups, length, self._step_tokens, self._settings.block_size)

    def _size_caches(self, weights: ModelWeights) -> CacheSizes:
        settings, device, length = self._settings, self._device, self._length
        room = RankRoom(
            *device.kv_room(lambda: self._profile_run(weights)),
            usual_for_states=device.usual_state_bytes // device.rank_info.local_ranks,
            block_bytes=(self._kv_bytes(_ALIGNMENT, length) - self._kv_bytes(0, length)) // _ALIGNMENT,
            slot_bytes=sum(spec.size for spec in self._state_specs) * torch.float32.itemsize,
        )
        if self._sizes.is_encoder:
            return CacheSizes(0, 0, length)
        rooms = [RankRoom(*each) for each in self._rendezvous.gather(list(room))]
        remedy = "raise gpu_memory_utilization" if device.name == "cuda" else "free some"
        size = resize_caches if self._command.resize else size_caches
        sizes = size(settings, rooms, length, self._blocks_for, remedy)
        device.notes += describe(settings, sizes, rooms, length)
        return sizes

    def _runners(self, weights: ModelWeights, memory: _Memory, length: int) -> Runners:
        layout, proposer = self._layout(length), None
        if isinstance(weights, DraftedWeights):
            own = len(weights.target.cache_specs)
            drafter_layout = layout._replace(layers=layout.layers[own:])
            proposer = self._proposer(weights, memory.caches[own:], drafter_layout, length)
            layout = layout._replace(layers=layout.layers[:own])
        model = weights.build(memory.caches, self._communicator, self._step_tokens, length, memory.states)
        runner = ModelRunner(
            model,
            self._communicator,
            layout,
            self._step_tokens,
            length,
            self._sizes.vocab_size,
            self._vocabulary,
            memory.states,
            pooling_mode=self._model_loader.pooling.mode,
        )
        runners = Runners(runner, proposer)
        for runner in runners.each:
            runner.disable_graphs(*self._check.disabled_graphs)
        return runners

    def _proposer(
        self, weights: DraftedWeights, caches: list[KVCache], layout: CacheLayout, length: int
    ) -> ModelProposer:
        communicator, tokens, sizes = self._communicator, self._step_tokens, weights.drafter_sizes
        model = weights.drafter.build(caches, communicator, tokens, length)
        vocabularies = (sizes.vocab_size, min(self._vocabulary, sizes.vocab_size))
        runner = ModelRunner(model, communicator, layout, tokens, length, *vocabularies, is_drafter=True)
        if not (draft := self._settings.draft):
            return MtpProposer(runner, communicator, sizes.vocab_size, length)
        reach = min(length, sizes.max_model_len, draft.max_model_len or length)
        return DraftModelProposer(runner, communicator, sizes.vocab_size, reach)

    def _spare_runners(self, weights: ModelWeights, length: int) -> Runners:
        """They have a scratch block and a zero slot of their own, and no others."""

        def private(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=self._device.torch_device)

        # Nothing writes the zero slot, so all layers share one, and the profile run counts little for it.
        zeros = private((max((spec.size for spec in self._state_specs), default=0),), torch.float32)
        states = [zeros[: spec.size].view(1, -1) for spec in self._state_specs]
        return self._runners(weights, _Memory(self._lay_out_caches(0, length, private), states), length)

    def _profile_run(self, weights: ModelWeights) -> None:
        length, sequences = self._length, self._sequences
        runners = self._spare_runners(weights, length)
        for runner in runners.each:
            runner.profile_graphs()
        _held = runners.model.tiles.reserve() if runners.model.tiles else None
        shares = [min(length, (self._step_tokens + each) // sequences) for each in range(sequences)]
        for runner in runners.each:
            runner.warm_up_images([[min(length, self._step_tokens)]])
            for counts in ([1] * sequences, [min(length, self._step_tokens)], shares):
                self._run(runner, counts)
            if not self._sizes.is_encoder:
                runner.sampler.profile_run()
        self._device.synchronize()

    def _run(self, runner: ModelRunner, counts: list[int]) -> float:
        self._communicator.board.tick()
        started = time.perf_counter()
        runner.run(scratch_step(self._settings.max_num_seqs, counts))
        self._device.synchronize()
        return time.perf_counter() - started

    def _batches(self, runner: ModelRunner) -> list[list[int]]:
        return self._device.warm_up_batches(min(self._step_tokens, runner.max_model_len), self._sequences)

    def _warm_up(self, runners: Runners, graph_sizes: list[int]) -> Runners:
        for runner in runners.each:
            runner.record(self._batches(runner), graph_sizes)
            runner.warm_up_images(self._batches(runner))
            runner.warm_up_sampler()
        if runners.proposer:
            runners.proposer.warm_up()
        return runners

    def _time_tower(self, runner: ModelRunner) -> LoadedTower | None:
        if not runner.tiles:
            return None
        rate = max(self._rendezvous.gather(runner.tiles.seconds_per_flop()))
        return LoadedTower(runner.tiles.spec.cache_tokens(self._step_tokens), rate)

    def _time(self, runner: ModelRunner) -> list[tuple[int, float]]:
        largest = max(self._batches(runner), key=sum)
        self._run(runner, largest)
        return [(sum(counts), self._run(runner, counts)) for counts in (largest, [1])]
