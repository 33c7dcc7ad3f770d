"""What all of the CPU set's methods share."""

import math

import torch
from torch import Tensor

from bulkhead_kernels.cpu import byte_gemm, byte_rows, integers, panels, quads
from bulkhead_kernels.cpu.native.launch import Argument
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.operands import (
    INT16_RUN,
    Matrix,
    Norm,
)


def norm_arguments(norm: Norm | None, width: int) -> tuple[Argument, ...]:
    if norm is None:
        return None, None, 0.0
    expect((width,), norm.weight, norm.bias)
    return norm.weight, norm.bias, float(norm.eps)


class CpuOps:
    threads: int
    _target: CpuTarget
    _launch: Launcher
    _buffers: dict[str, Tensor]

    def _buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Scratch space that all calls share. A recording keeps the one that it was made with."""
        size = math.prod(shape)
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.empty(size, dtype=dtype, device="cpu")
        return self._buffers[name][:size].view(shape)

    def _rounded_to_int16(self, x: Tensor, tokens: int, per_token: int = 1) -> tuple[Tensor, Tensor]:
        """Rows for a matrix of int16, and their units."""
        rows, inputs = x.shape
        rounded = self._buffer("rounded", rows, panels.padded(inputs), dtype=torch.int16)
        units = self._buffer("units", rows, -(-inputs // INT16_RUN))
        self._launch(integers.round_runs, tokens, rounded, units, x, inputs, per_token)
        return rounded, units

    def _multiply_bytes(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None,
        tokens: int,
        per_token: int = 1,
        bands: Tensor | None = None,
    ) -> None:
        """Round `x` to 8 bits and multiply it, by the experts of its `bands` if there are any."""
        spec, run = matrix.spec, quads.run_of(matrix.spec)
        width = -(-spec.inputs // run) * byte_rows.record_bytes(run)
        records = self._buffer("records", len(x), width, dtype=torch.int8)
        rounding = (records, x, matrix.bound, spec.inputs, per_token)
        self._launch(byte_rows.round_rows, tokens, *rounding, encoding=spec.encoding, run=run)
        operands = (out, records, bands, bias, *panels.arguments(matrix))
        self._launch(
            byte_gemm.multiply, tokens, *operands, encoding=spec.encoding, run=run, grouped=spec.groups > 1
        )
