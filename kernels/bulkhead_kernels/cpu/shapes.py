"""Native code checks nothing, so whatever launches a kernel checks its operands with this."""

import torch
from torch import Tensor


def expect(shape: tuple[int, ...], *tensors: Tensor | None, dtype: torch.dtype = torch.float32) -> None:
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
            found = f"{tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}"
            raise ValueError(f"a kernel expected {tuple(shape)} of {dtype} on the CPU and got {found}")
        if shape[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
            raise ValueError("a kernel got a tensor whose rows are not contiguous")
