"""What a client has received of a stream, from which any copy of the model can continue it."""

from collections.abc import Sequence
from typing import Protocol, Self

import msgspec

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from bulkhead.outputs import RequestOutput

OTHER_MODEL = "cannot resume here:"
"""How the reason of a refusal starts if another replica may fit."""
_STRETCH_BYTES = 64 << 10


class SampleDelta(Protocol):
    """What one output or response adds to a sample."""

    text: str
    token_ids: list[int]
    cumulative_logprob: float | None


class DeliveredSample(msgspec.Struct):
    token_ids: list[int]
    text_bytes: int
    """The size of its text in UTF-8."""
    cumulative_logprob: float | None = None


class ResumeRecord(msgspec.Struct):
    """Give it every output of a stream, also those that come after a resume."""

    token: str = ""
    """Empty until the first output. To resume from an empty record begins a resumable stream."""
    samples: list[DeliveredSample] = []

    def add(self, output: RequestOutput) -> None:
        self.add_samples(output.resume_token, output.outputs)

    def add_samples(self, token: str | None, samples: Sequence[SampleDelta]) -> None:
        """As `add`, for a response from the wire. Only a first one has a `token`."""
        if not self.samples:
            self.token, self.samples = token or "", [DeliveredSample([], 0) for _ in samples]
        for mine, new in zip(self.samples, samples, strict=True):
            mine.token_ids += new.token_ids
            mine.text_bytes += len(new.text.encode())
            mine.cumulative_logprob = new.cumulative_logprob

    def to_json(self) -> bytes:
        """The value of the input `resume`."""
        return msgspec.json.encode(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        text = text.encode(errors="replace") if isinstance(text, str) else text
        if len(text) > limits.MAX_RESUME_BYTES:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_RESUME_BYTES:,} bytes")
        if text.count(b"{") > limits.MAX_N + 1:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_N} samples")
        if text.count(b",") > limits.MAX_RESUME_TOKENS + 3 * limits.MAX_N:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_RESUME_TOKENS:,} tokens")
        try:
            raw = msgspec.json.decode(text, type=_RawRecord)
            samples = [
                DeliveredSample(_parse_ids(bytes(each.token_ids)), each.text_bytes, each.cumulative_logprob)
                for each in raw.samples
            ]
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InvalidArgument(f"resume is not a valid record: {str(error)[:200]}") from None
        return cls(raw.token, samples)


class _RawSample(msgspec.Struct, forbid_unknown_fields=True):
    token_ids: msgspec.Raw
    text_bytes: int
    cumulative_logprob: float | None = None


class _RawRecord(msgspec.Struct, forbid_unknown_fields=True):
    token: str
    samples: list[_RawSample]


def _parse_ids(data: bytes) -> list[int]:
    """A stretch at a time, since the parser holds the GIL throughout a call."""
    ids: list[int] = []
    opener, start = b"", 0
    try:
        while (end := data.find(b",", start + _STRETCH_BYTES)) > 0:
            ids += msgspec.json.decode(opener + data[start:end] + b"]", type=list[int])
            opener, start = b"[", end + 1
        ids += msgspec.json.decode(opener + data[start:], type=list[int])
    except msgspec.DecodeError:
        raise InvalidArgument("resume has token_ids that are not a list of whole numbers") from None
    return ids
