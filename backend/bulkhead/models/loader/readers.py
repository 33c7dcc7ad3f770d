"""One stored matrix, whatever its format, as rows that kernels can pack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from bulkhead.models.loader.tensor_files import StoredTensor
from bulkhead_kernels.operands import Encoding, Quantized


class MatrixReader(ABC):
    """Rows are outputs and columns are inputs."""

    encoding: Encoding
    """How it is to be held in memory."""

    @abstractmethod
    def read(self, rows: range) -> Tensor | Quantized:
        """These rows, in the columns that the rank holds."""

    @property
    @abstractmethod
    def columns(self) -> "Columns": ...

    def read_strided(self, rows: range) -> Tensor | Quantized:
        """As `read`, for a range with any step."""
        return self.read(range(rows.start, rows[-1] + 1))[:: rows.step]


@dataclass(frozen=True)
class Columns:
    """The inputs of a matrix as the rank holds it."""

    count: int
    group: int = 0
    order: tuple[int, ...] | None = None
    """Which of the rank's inputs each column takes, if not its own."""
    short_scales: bool = False
    """As in `WeightSpec`."""

    def expand(self, rows: Tensor | Quantized, inputs: int) -> Tensor:
        """Rows that have these columns, as plain numbers with the rank's `inputs` in their own order."""
        plain = rows.expand(self.group) if isinstance(rows, Quantized) else rows
        if self.order is None:
            return plain
        # Padding columns are zeros, and so add nothing to the input that they name.
        return plain.new_zeros(len(plain), inputs).index_add_(1, torch.tensor(self.order), plain)


@dataclass
class PlainReader(MatrixReader):
    entry: StoredTensor
    inputs: range
    encoding: Encoding
    transposed: bool = False

    @property
    def columns(self) -> Columns:
        return Columns(len(self.inputs))

    def read(self, rows: range) -> Tensor:
        block = (
            self.entry.read(self.inputs, rows).T if self.transposed else self.entry.read(rows, self.inputs)
        )
        return block.float() if block.dtype.itemsize > 4 else block
