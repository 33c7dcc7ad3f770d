"""A PEFT folder, read into memory and checked against the model. Nothing in it is unpickled."""

import hashlib
import math
import mmap
import os
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import safetensors

from bulkhead import values
from bulkhead.engine.inputs.sandbox import Sandbox
from bulkhead.engine.lora.module_patterns import first_matches
from bulkhead.errors import InvalidArgument, NotFound, Unsupported
from bulkhead.files import path_text, read_bytes, read_object, refuse_url, to_path
from bulkhead.ipc.messages import AdapterModule, AdapterTensor, ModelSizes

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Our name for the type, an integer type as wide, and the exponent's bits: all are set in NaN and infinity.
_DTYPES: dict[str, tuple[Literal["float32", "float16", "bfloat16"], str, int]] = {
    "F32": ("float32", "<u4", 0x7F80_0000),
    "F16": ("float16", "<u2", 0x7C00),
    "BF16": ("bfloat16", "<u2", 0x7F80),
}
_SUPPORTED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# These describe training, or say which tensors were saved, which the tensors show for themselves.
_HARMLESS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "loftq_config"),
    *("ensure_weight_tying", "merge_weights", "unsloth_fixed"),
}
# Other ways to start an adapter (PiSSA, OLoRA, LoftQ and more) also change the base model's weights.
_NO_OP_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
_HEADER_BYTES = 16 << 20
# What Python's objects take for one module, beside its matrices.
_MODULE_BYTES = 1024
# A model that also sees images wraps its text model, and transformers has changed how. An adapter may be
# trained on either, or on the text model without its head, so only what follows these prefixes counts.
_WRAPPER = re.compile(r"^(?:model\.)?(?:language_model\.|text_model\.)?(?:model\.|transformer\.|backbone\.)?")
_TOWERS = (
    "(?:vision|audio)_tower|vision_model|visual|connector|embed_(?:vision|audio)|(?:multi_modal|mm)_projector"
)
_VISION = re.compile(rf"(?:base_model\.model\.)?(?:model\.)?(?:{_TOWERS})(?:\.|$)")


@dataclass(frozen=True)
class AdapterFile:
    digest: bytes
    """Of all that decides the adapter's effect, and not of its name or place."""
    modules: list[AdapterModule]
    vision_tensors: int = 0
    """How many were skipped, since a tower takes no adapters."""

    @property
    def size(self) -> int:
        return sum(len(module.a.data) + len(module.b.data) + _MODULE_BYTES for module in self.modules)


def largest_size(sizes: ModelSizes, max_rank: int) -> int:
    """Of a float32 adapter that changes every layer."""
    return sum(sum(shape) * max_rank * 4 + _MODULE_BYTES for shape in sizes.adapter_targets.values())


def read_adapter(folder: Path, sizes: ModelSizes, max_rank: int) -> AdapterFile:
    folder = to_path(folder)
    refuse_url("its folder", folder)
    config = read_object(folder / "adapter_config.json")
    try:
        _check_options(config)
        rank = values.integer(1)("r", config.get("r", 8))
        if not config.get("rank_pattern"):
            _check_rank(rank, max_rank)
        pairs, vision_tensors = _read_pairs(folder, sizes, max_rank)
        targets = {_WRAPPER.sub("", target): target for target in sizes.adapter_targets}
        ranks = _by_module(config, "rank_pattern", list(pairs), rank)
        alphas = _by_module(config, "alpha_pattern", list(pairs), config.get("lora_alpha", 8))
        stabilized = values.boolean("use_rslora", config.get("use_rslora") or False)
        modules = []
        for name, pair in pairs.items():
            rank = values.integer(1)("each rank of rank_pattern", ranks[name])
            _check_rank(rank, max_rank)
            scale = values.number(-1e9, 1e9)("lora_alpha", alphas[name]) / (
                math.sqrt(rank) if stabilized else rank
            )
            if (target := targets.get(_WRAPPER.sub("", name))) is None:
                raise _no_such_target(name, sizes)
            modules.append(_module(target, pair, rank, scale, sizes))
        if len({module.name for module in modules}) < len(modules):
            raise InvalidArgument("it changes one layer under two names")
    except (InvalidArgument, NotFound, Unsupported) as error:
        raise type(error)(f"the adapter in {path_text(folder)}: {error.reason}") from None
    digest = hashlib.sha256()
    for module in modules:
        digest.update(
            repr((module.name, module.scale, module.a.shape, module.a.dtype, module.b.dtype)).encode()
        )
        digest.update(module.a.data)
        digest.update(module.b.data)
    return AdapterFile(digest.digest(), modules, vision_tensors)


def _check_options(config: dict[str, Any]) -> None:
    """An option that is set and not known to be harmless is refused: PEFT keeps adding them."""
    if config.get("peft_type", "LORA") != "LORA":
        raise Unsupported(f"peft_type is {values.show(config['peft_type'])}, and only LORA is supported")
    for key, value in config.items():
        if key == "modules_to_save" and isinstance(value, list):
            value = [name for name in value if not _VISION.match(str(name))]
        if value and key not in _SUPPORTED | _HARMLESS and value not in _NO_OP_VALUES.get(key, ()):
            raise Unsupported(
                f"the option {values.show(key)} is set to {values.show(value)}, which is not supported; "
                "merge the adapter into its base model and serve that"
            )


def _check_rank(rank: int, max_rank: int) -> None:
    if rank > max_rank:
        raise InvalidArgument(f"its rank is {rank:,} and max_lora_rank is {max_rank:,}; raise that setting")


def _read_pairs(
    folder: Path, sizes: ModelSizes, max_rank: int
) -> tuple[dict[str, dict[str, AdapterTensor]], int]:
    """The tensors A and B of each module, and how many others belong to a vision tower."""
    path = folder / "adapter_model.safetensors"
    if not os.path.exists(path) and os.path.exists(folder / "adapter_model.bin"):
        raise Unsupported("adapter_model.bin is a pickle, which is never read; save it as safetensors")
    # A vision tower's part is smaller than the text model's.
    limit = 2 * largest_size(sizes, max_rank) + _HEADER_BYTES
    try:
        tensors = dict(safetensors.deserialize(read_bytes(path, limit)))
    except safetensors.SafetensorError as error:
        raise InvalidArgument(f"{path.name} is damaged ({values.show(str(error))}); copy it again") from None
    pairs: dict[str, dict[str, AdapterTensor]] = {}
    names = sorted(name for name in tensors if not _VISION.match(name))
    # A mapping of its own goes back to the system at an eviction. Pieces of a thread's heap would not.
    free = memoryview(mmap.mmap(-1, 1 + sum(len(tensors[name]["data"]) for name in names), mmap.MAP_PRIVATE))
    for name in names:
        # Each is let go as soon as it is copied.
        tensor = tensors.pop(name)
        if not (parts := _TENSOR_NAME.fullmatch(name)):
            raise Unsupported(f"the tensor {name[:200]!r} is not the lora_A or lora_B of a linear layer")
        if tensor["dtype"] not in _DTYPES or len(tensor["shape"]) != 2:
            raise Unsupported(f"the tensor {name[:200]!r} is not a matrix of float32, float16 or bfloat16")
        dtype, bits, exponent = _DTYPES[tensor["dtype"]]
        if np.any(np.frombuffer(tensor["data"], bits) & exponent == exponent):
            raise InvalidArgument(f"the tensor {name[:200]!r} holds NaN or infinity")
        rows, columns = tensor["shape"]
        data, free = free[: len(tensor["data"])], free[len(tensor["data"]) :]
        data[:] = tensor["data"]
        pairs.setdefault(parts[1], {})[parts[2]] = AdapterTensor(dtype, (rows, columns), cast(bytes, data))
    if tensors and not pairs:
        raise Unsupported(
            "it changes only the vision tower, which takes no adapters; merge it into its base model"
        )
    if not pairs:
        raise InvalidArgument(f"{path.name} holds no tensors")
    return pairs, len(tensors)


def _no_such_target(name: str, sizes: ModelSizes) -> Unsupported:
    by_kind = {target.rpartition(".")[2]: target for target in sizes.adapter_targets}
    if last := by_kind.get(kind := name.rpartition(".")[2]):
        return Unsupported(
            f"it changes {name[:200]!r}, which is not a {kind} of attention or of a dense MLP in this "
            f"model's {sizes.layers:,} layers, as {last!r} is; check that it was trained on this model"
        )
    kinds = ", ".join(sorted(by_kind))
    return Unsupported(f"it changes {name[:200]!r}; in this model's layers it may change {kinds}")


def _module(
    name: str, pair: dict[str, AdapterTensor], rank: int, scale: float, sizes: ModelSizes
) -> AdapterModule:
    outputs, inputs = sizes.adapter_targets[name]
    for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
        if half not in pair:
            raise InvalidArgument(f"{name} has no lora_{half}")
        if pair[half].shape != shape:
            raise InvalidArgument(
                f"lora_{half} of {name} has the shape {pair[half].shape} and not {shape}; "
                "check that the adapter was trained on this model"
            )
    return AdapterModule(name, pair["A"], pair["B"], scale)


def _by_module(config: dict[str, Any], key: str, names: list[str], default: object) -> dict[str, object]:
    table = values.mapping(key, config.get(key) or {})
    if not table:
        return dict.fromkeys(names, default)
    # The keys are regular expressions, and one of those can run for ever.
    with closing(Sandbox()) as sandbox:
        matches = sandbox.call(key, first_matches, list(table), names)
    return {name: table.get(match, default) for name, match in zip(names, matches, strict=True)}
