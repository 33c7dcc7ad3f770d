"""What all of the CPU set's methods share."""

import math
from types import ModuleType

import torch
from torch import Tensor

from bulkhead_kernels.cpu import byte_gemm, byte_rows, panels, quads
from bulkhead_kernels.cpu.int16 import gemm as int16_gemm
from bulkhead_kernels.cpu.int16 import layout as int16_layout
from bulkhead_kernels.cpu.int16 import rows as int16_rows
from bulkhead_kernels.cpu.native.launch import Argument
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.operands import (
    INT16_ENCODINGS,
    Matrix,
    Norm,
    WeightSpec,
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

    def _layout(self, spec: WeightSpec) -> ModuleType:
        """The module whose `lay_out` and `pack` serve this matrix."""
        if spec.encoding in INT16_ENCODINGS:
            return int16_layout
        return quads if quads.serves(spec, self._target) else panels

    def _multiply_integers(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        bias: Tensor | None,
        tokens: int,
        per_token: int = 1,
        bands: Tensor | None = None,
    ) -> None:
        """Round `x` to integers and multiply it, by the experts of its `bands` if there are any."""
        spec, operands = matrix.spec, (bands, bias, *panels.arguments(matrix))
        if spec.encoding in INT16_ENCODINGS:
            records = self._buffer("steps", *int16_rows.records_shape(len(x), spec.inputs), dtype=torch.int16)
            self._launch(int16_rows.round_rows, tokens, records, x, spec.inputs, per_token)
            return self._launch(int16_gemm.multiply, tokens, out, records, *operands, encoding=spec.encoding)
        run, grouped = quads.run_of(spec), spec.groups > 1
        width = -(-spec.inputs // run) * byte_rows.record_bytes(run)
        records = self._buffer("records", len(x), width, dtype=torch.int8)
        rounding = (records, x, matrix.bound, spec.inputs, per_token)
        self._launch(byte_rows.round_rows, tokens, *rounding, encoding=spec.encoding, run=run)
        self._launch(
            byte_gemm.multiply,
            tokens,
            out,
            records,
            *operands,
            encoding=spec.encoding,
            run=run,
            grouped=grouped,
        )
