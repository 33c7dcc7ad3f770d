"""The token that a resumable stream gets: what its first copy decided, and digests of what it was given.

It is not signed, as copies share no secret. So nothing in it is trusted further than a request's own
parameters are.
"""

import base64
import zlib
from datetime import datetime
from typing import Annotated, Self

import msgspec

from bulkhead.engine.inputs.model_fingerprint import ModelFingerprint
from bulkhead.errors import InvalidArgument
from bulkhead.resume import OTHER_MODEL
from bulkhead.values import INT32_MAX

_VERSION = "r1"
_MAX_CHARS = 4096
_Count = Annotated[int, msgspec.Meta(ge=1, le=INT32_MAX)]


def cannot_resume_here(why: str) -> InvalidArgument:
    return InvalidArgument(f"{OTHER_MODEL} {why}; resume it on another replica, or send the request anew")


class ResumeToken(msgspec.Struct, array_like=True):
    stream_id: bytes
    """Random, so only the stream's own client can have it convicted."""
    model: ModelFingerprint
    seed: tuple[int, int]
    """For the draws of a request that has none of its own."""
    local_time: Annotated[datetime, msgspec.Meta(tz=False)]
    """What the chat template takes for now."""
    kept_tokens: _Count | None
    """What the prompt was truncated to. Like `max_tokens`, it may have followed from the model's length."""
    # These are known once the request is prepared.
    max_tokens: _Count = 1
    prompt_length: _Count = 1
    prompt: bytes = b""
    image_tokens: int = 0
    """The most that an image could become, which may follow from the device. 0 if there is no image."""
    adapter: bytes = b""
    params: dict[str, int] = {}
    """A checksum for each that is not at its default."""

    def to_text(self) -> str:
        data = msgspec.msgpack.encode(self)
        return f"{_VERSION}.{base64.urlsafe_b64encode(_checksum(data) + data).decode()}"

    @classmethod
    def from_text(cls, text: object) -> Self:
        if isinstance(text, str) and len(text) <= _MAX_CHARS:
            version, _, encoded = text.partition(".")
            if version != _VERSION and encoded and version[:1] == "r" and version[1:].isdecimal():
                raise cannot_resume_here(
                    "the stream began on a version of Bulkhead with another token format"
                )
            try:
                data = base64.b64decode(encoded, b"-_", validate=True)
                if version == _VERSION and data[:4] == _checksum(data[4:]):
                    return msgspec.msgpack.decode(data[4:], type=cls)
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
        raise InvalidArgument("resume has a damaged token; send the first response's resume_token unchanged")


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
