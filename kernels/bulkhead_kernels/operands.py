"""What kernels take besides plain tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]
"""Hands out a contiguous tensor, aligned to 256 bytes, in memory that outlives the process.

New memory is zero. Whoever calls this must not touch the result yet: it is a `meta` tensor while
memory is being counted, and read-only and already full when a standby attaches.
"""

Encoding = Literal[
    "float32", "float16", "bfloat16", "int16", "int12", "int8", "int4", "fp8", "mxfp4", "nvfp4"
]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]

INT16_ENCODINGS = ("int16", "int12")
"""Only for the CPU, which rounds plain rows as it packs them, and activations as it multiplies. int12 holds
the same numbers as int16 in fewer bits, and takes its rows as bfloat16."""

FP8_MAX = 448.0
"""The largest float8_e4m3fn."""

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""The number that each code of a 4-bit float stands for."""

FLOAT4_SCALES: dict[str, torch.dtype] = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}
FLOAT4_BLOCKS = {"mxfp4": 32, "nvfp4": 16}
"""The encodings of 4-bit floats: the type of a block's scale, and the inputs in a block. Where a rank's
inputs start within a block, its matrix has smaller groups: of 8 or 16."""

NO_WRAP = -1
"""As `Batch.table_mask`: the table has an entry for every block."""

NO_SLOT, ZERO_SLOT = -1, 0
"""In a `StateBatch`. The zero slot holds the state before a sequence's first token, and is never written."""

PLAIN_DTYPES: dict[str, torch.dtype] = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
}


@dataclass(frozen=True)
class WeightSpec:
    """The size and encoding of a weight matrix, or of a stack of equal ones."""

    outputs: int
    inputs: int
    encoding: Encoding
    group: int = 0
    """Consecutive inputs that share a scale: a multiple of 8, or 0 for all. The last group may be short."""
    stack: int = 1
    rounds_inputs: bool = False
    """A product with int8 or int4 may round its activations to 8 bits, on a device where that is faster."""
    short_scales: bool = False
    """Its int4 scales are float16 numbers whose three lowest bits are 0, and its zeros are under 16. So a
    kernel set may keep a group's two in 16 bits."""

    def __post_init__(self) -> None:
        if self.encoding in FLOAT4_BLOCKS and self.group not in (8, 16, FLOAT4_BLOCKS[self.encoding]):
            raise ValueError(f"a matrix of {self.encoding} cannot have groups of {self.group}")

    @property
    def groups(self) -> int:
        return -(-self.inputs // self.group) if self.group else 1


@dataclass(frozen=True)
class Quantized:
    """Rows of a quantized matrix, unpacked. They stand for `(values - zeros) * scales * row_scales`."""

    values: Tensor
    """[rows, inputs]: int8; uint8 from 0 to 15 for int4; float8_e4m3fn for fp8; for 4-bit floats,
    uint8 places in `E2M1`."""
    scales: Tensor
    """[rows, groups]: float32, or for 4-bit floats the type in `FLOAT4_SCALES`."""
    zeros: Tensor | None = None
    """[rows, groups], uint8 from 0 to 16. Only int4 has them."""
    row_scales: Tensor | None = None
    """[rows, 1], float32. Only nvfp4 has them: its global scale, which differs among fused matrices."""

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        def select(part: Tensor) -> Tensor:
            # torch cannot index every 8-bit float.
            return part.view(torch.uint8)[rows].view(part.dtype) if part.itemsize == 1 else part[rows]

        zeros, row_scales = (None if part is None else select(part) for part in (self.zeros, self.row_scales))
        return Quantized(select(self.values), select(self.scales), zeros, row_scales)

    def expand(self, group: int) -> Tensor:
        inputs = self.values.shape[1]
        owner = torch.arange(inputs, device=self.values.device) // (group or inputs)
        zeros = 0 if self.zeros is None else self.zeros.float()[:, owner]
        numbers, scales = self.values.float(), self.scales.float()
        if self.scales.dtype in FLOAT4_SCALES.values():
            numbers = numbers.new_tensor(E2M1)[self.values.long()]
        if self.row_scales is not None:
            scales = scales * self.row_scales
        return (numbers - zeros) * scales[:, owner]


@dataclass(frozen=True)
class Matrix:
    """A weight matrix. Only the kernel set that made it knows the layout of its tensors."""

    spec: WeightSpec
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bound: Tensor | None = None
    """What keeps a product in integers from overflowing."""


@dataclass(frozen=True)
class Fp8Rows:
    """Activations that stand for `values * scales[:, None]`. Each row's largest value is `FP8_MAX`."""

    values: Tensor
    """[tokens, width], float8_e4m3fn, contiguous."""
    scales: Tensor
    """[tokens], float32."""

    @staticmethod
    def empty(tokens: int, width: int, like: Tensor) -> "Fp8Rows":
        values = like.new_empty((tokens, width), dtype=torch.float8_e4m3fn)
        return Fp8Rows(values, like.new_empty(tokens, dtype=torch.float32))

    def expand(self) -> Tensor:
        return self.values.float() * self.scales[:, None]


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a layer norm if `centered`. Weight and bias are float32."""

    weight: Tensor
    eps: float
    centered: bool = False
    bias: Tensor | None = None


@dataclass(frozen=True)
class KVCache:
    """Keys and values, which layers with different block tables may share. A block's layout is the kernel
    set's own. A block is contiguous, but the next may lie further on: go by `stride(0)`."""

    keys: Tensor
    values: Tensor
    block_size: int
    """A multiple of 16."""
    kv_heads: int
    head_size: int
    scales: Tensor | None = None
    """Float32, one for keys and one for values; None means 1. A cache of float8_e4m3fn holds each number
    divided by its scale, and clamped to the type's range."""


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens belong. All tensors are int32.

    The tokens of a sequence are adjacent and have consecutive positions. Padding tokens, which a
    graph may run, are at position 0 of a row that holds a scratch block. Each is a sequence of its own, or
    lies past the end of the last sequence, and then attention need not write its row.
    """

    positions: Tensor
    """[tokens]"""
    rows: Tensor
    """[tokens]: each token's row in `block_tables`."""
    block_tables: Tensor
    """[rows, blocks]. Entries past a sequence's end are stale, and so is the rest of its last block:
    it may hold anything, NaN included. So may any block that lies wholly behind the window of the
    sequence's first token in this step."""
    starts: Tensor
    """[sequences + 1]: the index of each sequence's first token, then the end of the last sequence.
    The last sequences may be empty."""
    longest: int
    """No sequence has more tokens in this step. If it is 1, token i is sequence i."""
    table_mask: int = NO_WRAP
    """A position's entry is at `(position // block_size) & table_mask`, so a window's table can be a ring."""


@dataclass(frozen=True)
class StateBatch:
    """Where a step's recurrent states come from and go to. All tensors are int32.

    A slot is a row of each layer's float32 [slots, size] states. No slot that a step writes is read or
    written again in that step, so the state to which a rollback returns stays whole. Padding tokens are as
    in `Batch`: each has the zero slot as its source, and no target.
    """

    sources: Tensor
    """[tokens]: for a sequence's first token in this step, the slot of the state before it. `NO_SLOT` for
    the tokens that follow, so this alone tells where sequences begin."""
    targets: Tensor
    """[tokens]: the slot that gets the state after this token, or `NO_SLOT`. Any token may have one."""
    starts: Tensor
    longest: int
    """Both as in `Batch`."""


@dataclass(frozen=True)
class Adapters:
    """The LoRA slots of one linear layer, whose outputs are sections side by side, such as q, k and v."""

    down: Tensor
    """[sections, slots, rank, inputs], of the activations' type."""
    up: Tensor
    """[slots, rank, outputs], likewise."""
    ranks: Tensor
    """int32 [sections, slots]: how much of the two is in use."""
    widths: tuple[int, ...]
    """The outputs of each section."""

    def sections(self, out: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each section's part of `out`, `down`, `up` and `ranks`."""
        widths = list(self.widths)
        return zip(out.split(widths, 1), self.down, self.up.split(widths, 2), self.ranks, strict=True)


@dataclass(frozen=True)
class Draws:
    """How to sample each row of logits. Every tensor is [rows]."""

    temperature: Tensor
    """float32; 0 takes the largest logit, and the lowest id among equals."""
    top_k: Tensor
    """int32; 0 is off."""
    top_p: Tensor
    """float32; 1 is off."""
    min_p: Tensor
    """float32; 0 is off."""
    keys: Tensor
    """int64, well mixed: the draw depends on this and the logits alone."""
