"""Kernels for weight matrices: their layout, lookups and products."""

from abc import ABC, abstractmethod

from torch import Tensor

from bulkhead_kernels.operands import (
    Allocate,
    Matrix,
    Quantized,
    WeightSpec,
)


class ArgmaxIndex(ABC):
    """A rough, small copy of a matrix. It spares most of the work of finding a product's largest output."""

    @abstractmethod
    def fill(self) -> None:
        """Once the matrix is packed."""

    @abstractmethod
    def largest(self, out: Tensor, x: Tensor, rows: Tensor, count: int) -> None:
        """The largest of the first `count` outputs that `linear` gives each of the int32 `rows` of `x`.

        Float32 `out` is [rows, 2]: the output, to the last bit, and its number, the lowest among equals.
        The output is NaN if any is. This can be recorded.
        """


class MatrixKernels(ABC):
    @property
    def int16_is_faster(self) -> bool:
        """Whether `linear` takes matrices of int16, and multiplies many rows faster with them."""
        return False

    @abstractmethod
    def matrix(self, spec: WeightSpec, allocate: Allocate) -> Matrix:
        """Lay out a matrix, without touching its memory."""

    @abstractmethod
    def pack(self, matrix: Matrix, rows: Tensor | Quantized, first: int = 0, member: int = 0) -> None:
        """Store host `rows` as the outputs from `first` on, in one member of the stack.

        Plain rows may have any float type and any strides. A matrix of int16 takes them too, and rounds them.
        """

    @abstractmethod
    def embed(
        self, out: Tensor, table: Matrix, ids: Tensor, first: int = 0, scale: float = 1.0, add: bool = False
    ) -> None:
        """Set `out`, or add to it, row `ids - first` of `table` times `scale`. A missing row is zeros."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        """out = x @ matrix.T + bias. The bias has the activations' type."""

    def argmax_index(self, matrix: Matrix, allocate: Allocate) -> ArgmaxIndex | None:
        """Lay out an argmax index, without touching its memory, or answer None where one would not pay."""
        return None
