"""A resumable stream's token and delivered tokens, and the checks that they fit a request and a model."""

import json
import secrets
import zlib
from array import array
from dataclasses import dataclass, field, replace
from datetime import datetime
from hashlib import blake2b
from typing import NamedTuple, Self

from msgspec import structs

from bulkhead import limits, values
from bulkhead.engine.inputs.model_fingerprint import DIGEST_BYTES, ModelFingerprint
from bulkhead.engine.inputs.preprocessor import ProcessedInputs
from bulkhead.engine.inputs.resume_token import ResumeToken, cannot_resume_here
from bulkhead.engine.lora.peft_files import AdapterFile
from bulkhead.errors import InvalidArgument, Unavailable
from bulkhead.resume import DeliveredSample, ResumeRecord
from bulkhead.sampling_params import SamplingParams

_MAY_CHANGE = ("priority", "timeout_s", "cache_salt", "prompt_logprobs")
_STRETCH = 1 << 14
_DEFAULTS = structs.asdict(SamplingParams())
_read_logprob = values.number(-3e38, 1)


class HandedOver(Unavailable):
    """No fault of the stream's or the model's, so it counts as cancelled."""


class Delivered(NamedTuple):
    """A `DeliveredSample`, compact and out of the caller's reach."""

    token_ids: "array[int]"
    text_bytes: int
    cumulative_logprob: float


@dataclass(slots=True)
class Resumption:
    token: ResumeToken
    delivered: list[Delivered] = field(default_factory=list)
    """Empty if the stream begins here."""
    hands_over: bool = True

    @classmethod
    def begin(cls, model: ModelFingerprint, seed: tuple[int, int] | None, kept_tokens: int | None) -> Self:
        """A random seed is the stream's own, since the engine's would tell what other requests draw."""
        now = datetime.now().replace(microsecond=0)
        seed = seed or (secrets.randbits(64), 0)
        return cls(ResumeToken(secrets.token_bytes(12), structs.replace(model), seed, now, kept_tokens))

    @classmethod
    def read(cls, record: ResumeRecord, n: int, model: ModelFingerprint, max_model_len: int) -> Self:
        """The checks that are quick."""
        token = ResumeToken.from_text(record.token)
        if parts := model.differences(token.model):
            raise cannot_resume_here(
                f"this model differs in its {' and '.join(parts)} from the one that began the stream"
            )
        if len(record.samples) != n:
            raise InvalidArgument(f"resume has {len(record.samples):,} samples, and the request's n is {n}")
        if token.prompt_length >= max_model_len:
            raise outgrown()
        if sum(len(sample.token_ids) for sample in record.samples) > limits.MAX_RESUME_TOKENS:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_RESUME_TOKENS:,} tokens")
        return cls(token, [_pack(f"resume: sample {at}", sample) for at, sample in enumerate(record.samples)])

    def bind(self, params: SamplingParams, inputs: ProcessedInputs, image_tokens: int) -> ProcessedInputs:
        """Put the prepared request into a new token, or hold it to an old one. This blocks."""
        token, checksums, prompt = self.token, _checksums(params), _prompt_digest(inputs)
        if not self.delivered:
            token.params, token.prompt, token.image_tokens = checksums, prompt, image_tokens
            token.max_tokens, token.prompt_length = inputs.max_tokens, len(inputs.prompt_ids)
            return inputs
        if changed := [key for key in _DEFAULTS if checksums.get(key) != token.params.get(key)]:
            raise InvalidArgument(
                f"resume is for a request that differs in {', '.join(changed)}; send the original parameters"
            )
        if prompt != token.prompt:
            if image_tokens and token.image_tokens not in (0, image_tokens):
                raise cannot_resume_here("this model resizes images otherwise; see mm_processor_kwargs")
            raise InvalidArgument("resume is for another prompt or other images; send the original ones")
        return replace(inputs, max_tokens=min(inputs.max_tokens, token.max_tokens))

    def bind_adapter(self, adapter: AdapterFile | None) -> None:
        digest = adapter.digest[:DIGEST_BYTES] if adapter else b""
        if not self.delivered:
            self.token.adapter = digest
        elif digest != self.token.adapter:
            raise cannot_resume_here("this adapter differs from the one that began the stream")


def outgrown() -> InvalidArgument:
    """To end the stream with `length` would give a shorter answer than it was promised."""
    return cannot_resume_here("the stream needs more tokens than this model's max_model_len")


def _pack(what: str, sample: DeliveredSample) -> Delivered:
    token_ids = array("i")
    try:
        # Other threads get the GIL between stretches.
        for at in range(0, len(sample.token_ids), _STRETCH):
            token_ids += array("i", sample.token_ids[at : at + _STRETCH])
    except (TypeError, OverflowError):
        raise InvalidArgument(f"{what} has a token id outside the vocabulary") from None
    return Delivered(
        token_ids,
        values.integer(0)(f"{what}: text_bytes", sample.text_bytes),
        _read_logprob(f"{what}: cumulative_logprob", sample.cumulative_logprob or 0.0),
    )


def _checksums(params: SamplingParams) -> dict[str, int]:
    """Defaults are left out, so that a version with more parameters reads the same."""
    given = structs.asdict(params)
    if structure := params.structured_outputs:
        given["structured_outputs"] = {
            key: value for key, value in structs.asdict(structure).items() if value
        }
    return {
        key: zlib.crc32(json.dumps(value, sort_keys=True).encode())
        for key, value in given.items()
        if value != _DEFAULTS[key] and key not in _MAY_CHANGE
    }


def _prompt_digest(inputs: ProcessedInputs) -> bytes:
    digest = blake2b(array("i", inputs.prompt_ids), digest_size=DIGEST_BYTES)
    if inputs.tiles:
        digest.update(inputs.tiles.identity(0, len(inputs.prompt_ids)))
    return digest.digest()
