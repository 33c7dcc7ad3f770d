"""The CPU set's kernels for weight matrices: their layout, lookups and products."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import byte_gemm, gemm, panels, quads
from bulkhead_kernels.cpu.argmax_index import CpuArgmaxIndex
from bulkhead_kernels.cpu.int16 import gemm as int16_gemm
from bulkhead_kernels.cpu.int16 import layout as int16_layout
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface import ArgmaxIndex
from bulkhead_kernels.interface.matrices import MatrixKernels
from bulkhead_kernels.operands import (
    INT16_ENCODINGS,
    PLAIN_DTYPES,
    Allocate,
    Matrix,
    Quantized,
    WeightSpec,
)

_EMBED = {panels: gemm.embed, quads: byte_gemm.embed, int16_layout: int16_gemm.embed}


class CpuMatrixOps(CpuOps, MatrixKernels):
    @property
    def int16_is_faster(self) -> bool:
        return self._target.multiplies_pairs

    def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
        matrix: Matrix = self._layout(spec).lay_out(spec, self._target.lanes, allocate)
        return matrix

    def pack(self, matrix: Matrix, rows: Tensor | Quantized, first: int = 0, member: int = 0) -> None:
        self._layout(matrix.spec).pack(self._launch, matrix, rows, first, member)

    def embed(
        self, out: Tensor, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0, add: bool = False
    ) -> None:
        expect((len(out), table.spec.inputs), out)
        expect((len(out),), ids, dtype=torch.int32)
        arguments = (out, ids, first, float(scale), *panels.arguments(table))
        kernel = _EMBED[self._layout(table.spec)]
        self._launch(kernel, len(out), *arguments, encoding=table.spec.encoding, add=add)

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        spec, tokens = matrix.spec, x.shape[0]
        expect((tokens, spec.outputs), out)
        expect((tokens, spec.inputs), x)
        expect((spec.outputs,), bias)
        if self._layout(spec) is not panels:
            return self._multiply_integers(out, x, matrix, bias, tokens)
        self._launch(gemm.linear, tokens, out, x, bias, *panels.arguments(matrix), encoding=spec.encoding)

    def argmax_index(self, matrix: Matrix, allocate: Allocate) -> ArgmaxIndex | None:
        if matrix.spec.encoding not in (*PLAIN_DTYPES, *INT16_ENCODINGS) or not self._target.multiplies_pairs:
            return None
        return CpuArgmaxIndex(self._launch, self._target.lanes, matrix, allocate)
