"""The three kinds of arithmetic for a matrix, each with its layout and its launches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bulkhead_kernels.cpu import byte_gemm, byte_rows, gemm, panels, quads
from bulkhead_kernels.cpu.int16 import gemm as int16_gemm
from bulkhead_kernels.cpu.int16 import layout as int16_layout
from bulkhead_kernels.cpu.int16 import rows as int16_rows
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.operands import INT16_ENCODINGS, Allocate, Matrix, Quantized, WeightSpec


class Product(NamedTuple):
    out: Tensor
    x: Tensor
    matrix: Matrix
    bias: Tensor | None
    per_token: int = 1
    """Rows of `x`."""
    bands: Tensor | None = None
    """Given for experts."""


@dataclass(frozen=True)
class Arithmetic:
    layout: type[panels.Panels]
    lay_out: Callable[[WeightSpec, int, Allocate], Matrix]
    pack: Callable[[Launcher, Matrix, Tensor | Quantized, int, int], None]
    multiply: Callable[[Launcher, Callable[..., Tensor], Product], None]
    """Its second argument gives scratch space, as `CpuOps._buffer` does."""


def arithmetic_of(spec: WeightSpec, machine: CpuTarget) -> Arithmetic:
    if spec.encoding in INT16_ENCODINGS:
        return Arithmetic(int16_layout.Pairs, int16_layout.lay_out, int16_layout.pack, _multiply_int16)
    if quads.serves(spec, machine):
        return Arithmetic(quads.Quads, quads.lay_out, quads.pack, _multiply_bytes)
    return Arithmetic(panels.Panels, panels.lay_out, panels.pack, _multiply_floats)


def _multiply_floats(launch: Launcher, buffer: Callable[..., Tensor], product: Product) -> None:
    out, x, matrix, bias, per_token, bands = product
    operands = (out, x, bands, bias, *panels.arguments(matrix))
    launch(gemm.multiply, len(x) // per_token, *operands, encoding=matrix.spec.encoding)


def _multiply_int16(launch: Launcher, buffer: Callable[..., Tensor], product: Product) -> None:
    out, x, matrix, bias, per_token, bands = product
    spec, tokens = matrix.spec, len(x) // per_token
    records = buffer("steps", *int16_rows.records_shape(len(x), spec.inputs), dtype=torch.int16)
    launch(int16_rows.round_rows, tokens, records, x, spec.inputs, per_token)
    operands = (out, records, bands, bias, *panels.arguments(matrix))
    launch(int16_gemm.multiply, tokens, *operands, encoding=spec.encoding)


def _multiply_bytes(launch: Launcher, buffer: Callable[..., Tensor], product: Product) -> None:
    out, x, matrix, bias, per_token, bands = product
    spec, tokens, run = matrix.spec, len(x) // per_token, quads.run_of(matrix.spec)
    width = -(-spec.inputs // run) * byte_rows.record_bytes(run)
    records = buffer("records", len(x), width, dtype=torch.int8)
    rounding = (records, x, matrix.bound, spec.inputs, per_token)
    launch(byte_rows.round_rows, tokens, *rounding, encoding=spec.encoding, run=run)
    operands = (out, records, bands, bias, *panels.arguments(matrix))
    launch(byte_gemm.multiply, tokens, *operands, encoding=spec.encoding, run=run, grouped=spec.groups > 1)
