"""The CPU set's kernels for weight matrices: their layout, lookups and products."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import gemm, integers, panels
from bulkhead_kernels.cpu.argmax_index import CpuArgmaxIndex
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface import ArgmaxIndex
from bulkhead_kernels.interface.matrices import MatrixKernels
from bulkhead_kernels.operands import (
    INT16_RUN,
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
        return panels.lay_out(spec, self._target.lanes, allocate)

    def pack(self, matrix: Matrix, rows: Tensor | Quantized, first: int = 0, member: int = 0) -> None:
        panels.pack(self._launch, matrix, rows, first, member)

    def embed(
        self, out: Tensor, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0, add: bool = False
    ) -> None:
        expect((len(out), table.spec.inputs), out)
        expect((len(out),), ids, dtype=torch.int32)
        arguments = (out, ids, first, float(scale), *panels.arguments(table))
        self._launch(gemm.embed, len(out), *arguments, encoding=table.spec.encoding, add=add)

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        spec, tokens = matrix.spec, x.shape[0]
        expect((tokens, spec.outputs), out)
        expect((tokens, spec.inputs), x)
        expect((spec.outputs,), bias)
        given = panels.arguments(matrix)
        if spec.encoding != "int16":
            return self._launch(gemm.linear, tokens, out, x, bias, *given, encoding=spec.encoding)
        rounded = self._buffer("rounded", tokens, panels.padded(spec.inputs), dtype=torch.int16)
        units = self._buffer("units", tokens, -(-spec.inputs // INT16_RUN))
        self._launch(integers.round_runs, tokens, rounded, units, x, spec.inputs)
        self._launch(integers.linear, tokens, out, rounded, units, bias, *given)

    def argmax_index(self, matrix: Matrix, allocate: Allocate) -> ArgmaxIndex | None:
        if matrix.spec.encoding not in PLAIN_DTYPES or not self._target.multiplies_pairs:
            return None
        return CpuArgmaxIndex(self._launch, self._target.lanes, matrix, allocate)
