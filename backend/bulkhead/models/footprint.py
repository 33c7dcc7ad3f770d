"""How much GPU memory a model takes, from its configuration alone."""

import math
from dataclasses import dataclass

import torch
from msgspec import structs
from torch import Tensor

from bulkhead.errors import BulkheadError
from bulkhead.ipc.cache_groups import max_blocks_held
from bulkhead.ipc.cache_spec import CacheSpec
from bulkhead.ipc.state_budget import min_slots
from bulkhead.ipc.vision import VisionSpec
from bulkhead.machine import gpu_step_tokens
from bulkhead.models.caches import lay_out_cache
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.protocol import ModelDefinition
from bulkhead.models.registry import open_model
from bulkhead.settings import Settings
from bulkhead.tasks import Task
from bulkhead_kernels.operands import PLAIN_DTYPES, Allocate, Matrix, WeightSpec
from bulkhead_kernels.reference import ReferenceKernels

WORKING_BYTES = 2 << 30
"""An allowance for each process on a GPU: its CUDA context, activations and graphs."""
_TOWER_BUFFERS = 14
"""About how many times a patch's state a tower's buffers are wide, in all."""
_RANKS_IN_A_HOST = (1, 2, 4, 8)
# The bits of a value and the bytes of a group's scale, as the CUDA kernels keep them.
_PACKED = {"int8": (8, 4), "fp8": (8, 4), "int4": (4, 4), "mxfp4": (4, 1), "nvfp4": (4, 1)}
_PACKED |= {"int16": (16, 4), "int12": (12, 4)}


def matrix_bytes(spec: WeightSpec) -> int:
    """Without padding. The CUDA kernels are not asked, since they need a compiler that a laptop lacks."""
    bits, scale = _PACKED.get(spec.encoding) or (8 * PLAIN_DTYPES[spec.encoding].itemsize, 0)
    return spec.stack * spec.outputs * (spec.inputs * bits // 8 + spec.groups * scale)


class _SizingKernels(ReferenceKernels):
    def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
        return Matrix(spec, allocate((matrix_bytes(spec),), torch.uint8))


class _Counter:
    total = 0

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        self.total += math.prod(shape) * dtype.itemsize
        return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class Footprint:
    """Of the first rank of a model that has one stage. No other rank's is larger."""

    weight_bytes: int
    caches: list[tuple[CacheSpec, int]]
    """Each with its bytes for a token."""
    state_bytes: int
    notes: tuple[str, ...]
    tasks: tuple[Task, ...]
    image_bytes: int = 0
    """What each process of the first stage keeps for tiles and for encoding the largest."""

    @property
    def token_bytes(self) -> int:
        return sum(size for _, size in self.caches)

    def cache_bytes(self, length: int) -> int:
        """For the last token of one sequence, when windows have freed what they can."""
        return sum(size * spec.max_needed(1, length) for spec, size in self.caches)


def open_for_sizing(configs: ConfigFiles, settings: Settings, ranks: int, stages: int = 1) -> ModelDefinition:
    sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    return open_model(configs, structs.replace(settings, load_format="dummy", **sizes))


def measure(definition: ModelDefinition, settings: Settings, ranks: int = 1) -> Footprint:
    """`definition` is from `open_for_sizing`, with these ranks and one stage."""
    kernels = _SizingKernels(PLAIN_DTYPES[definition.dtype], torch.device("meta"))
    loader, weight_bytes = definition.loader(Shard(0, ranks), kernels), _Counter()
    weights = loader.lay_out(weight_bytes)

    def token_bytes(spec: CacheSpec) -> int:
        lay_out_cache(spec, 1, settings.block_size, loader.kv_dtype, kernels, block_bytes := _Counter())
        return block_bytes.total // settings.block_size

    state_bytes = sum(spec.size for spec in weights.state_specs) * torch.float32.itemsize
    caches = [(spec, token_bytes(spec)) for spec in weights.cache_specs]
    image_bytes = _image_numbers(definition.sizes.vision, settings) * kernels.dtype.itemsize
    tasks = loader.pooling.tasks(loader.generates, settings.asked_task)
    return Footprint(weight_bytes.total, caches, state_bytes, tuple(loader.notes), tasks, image_bytes)


def _image_numbers(spec: VisionSpec | None, settings: Settings) -> int:
    if not spec:
        return 0
    buffers = spec.max_tile_tokens * spec.merge_size**2 * spec.width * _TOWER_BUFFERS
    return buffers + spec.stored_numbers(settings.max_num_batched_tokens or 0)


def fewest_gpus(
    configs: ConfigFiles, settings: Settings, whole: Footprint, gpu_bytes: int, length: int
) -> tuple[int, int] | None:
    """The tensor- and pipeline-parallel sizes at which the model and one sequence of `length` fit.

    Ranks come first, up to a host's eight.
    """

    def accepted(ranks: int, stages: int) -> bool:
        if settings.model_impl == "transformers":
            return ranks * stages == 1
        try:
            open_for_sizing(configs, settings, ranks, stages)
        except BulkheadError:
            return False
        return True

    def need(each: Footprint) -> int:
        step, block = settings.max_num_batched_tokens or gpu_step_tokens(gpu_bytes), settings.block_size
        cache = sum(size * block * max_blocks_held(spec, length, step, block) for spec, size in each.caches)
        return each.weight_bytes + cache + each.state_bytes * (1 + min_slots(1))

    room = gpu_bytes * settings.gpu_memory_utilization - (WORKING_BYTES + whole.image_bytes) * (
        1 + settings.standby
    )
    sizes = [ranks for ranks in _RANKS_IN_A_HOST if accepted(ranks, 1)]
    for ranks in sizes:
        if ranks == sizes[-1] or need(whole) <= room * ranks:
            each = (
                whole if ranks == 1 else measure(open_for_sizing(configs, settings, ranks), settings, ranks)
            )
            for stages in range(1, 65 if ranks == sizes[-1] else 2):
                if need(each) <= room * stages:
                    return (ranks, stages) if accepted(ranks, stages) else None
    return None
