"""Plain torch, written to be read: the meaning that the tuned sets are tested against."""

from bulkhead_kernels.reference.kernels import ReferenceKernels

__all__ = ["ReferenceKernels"]
