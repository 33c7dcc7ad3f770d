"""A request's samples as the scheduler takes them."""

from array import array
from hashlib import blake2b

from msgspec import msgpack, structs

from bulkhead.engine.core.forked_tokens import ForkedTokens
from bulkhead.engine.core.sequence import Sequence
from bulkhead.engine.inputs.packed_sampling import pack_sampling
from bulkhead.engine.lora.peft_files import AdapterFile
from bulkhead.engine.request import RequestState, Seed

_NEVER_SEEN_BY_RANKS = ("priority", "timeout_s", "cache_salt")
_TEXTS = ("stop", "bad_words", "structured_outputs")


def first_sequence(request: RequestState, adapter: AdapterFile | None, salt: bytes | None) -> Sequence:
    params, inputs = request.params, request.inputs
    prompt_length = len(inputs.prompt_ids)
    sequence = Sequence(
        request.number,
        0,
        inputs.prompt_ids[:],
        prompt_length + inputs.max_tokens,
        pack_sampling(params, _sampling_key(request.seed, 0), prompt_length, inputs.stop_ids),
        params.priority,
        adapter,
        salt,
        generates=not request.pooling,
        shares_prompt=params.n > 1,
        output_positions=inputs.pooled_positions,
        num_pooled=len(inputs.pooled_positions),
        second_text=inputs.second_text,
        constrained=bool(inputs.constraints),
        tiles=inputs.tiles,
        fingerprint=_fingerprint(request, adapter),
        unseeded=params.seed is None and params.temperature > 0,
    )
    if request.prompt_logprobs is not None:
        sequence.output_positions, sequence.num_prompt_logprobs = (
            range(prompt_length - 1),
            params.prompt_logprobs,
        )
    return sequence


def fork_sequence(first: Sequence, index: int, seed: Seed) -> Sequence:
    """`first` has computed no more than the prompt, so its block hashes hold for the fork too."""
    return Sequence(
        first.request_number,
        index,
        ForkedTokens(first.tokens, first.sampling.prompt_length),
        first.max_length,
        structs.replace(first.sampling, key=_sampling_key(seed, index)),
        first.priority,
        first.adapter,
        first.cache_salt,
        shares_prompt=True,
        constrained=first.constrained,
        block_hashes=first.block_hashes[:],
        tiles=first.tiles,
        fingerprint=first.fingerprint,
        unseeded=first.unseeded,
    )


def resumed_sequences(request: RequestState, first: Sequence) -> list[Sequence]:
    """All samples, as yet without their delivered tokens.

    Those may be forged, so they go by their stream's fingerprint, and cannot have their request's convicted.
    """
    first.fingerprint, first.unseeded = stream_fingerprint(request, first.fingerprint), False
    return [first, *(fork_sequence(first, index, request.seed) for index in range(1, request.params.n))]


def stream_fingerprint(request: RequestState, fingerprint: bytes) -> bytes:
    """Equal for all resumes of one stream, wherever they were cut. `fingerprint` is the request's."""
    assert request.resumption
    return blake2b(fingerprint + request.resumption.token.stream_id, digest_size=16).digest()


def _sampling_key(seed: Seed, index: int) -> int:
    return int.from_bytes(blake2b(repr((seed, index)).encode(), digest_size=8).digest())


def _fingerprint(request: RequestState, adapter: AdapterFile | None) -> bytes:
    """Equal for two requests that give the ranks the same work."""
    params = structs.asdict(request.params) | dict.fromkeys(_NEVER_SEEN_BY_RANKS)
    # MessagePack would leave a UTF-8 copy inside each string, for as long as the request lasts.
    params |= {key: repr(params[key]) for key in _TEXTS if params[key]}
    digest = blake2b(
        msgpack.encode((params, bool(request.pooling), adapter and adapter.digest)), digest_size=16
    )
    digest.update(array("i", request.prompt_ids))
    if tiles := request.inputs.tiles:
        digest.update(tiles.identity(0, len(request.prompt_ids)))
    return digest.digest()
