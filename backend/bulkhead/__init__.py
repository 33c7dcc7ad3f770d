"""A language-model backend for NVIDIA Triton Inference Server, and its engine on its own."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bulkhead.errors import BulkheadError
from bulkhead.libraries import explaining_failure
from bulkhead.outputs import Logprob, RequestOutput, SampleOutput
from bulkhead.prompts import Chat, TextPair

if TYPE_CHECKING:
    from bulkhead.engine.engine import Engine
    from bulkhead.resume import ResumeRecord
    from bulkhead.sampling_params import SamplingParams

__all__ = [
    "BulkheadError",
    "Chat",
    "Engine",
    "Logprob",
    "RequestOutput",
    "ResumeRecord",
    "SampleOutput",
    "SamplingParams",
    "TextPair",
]


def __getattr__(name: str) -> Any:
    # Ranks import this package too, and have no use for tokenizers or the hub's client.
    if name == "Engine":
        with explaining_failure():
            return import_module("bulkhead.engine.engine").Engine
    # With no library imported up to here, a command can name all that are missing.
    if name == "SamplingParams":
        return import_module("bulkhead.sampling_params").SamplingParams
    if name == "ResumeRecord":
        return import_module("bulkhead.resume").ResumeRecord
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
