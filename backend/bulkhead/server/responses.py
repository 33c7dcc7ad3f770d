"""From the engine's outputs and errors to Triton responses."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from msgspec.json import encode

from bulkhead.errors import BulkheadError
from bulkhead.outputs import RequestOutput
from bulkhead.server.inputs import ResponseFormat
from bulkhead.server.logprobs import encode_logprobs
from bulkhead.server.triton_text import to_triton_text


def send_output(
    sender: Any, output: RequestOutput, response_format: ResponseFormat, echo: bytes = b""
) -> None:
    if vector := output.embedding or output.scores:
        texts = [encode(vector)]
    else:
        texts = [echo + sample.text.encode() for sample in output.outputs]
    tensors = [pb_utils.Tensor("text_output", _strings(texts))]
    for name in response_format.returns:
        if (array := _BUILDERS[name](output, response_format)) is not None:
            tensors.append(pb_utils.Tensor(name, array))
    flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if output.finished else 0
    sender.send(pb_utils.InferenceResponse(output_tensors=tensors), flags=flags)


def send_description(sender: Any, description: dict[str, Any]) -> None:
    response = pb_utils.InferenceResponse([pb_utils.Tensor("text_output", _strings([encode(description)]))])
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def send_error(sender: Any, error: BulkheadError) -> None:
    # Triton has no code for a missed deadline.
    code = getattr(pb_utils.TritonError, error.code, pb_utils.TritonError.UNAVAILABLE)
    response = pb_utils.InferenceResponse(error=pb_utils.TritonError(to_triton_text(str(error)), code))
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def _strings(items: list[bytes]) -> Any:
    return np.array(items, dtype=np.object_)


def _logprobs(output: RequestOutput, response_format: ResponseFormat) -> Any:
    each = [sample.flat_logprobs if response_format.shows_logprobs else None for sample in output.outputs]
    return _strings(
        [b"null" if flat is None else encode_logprobs(flat, response_format.logprob_bytes) for flat in each]
    )


def _prompt_logprobs(output: RequestOutput, response_format: ResponseFormat) -> Any:
    flat = output.flat_prompt_logprobs
    return None if flat is None else _strings([encode_logprobs(flat, response_format.logprob_bytes)])


def _first_prompt_token(output: RequestOutput, response_format: ResponseFormat) -> Any:
    return None if output.first_prompt_token is None else _strings([output.first_prompt_token.encode()])


def _stop_reason(output: RequestOutput, response_format: ResponseFormat) -> Any:
    reasons = [(sample.stop_reason or "").encode() for sample in output.outputs]
    return _strings(reasons) if any(reasons) else None


_BUILDERS: dict[str, Callable[[RequestOutput, ResponseFormat], Any]] = {
    "finish_reason": lambda output, _: _strings([str(s.finish_reason).encode() for s in output.outputs]),
    "cumulative_logprob": lambda output, _: np.array(
        [s.cumulative_logprob or 0.0 for s in output.outputs], np.float32
    ),
    "logprobs": _logprobs,
    # Without a dimension, as the vLLM backend sends it.
    "num_input_tokens": lambda output, _: np.array(len(output.prompt_token_ids), np.uint32),
    "num_output_tokens": lambda output, _: np.array(
        [len(s.token_ids) for s in output.outputs] or [0], np.uint32
    ),
    "token_ids": lambda output, _: _strings([encode(s.token_ids) for s in output.outputs]),
    "prompt_logprobs": _prompt_logprobs,
    "first_prompt_token": _first_prompt_token,
    "input_token_ids": lambda output, _: _strings([encode(output.prompt_token_ids)]),
    "num_cached_tokens": lambda output, _: np.array([output.num_cached_tokens], np.uint32),
    "resume_token": lambda output, _: _strings([(output.resume_token or "").encode()]),
    "stop_reason": _stop_reason,
    "starts_in_reasoning": lambda output, _: np.array([output.starts_in_reasoning], np.bool_),
}
