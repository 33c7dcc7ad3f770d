"""How weights are quantized, and what the `quantization` setting asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from bulkhead import values
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.models.loader.quantization.module_names import ModuleNames, spellings
from bulkhead_kernels.operands import Encoding

Layout = Literal["awq", "gptq", "gptq_v2", "packed", "unpacked", "packed_float4", "modelopt_float4", "blocks"]


@dataclass(frozen=True)
class Scheme:
    method: str
    encoding: Encoding
    group: int = 0
    """Inputs that share a scale; 0 for all."""
    layout: Layout = "unpacked"
    block_rows: int = 1
    """Outputs that share a scale."""
    symmetric: bool = True
    reordered: bool = False
    """Activation order: a group's inputs are not adjacent."""
    fp8_activations: bool = False
    """The inputs of its matrices are rounded to fp8 too, on a device that multiplies in fp8."""

    # A checkpoint's tensors show which modules are quantized. The rest serves dummy weights, and tells the
    # schemes of one checkpoint apart.
    targets: ModuleNames = field(default_factory=ModuleNames)
    only_targets: bool = False
    """Otherwise it takes all linear layers but the head, too."""
    ignored: ModuleNames = field(default_factory=ModuleNames)
    others: tuple["Scheme", ...] = ()
    """Those of other modules, in a checkpoint of mixed precision."""
    prefixes: tuple[str, ...] = ()
    """As in `Description`."""

    def candidates(self, module: str) -> list["Scheme"]:
        """The schemes that a stored module may have, the likeliest first."""
        if not self.others:
            return [self]
        names = spellings(module, self.prefixes)
        return sorted(
            (self, *self.others), key=lambda each: (not each.targets.covers(names), each.only_targets)
        )

    def declared_for(self, module: str, is_head: bool) -> "Scheme | None":
        """The scheme of a linear layer, by the configuration alone."""
        names, first = spellings(module, self.prefixes), self.candidates(module)[0]
        is_taken = first.targets.covers(names) or not (is_head or first.only_targets)
        return first if is_taken and not self.ignored.covers(names) else None


def mixed(schemes: Sequence[Scheme]) -> Scheme:
    """One for a whole checkpoint. Schemes that differ only in their modules are joined."""
    alike: dict[Scheme, list[Scheme]] = {}
    for scheme in schemes:
        alike.setdefault(replace(scheme, targets=ModuleNames(), only_targets=False), []).append(scheme)
    first, *others = (
        replace(
            scheme,
            targets=ModuleNames(tuple(entry for each in parts for entry in each.targets.entries)),
            only_targets=all(each.only_targets for each in parts),
        )
        for scheme, parts in alike.items()
    )
    return replace(first, others=tuple(others))


INT16, INT8, INT4 = Scheme("int16", "int16"), Scheme("int8", "int8"), Scheme("int4", "int4", 32)
INT8_HEAD = Scheme("int8", "int8", 128)
"""A head's errors go straight into the logits. Groups make up for what int4 or 8-bit activations add."""
_AT_LOAD = {
    "int16": INT16,
    "int8": INT8,
    "int4": INT4,
    "fp8": Scheme("fp8", "fp8", fp8_activations=True),
}
METHODS = ("awq", "gptq", "fp8", "compressed-tensors", "mxfp4", "modelopt")
# vLLM's names for its kernels also name the format that they read.
_METHODS_BY_SETTING = {
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "marlin": ("awq", "gptq"),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "petit_nvfp4": ("modelopt",),
    "mxfp4": ("mxfp4",),
    "gpt_oss_mxfp4": ("mxfp4",),
}


def for_setting(setting: str | None, stored: Scheme | None) -> Scheme | None:
    """What to apply at load. A setting that names a stored format must name the checkpoint's."""
    if setting is None or (setting == "fp8" and stored and stored.encoding == "fp8"):
        return None
    if setting in _AT_LOAD:
        return _AT_LOAD[setting]
    if setting not in _METHODS_BY_SETTING:
        raise Unsupported(
            f"quantization = {values.show(setting)} is not supported; what works: {', '.join(_AT_LOAD)} "
            f"at load, and checkpoints in {', '.join(METHODS)}"
        )
    if stored is None or stored.method not in _METHODS_BY_SETTING[setting]:
        found = stored.method if stored else "not quantized"
        raise InvalidArgument(
            f"quantization is {setting!r}, but the checkpoint is {found}; "
            "remove the setting, or use int8 to quantize at load"
        )
    return None
