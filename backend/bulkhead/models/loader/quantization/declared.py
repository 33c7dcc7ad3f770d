"""What a checkpoint's configuration says of its quantization."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bulkhead import values
from bulkhead.models.config import Config
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.loader.quantization import modelopt
from bulkhead.models.loader.quantization.module_names import ModuleNames
from bulkhead.models.loader.quantization.schemes import Layout, Scheme, mixed
from bulkhead_kernels.operands import FLOAT4_BLOCKS, Encoding

_WEIGHTS_ONLY = (
    "the checkpoint also asks for quantized activations; its settings for them are not used. A GPU keeps "
    "activations at full width, and the CPU rounds them by its own rule unless dtype is float32"
)
_FP8_ACTIVATIONS = (
    "the checkpoint asks for fp8 activations; a GPU with fp8 arithmetic scales them for each token, and "
    "other devices keep them at full width"
)
_FP8_LAYERS = "layers with other weights than fp8 never round their activations to fp8"
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")


def _group(config: Config, key: str, default: int | None = None) -> int:
    group = max(config.size(key, default, least=-1), 0)
    if group % 8:
        raise config.unsupported(key, "a group must be a multiple of 8, or -1 for a whole row")
    return group


def _block(config: Config, key: str) -> tuple[int, int]:
    rows, columns = config.several(key, values.integer(1), 2)
    if columns % 8:
        raise config.unsupported(key, "a block's width must be a multiple of 8")
    return rows, columns


def _awq(config: Config) -> tuple[Scheme, bool]:
    config.only(config.spelling("bits", "w_bit"), 4)
    config.only("zero_point", True)
    config.only("backend", "auto", "autoawq", "auto_trainable", "gemm", "gemm_triton", "torch_awq", "marlin")
    config.choice(config.spelling("version", "format"), {"gemm": None}, "gemm")
    group = _group(config, config.spelling("group_size", "q_group_size"), 128)
    return Scheme("awq", "int4", group, "awq", symmetric=False), False


def _gptq(config: Config) -> tuple[Scheme, bool]:
    config.only("bits", 4)
    config.only("is_marlin_format", False)
    config.only("pack_dtype", "int32")
    config.only("adapter")
    config.only("rotation")
    # A pattern that starts with "-:" only leaves modules unquantized, which their tensors show.
    if any(not pattern.startswith("-:") for pattern in config.section("dynamic")):
        raise config.unsupported("dynamic", "all quantized modules must share one setting")
    second = config.choice(
        config.spelling("checkpoint_format", "format"), {"gptq": False, "gptq_v2": True}, "gptq"
    )
    group = _group(config, "group_size", 128)
    reordered = config.flag("desc_act", False) and not config.flag("static_groups", False) and group > 0
    skipped = (f"re:{pattern.removeprefix('-:')}" for pattern in config.section("dynamic"))
    scheme = Scheme("gptq", "int4", group, "gptq_v2" if second else "gptq", 1, False, reordered)
    return replace(scheme, ignored=ModuleNames.of(config.label("dynamic"), skipped)), False


def _fp8(config: Config) -> tuple[Scheme, bool]:
    config.only("fmt", "e4m3", "float8_e4m3fn")
    # With ue8m0 the scales are powers of two, stored as floats or as exponents.
    config.only("scale_fmt", "float", "ue8m0")
    rows, group = _block(config, "weight_block_size") if "weight_block_size" in config else (1, 0)
    return Scheme("fp8", "fp8", group, block_rows=rows, fp8_activations=True), True


def _mxfp4(config: Config) -> tuple[Scheme, bool]:
    experts = ModuleNames(("experts",))
    return Scheme(
        "mxfp4", "mxfp4", FLOAT4_BLOCKS["mxfp4"], "blocks", targets=experts, only_targets=True
    ), False


def _compressed_float4(config: Config, encoding: Encoding) -> Scheme:
    for key, wanted in (("num_bits", 4), ("type", "float"), ("symmetric", True)):
        config.only(key, wanted)
    config.only("group_size", FLOAT4_BLOCKS[encoding])
    config.only("actorder", False, "weight", "static")
    return Scheme("compressed-tensors", encoding, FLOAT4_BLOCKS[encoding], "packed_float4")


def _compressed_weights(config: Config, packed: bool) -> Scheme:
    kind: Encoding = config.choice("type", {"int": "int8", "float": "fp8"}, "int")
    config.only("num_bits", *((4, 8) if packed and kind == "int8" else (8,)))
    encoding: Encoding = "int4" if config.get("num_bits") == 4 else kind
    if encoding != "int4":
        config.only("symmetric", True)
    grouped = config.size("group_size", 0, least=-1) > 0
    strategies = {name: name for name in ("tensor", "channel", "group", "block")}
    strategy = config.choice("strategy", strategies, "group" if grouped else "channel")
    rows, group = _block(config, "block_structure") if strategy == "block" else (1, 0)
    if strategy == "group":
        group = _group(config, "group_size")
    reordered = config.get("actorder") in (True, "group", "dynamic")
    layout: Layout = "packed" if packed else "unpacked"
    symmetric = config.flag("symmetric", True)
    return Scheme("compressed-tensors", encoding, group, layout, rows, symmetric, reordered)


_COMPRESSED_FORMATS: dict[str, Callable[[Config], Scheme]] = {
    "pack-quantized": partial(_compressed_weights, packed=True),
    "float-quantized": partial(_compressed_weights, packed=False),
    "int-quantized": partial(_compressed_weights, packed=False),
    "naive-quantized": partial(_compressed_weights, packed=False),
    "nvfp4-pack-quantized": partial(_compressed_float4, encoding="nvfp4"),
    "mxfp4-pack-quantized": partial(_compressed_float4, encoding="mxfp4"),
}


def _compressed_group(config: Config, group: Config) -> Scheme:
    own_format = "format" in group or config.get("format") == "mixed-precision"
    scheme = (group if own_format else config).choice("format", _COMPRESSED_FORMATS)(group.section("weights"))
    targets = ModuleNames.read(group, "targets")
    # A target may be a class. The head is one of the linear layers, unless it is ignored.
    takes_all = "Linear" in targets.entries or not targets.entries
    return replace(
        scheme,
        fp8_activations=scheme.encoding == "fp8"
        and group.section("input_activations").get("type") == "float",
        targets=ModuleNames(tuple("lm_head" if entry == "Linear" else entry for entry in targets.entries)),
        only_targets=not takes_all,
    )


def _compressed_tensors(config: Config) -> tuple[Scheme | None, bool]:
    listed = config.section("config_groups")
    groups = [listed.section(name) for name in listed]
    config.section("sparsity_config").only("format", "dense")
    config.only("transform_config", {})
    schemes = [_compressed_group(config, group) for group in groups if "weights" in group]
    if not schemes:
        if "kv_cache_scheme" in config:
            return None, False
        raise config.unsupported("config_groups", "no group has a scheme for its weights")
    return mixed(schemes), any(
        "input_activations" in group or "output_activations" in group for group in groups
    )


_READERS: dict[str, Callable[[Config], tuple[Scheme | None, bool]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": _mxfp4,
    "modelopt": modelopt.read,
}
# Where the quantizers kept their settings before config.json had a place for them.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def stored_section(whole: Config) -> Config | None:
    """A model with several parts may keep it in the section of its language model."""
    for config in (whole, whole.section("text_config")):
        if (key := config.spelling("quantization_config", "compression_config")) in config:
            return config.section(key)
    return None


def _source(whole: Config, configs: ConfigFiles) -> tuple[Config | None, str | None]:
    """The settings to follow, and their method if they may not name it."""
    config, nvidia = stored_section(whole), modelopt.side_file(configs)
    method = config.get("quant_method") if config else None
    if "quant_algo" in nvidia:
        # After a conversion to 4-bit floats, config.json may still name the format that the weights had.
        has_float4 = re.search("FP4|MIXED", str(nvidia.get("quant_algo")).upper())
        if method in (None, "modelopt") or (has_float4 and method != "compressed-tensors"):
            return nvidia, "modelopt"
    if config and "quant_algo" in config and not method:
        return config, "modelopt"
    side = next((name for name in _SIDE_FILES if name in configs), None)
    if side and not method:
        # Loaded even if only its name counts, since `configs` remembers only the files that it has loaded.
        beside = configs.load(side)
        return config or beside, _SIDE_FILES[side]
    return config, None


def read_stored(whole: Config, configs: ConfigFiles) -> tuple[Scheme | None, list[str]]:
    """The checkpoint's own scheme, and lines for the log."""
    config, method = _source(whole, configs)
    if config is None:
        return None, []
    scheme, activations = config.choice("quant_method", _READERS, method)(config)
    if scheme is None:
        return None, []
    ignored = ModuleNames(scheme.ignored.entries + ModuleNames.read(config, *_IGNORE_LISTS).entries)
    in_fp8 = [each.fp8_activations for each in (scheme, *scheme.others)]
    note = _FP8_ACTIVATIONS + ("" if all(in_fp8) else f"; {_FP8_LAYERS}") if any(in_fp8) else _WEIGHTS_ONLY
    return replace(scheme, ignored=ignored), [note] if activations else []
