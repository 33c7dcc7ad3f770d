"""The CPU set's kernels for weight matrices: their layout, lookups and products."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import embedding, panels
from bulkhead_kernels.cpu.argmax_index import CpuArgmaxIndex
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.ops.products import Product, arithmetic_of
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


class CpuMatrixOps(CpuOps, MatrixKernels):
    @property
    def int16_is_faster(self) -> bool:
        return self._target.multiplies_pairs

    def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
        return arithmetic_of(spec, self._target).lay_out(spec, self._target.lanes, allocate)

    def pack(self, matrix: Matrix, rows: Tensor | Quantized, first: int = 0, member: int = 0) -> None:
        arithmetic_of(matrix.spec, self._target).pack(self._launch, matrix, rows, first, member)

    def embed(
        self, out: Tensor, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0, add: bool = False
    ) -> None:
        expect((len(out), table.spec.inputs), out)
        expect((len(out),), ids, dtype=torch.int32)
        arguments = (out, ids, first, float(scale), *panels.arguments(table))
        layout: type = arithmetic_of(table.spec, self._target).layout
        self._launch(
            embedding.embed, len(out), *arguments, layout=layout, encoding=table.spec.encoding, add=add
        )

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        spec, tokens = matrix.spec, x.shape[0]
        expect((tokens, spec.outputs), out)
        expect((tokens, spec.inputs), x)
        expect((spec.outputs,), bias)
        self._multiply(Product(out, x, matrix, bias))

    def argmax_index(self, matrix: Matrix, allocate: Allocate) -> ArgmaxIndex | None:
        if matrix.spec.encoding not in (*PLAIN_DTYPES, *INT16_ENCODINGS) or not self._target.multiplies_pairs:
            return None
        return CpuArgmaxIndex(self._launch, self._target.lanes, matrix, allocate)
