"""The kernel set for NVIDIA GPUs, in the Triton language."""

from bulkhead_kernels.cuda.kernels import CudaKernels

__all__ = ["CudaKernels"]
