"""What all of the CPU set's methods share."""

import math

import torch
from torch import Tensor

from bulkhead_kernels.cpu.native.launch import Argument
from bulkhead_kernels.cpu.native.program import Launcher
from bulkhead_kernels.cpu.native.target import CpuTarget
from bulkhead_kernels.cpu.ops.products import Product, arithmetic_of
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.operands import Norm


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

    def _multiply(self, product: Product) -> None:
        arithmetic_of(product.matrix.spec, self._target).multiply(self._launch, self._buffer, product)
