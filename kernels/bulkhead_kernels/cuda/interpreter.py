"""A repair to the interpreter of Triton 3.6, the version that torch 2.11 requires."""

from functools import cache
from typing import Any

import triton


@cache
def mend_loop_bounds() -> None:
    """It takes a loop's bound by `int` of an array with one dimension, which numpy refuses from 2.4 on."""
    if not triton.__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    # This runs at each launch, and so would undo a repair of the class itself.
    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())  # type: ignore[attr-defined]

    interpreter._patch_lang_tensor = patch_and_mend
