"""Triton loads this file. The backend itself is in the `bulkhead` package."""

from bulkhead.server import TritonPythonModel

__all__ = ["TritonPythonModel"]
