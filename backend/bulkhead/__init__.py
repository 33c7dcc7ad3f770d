"""A language-model backend for NVIDIA Triton Inference Server, and its engine on its own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bulkhead.errors import BulkheadError
from bulkhead.libraries import explaining_failure
from bulkhead.outputs import Logprob, RequestOutput, SampleOutput
from bulkhead.prompts import Chat
from bulkhead.sampling_params import SamplingParams

if TYPE_CHECKING:
    from bulkhead.engine.engine import Engine

__all__ = ["BulkheadError", "Chat", "Engine", "Logprob", "RequestOutput", "SampleOutput", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Ranks import this package too, and have no use for tokenizers or the hub's client.
    if name == "Engine":
        with explaining_failure():
            return import_module("bulkhead.engine.engine").Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
