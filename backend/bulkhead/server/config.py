"""The model's Triton configuration: its tensors, and what `config.pbtxt` must not set."""

from collections.abc import Mapping
from typing import Any

from bulkhead.errors import InvalidArgument

OPTIONAL_OUTPUTS = {
    "finish_reason": ("TYPE_STRING", -1),
    "cumulative_logprob": ("TYPE_FP32", -1),
    "logprobs": ("TYPE_STRING", -1),
    "num_input_tokens": ("TYPE_UINT32", 1),
    "num_output_tokens": ("TYPE_UINT32", -1),
    "token_ids": ("TYPE_STRING", -1),
    "prompt_logprobs": ("TYPE_STRING", 1),
    "first_prompt_token": ("TYPE_STRING", 1),
    "starts_in_reasoning": ("TYPE_BOOL", 1),
    "input_token_ids": ("TYPE_STRING", 1),
    "num_cached_tokens": ("TYPE_UINT32", 1),
    "stop_reason": ("TYPE_STRING", -1),
}
FIRST_RESPONSE_ONLY = frozenset(
    {"input_token_ids", "num_cached_tokens", "starts_in_reasoning", "resume_token"}
)
OUTPUTS = {"text_output": ("TYPE_STRING", -1), **OPTIONAL_OUTPUTS, "resume_token": ("TYPE_STRING", 1)}
INPUTS = {
    "text_input": ("TYPE_STRING", 1),
    "prompt_token_ids": ("TYPE_INT32", -1),
    "messages": ("TYPE_STRING", 1),
    "embedding_request": ("TYPE_STRING", 1),
    "score_request": ("TYPE_STRING", 1),
    "classification_request": ("TYPE_STRING", 1),
    "image": ("TYPE_STRING", -1),
    "describe": ("TYPE_BOOL", 1),
    "tokenize": ("TYPE_BOOL", 1),
    "stream": ("TYPE_BOOL", 1),
    "resumable": ("TYPE_BOOL", 1),
    "resume": ("TYPE_STRING", 1),
    "hand_over": ("TYPE_BOOL", 1),
    "sampling_parameters": ("TYPE_STRING", 1),
    "exclude_input_in_output": ("TYPE_BOOL", 1),
    **{f"return_{name}": ("TYPE_BOOL", 1) for name in OPTIONAL_OUTPUTS},
}


def complete(config: Any) -> None:
    """Add what `config.pbtxt` leaves out. Triton refuses a name that is added twice."""
    listed = config.as_dict()
    inputs = {entry["name"]: entry for entry in listed["input"]}
    outputs = {entry["name"] for entry in listed["output"]}
    for name, (kind, size) in INPUTS.items():
        if name not in inputs:
            config.add_input({"name": name, "data_type": kind, "dims": [size], "optional": True})
    if "text_input" in inputs:
        # A file written for the vLLM backend requires it, which would bar the other forms of prompt.
        inputs["text_input"]["optional"] = True
    for name, (kind, size) in OUTPUTS.items():
        if name not in outputs:
            config.add_output({"name": name, "data_type": kind, "dims": [size]})
    # What the file sets otherwise is left for `check`: an error here would reach the user as a traceback.
    if listed.get("model_transaction_policy", {}).get("decoupled", True):
        config.set_model_transaction_policy({"decoupled": True})


def check(config: Mapping[str, Any]) -> None:
    if size := config.get("max_batch_size"):
        raise InvalidArgument(
            f"config.pbtxt has max_batch_size: {size}; set it to 0 or remove it. The engine batches requests "
            "itself, and max_num_seqs in model.json limits a batch"
        )
    # Besides a file that says false, Triton can be told not to complete configurations.
    if not config.get("model_transaction_policy", {}).get("decoupled"):
        raise InvalidArgument(
            "config.pbtxt must have model_transaction_policy { decoupled: true }, since an answer may be "
            "a stream; write that in the file"
        )
