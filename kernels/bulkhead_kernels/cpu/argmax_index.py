"""An argmax index's memory, and the launches of `screening.py` that use it."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import panels, screening
from bulkhead_kernels.cpu.int16.rows import records_shape
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.interface import ArgmaxIndex
from bulkhead_kernels.operands import INT16_ENCODINGS, Allocate, Matrix


class CpuArgmaxIndex(ArgmaxIndex):
    def __init__(self, launch: Launcher, lanes: int, matrix: Matrix, allocate: Allocate) -> None:
        self._launch, self._matrix, self._width = launch, matrix, 2 * lanes
        spec = matrix.spec
        count = -(-spec.outputs // self._width)
        self._padded = panels.padded(spec.inputs)
        self._data = allocate((count, self._padded * self._width), torch.int8)
        self._outputs = allocate((count, 2 * self._width), torch.float32)
        """Each panel's scales, then its slacks."""
        self._columns = allocate((2, spec.inputs), torch.float32)
        """The inputs' means, then their spreads."""

    def fill(self) -> None:
        given, encoding = panels.arguments(self._matrix), self._matrix.spec.encoding
        self._launch(screening.survey, None, self._columns, *given, encoding=encoding)
        self._launch(
            screening.draw, None, self._data, self._outputs, self._columns, *given, encoding=encoding
        )

    def largest(self, out: Tensor, x: Tensor, rows: Tensor, count: int) -> None:
        spec, tokens, launch = self._matrix.spec, len(rows), self._launch
        expect((tokens, 2), out)
        expect((len(x), spec.inputs), x)
        expect((tokens,), rows, dtype=torch.int32)
        count = max(0, min(count, spec.outputs))
        used = max(1, -(-count // self._width))
        rounds = spec.encoding in INT16_ENCODINGS
        records, rounded = (
            torch.empty(shape, dtype=torch.int16, device="cpu")
            for shape in (records_shape(tokens, spec.inputs), (tokens, self._padded))
        )
        seen, facts, ceilings = (
            torch.empty(tokens, width, dtype=torch.float32, device="cpu")
            for width in (spec.inputs, len(screening.FACTS), used)
        )
        launch(screening.gather, tokens, seen, records, x, rows, spec.inputs, rounds=rounds)
        launch(screening.round_rows, tokens, rounded, facts, seen, self._columns, spec.inputs)
        launch(
            screening.screen, tokens, ceilings, rounded, facts, self._data, self._outputs, spec.inputs, used
        )
        operands = (records if rounds else seen, count, *panels.arguments(self._matrix))
        launch(screening.choose, tokens, out, ceilings, *operands, encoding=spec.encoding)
