"""From a Triton request's tensors to what the engine takes."""

import logging
import threading
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from bulkhead import limits, values
from bulkhead.answer_size import too_large
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.prompts import Chat, Prompt, TextPair
from bulkhead.resume import ResumeRecord
from bulkhead.sampling_params import SamplingParams
from bulkhead.server.config import OPTIONAL_OUTPUTS
from bulkhead.tasks import PoolingParams, PoolingTask, read_pooling_params

_FLAGS = {f"return_{name}": name for name in OPTIONAL_OUTPUTS}
_SAMPLING_KEYS = (*SamplingParams.__struct_fields__, "guided_decoding")
_POOLING_INPUTS: dict[str, tuple[PoolingTask, tuple[str, ...]]] = {
    "embedding_request": ("embed", ("dimensions",)),
    "score_request": ("score", ("use_activation", "max_tokens_per_doc")),
    "classification_request": ("classify", ("use_activation",)),
}
"""Each one's task, and the keys of `pooling_params` that only it has."""
ECHO_ADVICE = "it has the prompt before each sample, so set exclude_input_in_output to true"

log = logging.getLogger("bulkhead")
_warned_of_ignored_keys = threading.Event()


@dataclass(frozen=True, slots=True)
class ResponseFormat:
    """How the client wants its responses."""

    returns: tuple[str, ...]
    echo: bool = False
    """The prompt goes before the output."""
    echo_text: bytes | None = None
    """The prompt, if it is echoed and came as text."""
    shows_logprobs: bool = False
    waits_for_text: bool = False
    """The client may take any response for a token, so the first is held until it has text."""
    logprob_bytes: bool = False
    """A token that is part of a character comes with its bytes."""


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: Prompt
    params: SamplingParams
    stream: bool
    response_format: ResponseFormat
    resume: ResumeRecord | None
    hand_over: bool


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    prompt: str | list[int] | TextPair
    params: PoolingParams
    response_format: ResponseFormat


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    prompt: Prompt
    options: Tokenization
    response_format: ResponseFormat


class DescribeRequest:
    """A question about the model, which computes nothing."""


def read_request(request: Any) -> GenerationRequest | PoolingRequest | TokenizeRequest | DescribeRequest:
    arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    if _flag(arrays, "describe", False):
        return DescribeRequest()
    images = _read_images(arrays)
    returns = tuple(_FLAGS[name] for name in arrays if name in _FLAGS and _flag(arrays, name, False))
    parameters = _read_parameters(request, needed="sampling_parameters" not in arrays)
    logprob_bytes = values.boolean("logprob_bytes", parameters.pop("logprob_bytes", False))
    if pooled := [name for name in _POOLING_INPUTS if name in arrays]:
        if len(pooled) > 1:
            raise InvalidArgument(f"a request cannot have both {pooled[0]} and {pooled[1]}")
        if images:
            raise Unsupported("images serve only to generate text; remove the image input")
        if _read_params(arrays, parameters).lora_name:
            raise Unsupported("embeddings and scores come from the base model alone; remove lora_name")
        return _read_pooling(pooled[0], _bytes(arrays, pooled[0]), returns)

    plain = _read_prompt(arrays)
    prompt: Any = {"prompt": plain, "multi_modal_data": {"image": images}} if images else plain
    if _flag(arrays, "tokenize", False):
        response_format = ResponseFormat(tuple({*returns, "token_ids"}))
        return TokenizeRequest(prompt, _read_tokenization(parameters), response_format)
    stream = _flag(arrays, "stream", False)
    echo = not _flag(arrays, "exclude_input_in_output", stream)
    if echo and stream:
        raise InvalidArgument("exclude_input_in_output cannot be false when streaming; leave it out")
    params = _read_params(arrays, parameters)
    if (resume := _read_resume(arrays, stream)) is not None:
        returns = tuple(dict.fromkeys((*returns, "token_ids", "resume_token")))
    text = _bytes(arrays, "text_input") if isinstance(plain, str) else None
    if echo and text and len(text) * params.n > limits.MAX_ANSWER_BYTES:
        raise too_large(ECHO_ADVICE)
    response_format = ResponseFormat(
        returns,
        echo,
        text if echo else None,
        shows_logprobs=params.logprobs is not None,
        waits_for_text=text is not None and params.detokenize and "token_ids" not in returns,
        logprob_bytes=logprob_bytes,
    )
    if params.logprobs is None and "cumulative_logprob" in returns:
        params = structs.replace(params, logprobs=0)
    return GenerationRequest(
        prompt, params, stream, response_format, resume, _flag(arrays, "hand_over", True)
    )


def _read_resume(arrays: dict[str, Any], stream: bool) -> ResumeRecord | None:
    """A client that always sends the tensor leaves its element empty."""
    if "resume" in arrays and (text := _bytes(arrays, "resume")):
        return ResumeRecord.from_json(text)
    return ResumeRecord() if stream and _flag(arrays, "resumable", False) else None


def _read_images(arrays: dict[str, Any]) -> list[object]:
    """A client that always sends the tensor leaves its element empty."""
    if "image" not in arrays:
        return []
    if arrays["image"].size > limits.MAX_IMAGES:
        raise InvalidArgument(f"image has over {limits.MAX_IMAGES:,} elements; send fewer")
    images: list[object] = arrays["image"].ravel().tolist()
    return [] if images == [b""] else images


def _read_prompt(arrays: dict[str, Any]) -> Prompt:
    given = [name for name in ("text_input", "prompt_token_ids", "messages") if name in arrays]
    if len(given) > 1 and given[0] == "text_input" and not _bytes(arrays, "text_input"):
        del given[0]
    if len(given) != 1:
        raise InvalidArgument(
            "a request needs exactly one of text_input, prompt_token_ids and messages, "
            f"and this one has {' and '.join(given) or 'none'}"
        )
    if given[0] == "text_input":
        return _read_text(_bytes(arrays, "text_input"))
    if given[0] == "messages":
        return _read_chat(_bytes(arrays, "messages"))
    ids = arrays["prompt_token_ids"]
    if ids.size > limits.MAX_PROMPT_TOKEN_IDS:
        raise InvalidArgument(
            f"prompt_token_ids is over the limit of {limits.MAX_PROMPT_TOKEN_IDS:,} tokens; shorten it"
        )
    # The engine copies the array as it is, where a list would take an object for each id.
    flat: Prompt = ids.ravel()
    return flat


def _read_text(data: bytes) -> str:
    if len(data) > limits.MAX_PROMPT_BYTES:
        raise InvalidArgument(
            f"text_input is over the limit of {limits.MAX_PROMPT_BYTES:,} bytes; shorten it"
        )
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"text_input is not valid UTF-8 at byte {error.start:,}") from None


def _read_chat(data: bytes) -> Chat:
    chat = limits.parse_json(data, "messages", images=True)
    known = ("messages", "tools", "chat_template_kwargs", "continue_final_message")
    fields = _fields("messages", chat, *known) if isinstance(chat, dict) else {"messages": chat}
    messages, tools = fields.get("messages"), fields.get("tools")
    if not isinstance(messages, list):
        raise values.wrong("messages", "a JSON list of chat messages", messages)
    if not isinstance(tools, list | None):
        raise values.wrong("tools", "a JSON list", tools)
    if not isinstance(variables := fields.get("chat_template_kwargs"), dict | None):
        raise values.wrong("chat_template_kwargs", "a JSON object", variables)
    continues = values.boolean("continue_final_message", fields.get("continue_final_message") or False)
    return Chat(messages, tools, variables, continue_final_message=continues)


def _read_parameters(request: Any, needed: bool) -> dict[str, Any]:
    """Triton's request parameters. Where the request can do without them, an error in them is ignored."""
    what = "sampling_parameters"
    try:
        return dict(values.mapping(what, limits.parse_json(request.parameters() or "{}", what)))
    except UnicodeDecodeError:
        if needed:
            raise InvalidArgument("the request's parameters are not valid UTF-8") from None
    except InvalidArgument:
        if needed:
            raise
    return {}


def _read_params(arrays: dict[str, Any], parameters: dict[str, Any]) -> SamplingParams:
    if "sampling_parameters" not in arrays:
        return SamplingParams.from_mapping(parameters)
    params = SamplingParams.from_json(_bytes(arrays, "sampling_parameters"))
    ignored = parameters and [key for key in _SAMPLING_KEYS if key in parameters]
    if ignored and not _warned_of_ignored_keys.is_set():
        _warned_of_ignored_keys.set()
        log.warning(
            "Ignored %s in a request's body or parameters, as it also has sampling_parameters. "
            "Put every sampling key into sampling_parameters. This is logged only once",
            ", ".join(ignored),
        )
    return params


def _read_tokenization(parameters: dict[str, Any]) -> Tokenization:
    given = _fields("the request's parameters", parameters, "add_special_tokens", "token_names")
    return Tokenization(**{key: values.boolean(key, value) for key, value in given.items()})


def _read_pooling(what: str, data: bytes, returns: tuple[str, ...]) -> PoolingRequest:
    task, keys = _POOLING_INPUTS[what]
    text_keys = ("query", "document") if task == "score" else ("input",)
    fields = _fields(what, limits.parse_json(data, what), *text_keys, "pooling_params")
    prompt = fields.get("input")
    if task == "score":
        prompt = _read_pair(what, fields, *text_keys)
    elif task == "classify" and isinstance(prompt, dict):
        pair = _fields(f"{what}.input", prompt, "text", "text_pair")
        prompt = _read_pair(f"{what}.input", pair, "text", "text_pair")
    elif not isinstance(prompt, str | list):
        raise values.wrong(f"{what}.input", "text or a list of token ids", prompt)
    given = _fields("pooling_params", fields.get("pooling_params") or {}, *keys, "truncate_prompt_tokens")
    if isinstance(dimensions := given.get("dimensions"), list) and len(dimensions) == 1:
        given["dimensions"] = dimensions[0]
    params = read_pooling_params(PoolingParams(task, **given), prefix="pooling_params.")
    response_format = ResponseFormat(tuple(name for name in returns if name.startswith("num_")))
    return PoolingRequest(prompt, params, response_format)


def _read_pair(what: str, fields: dict[str, Any], *keys: str) -> TextPair:
    for key in keys:
        if not isinstance(fields.get(key), str):
            raise InvalidArgument(f"{what}.{key} must be a string")
    return TextPair(*map(fields.__getitem__, keys))


def _fields(what: str, value: object, *known: str) -> dict[str, Any]:
    fields = dict(values.mapping(what, value))
    for key in fields.keys() - known:
        raise values.unknown(f"key of {what}", key, known)
    return fields


def _only(arrays: dict[str, Any], name: str) -> object:
    # `config.pbtxt` may declare an input with another shape or type than ours.
    if arrays[name].size != 1:
        raise InvalidArgument(
            f"{name} must have one element, not {arrays[name].size:,}; send a request for each"
        )
    return arrays[name].item()


def _bytes(arrays: dict[str, Any], name: str) -> bytes:
    if not isinstance(value := _only(arrays, name), bytes):
        raise values.wrong(name, "a string", value)
    return value


def _flag(arrays: dict[str, Any], name: str, default: bool) -> bool:
    return values.boolean(name, _only(arrays, name)) if name in arrays else default
