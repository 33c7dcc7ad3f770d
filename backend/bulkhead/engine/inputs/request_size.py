"""The memory that a request holds from its arrival to its end, apart from its answer. Rounded up."""

import sys

from bulkhead.engine.inputs.packed_prompts import SerializedChat
from bulkhead.engine.request import RequestState
from bulkhead.sampling_params import SamplingParams

_REQUEST = 4096
_SAMPLE = 2048
# A place in the request's list and in the first sample's, and a share of a block's key.
_PROMPT_TOKEN = 21
# A place in the record and in its sample's list, an object, and a share of a block's key.
_DELIVERED_TOKEN = 52
_POINTER, _INT = 8, 32
# The rest are an entry's objects, its place in their containers, and its packed copy for the ranks.
_STOP_ID = 200
_BIAS = 120
# Until the rules are compiled: three masks of the largest vocabularies, and a multiple of their source.
_MASKS = 3 * 32 << 10
_COMPILED_GROWTH = 8
_BAD_WORD = 1024


def request_bytes(request: RequestState, rules_bytes: int | None = None) -> int:
    """`rules_bytes` is None until the request is prepared. Its text still counts then, for an echo."""
    params, prompt, prepared = request.params, request.prompt, rules_bytes is not None
    delivered = request.num_delivered
    sources = rules_source_bytes(params)
    if rules_bytes is None:
        rules_bytes = (
            _MASKS + _COMPILED_GROWTH * sources + _BAD_WORD * len(params.bad_words) if sources else 0
        )
    return (
        _REQUEST
        + sys.getsizeof(prompt.json if isinstance(prompt, SerializedChat) else prompt)
        # Each sample has its own table of blocks and list of their keys.
        + (request.queued_tokens - delivered) * (_PROMPT_TOKEN + params.n)
        + delivered * _DELIVERED_TOKEN
        + params.n * (_SAMPLE + _POINTER * len(params.stop))
        + _strings_bytes(params.stop)
        + _STOP_ID * len(params.stop_token_ids)
        + _BIAS * len(params.logit_bias or ())
        + (_POINTER + (1 if prepared else _INT)) * len(params.allowed_token_ids or ())
        + sum(sys.getsizeof(image.data) for image in request.images)
        + request.pixel_bytes
        + sources
        + rules_bytes
    )


def rules_source_bytes(params: SamplingParams) -> int:
    """Of its bad words and its grammar."""
    size = _strings_bytes(params.bad_words)
    if structure := params.structured_outputs:
        size += _strings_bytes(structure.choice or (structure.json or structure.regex or structure.grammar,))
    return size


def _strings_bytes(strings: tuple[object, ...]) -> int:
    return sum(map(sys.getsizeof, strings)) + _POINTER * len(strings)
