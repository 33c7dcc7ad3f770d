"""Kernels for the CPU, traced from Python and compiled by LLVM for the host's vector unit."""

from bulkhead_kernels.cpu.cores import usable_cores
from bulkhead_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels", "usable_cores"]
