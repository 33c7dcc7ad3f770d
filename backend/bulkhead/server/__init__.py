"""The only code that knows Triton. A `model.py` needs one line: `from bulkhead.server import ...`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bulkhead.server.model import TritonPythonModel

__all__ = ["TritonPythonModel"]


def __getattr__(name: str) -> Any:
    # Triton's own module exists only inside its stub, and the launcher imports from this package too.
    if name == "TritonPythonModel":
        return import_module("bulkhead.server.model").TritonPythonModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
