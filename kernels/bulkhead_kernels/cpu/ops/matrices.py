"""The CPU set's kernels for weight matrices: their layout, lookups and products."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import byte_gemm, gemm, int16_weights, integers, panels, quads
from bulkhead_kernels.cpu.argmax_index import CpuArgmaxIndex
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface import ArgmaxIndex
from bulkhead_kernels.interface.matrices import MatrixKernels
from bulkhead_kernels.operands import (
    PLAIN_DTYPES,
    Allocate,
    Matrix,
    Quantized,
    WeightSpec,
)


class CpuMatrixOps(CpuOps, MatrixKernels):
    @property
    def int16_is_faster(self) -> bool:
        return self._target.multiplies_pairs

    def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
        layout = quads if quads.serves(spec, self._target) else panels
        return layout.lay_out(spec, self._target.lanes, allocate)

    def pack(self, matrix: Matrix, rows: Tensor | Quantized, first: int = 0, member: int = 0) -> None:
        if matrix.spec.encoding == "int16" and isinstance(rows, Tensor):
            rows = int16_weights.rounded(self._launch, rows)
        layout = quads if quads.serves(matrix.spec, self._target) else panels
        layout.pack(self._launch, matrix, rows, first, member)

    def embed(
        self, out: Tensor, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0, add: bool = False
    ) -> None:
        expect((len(out), table.spec.inputs), out)
        expect((len(out),), ids, dtype=torch.int32)
        arguments = (out, ids, first, float(scale), *panels.arguments(table))
        kernel = byte_gemm.embed if quads.serves(table.spec, self._target) else gemm.embed
        self._launch(kernel, len(out), *arguments, encoding=table.spec.encoding, add=add)

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        spec, tokens = matrix.spec, x.shape[0]
        expect((tokens, spec.outputs), out)
        expect((tokens, spec.inputs), x)
        expect((spec.outputs,), bias)
        if quads.serves(spec, self._target):
            return self._multiply_bytes(out, x, matrix, bias, tokens)
        given = panels.arguments(matrix)
        if spec.encoding != "int16":
            return self._launch(gemm.linear, tokens, out, x, bias, *given, encoding=spec.encoding)
        self._launch(integers.linear, tokens, out, *self._rounded_to_int16(x, tokens), bias, *given)

    def argmax_index(self, matrix: Matrix, allocate: Allocate) -> ArgmaxIndex | None:
        if matrix.spec.encoding not in (*PLAIN_DTYPES, "int16") or not self._target.multiplies_pairs:
            return None
        return CpuArgmaxIndex(self._launch, self._target.lanes, matrix, allocate)
