"""What a client has received of a stream, from which any copy of the model can continue it."""

from collections.abc import Sequence
from typing import Protocol, Self

import msgspec

from bulkhead import limits
from bulkhead.errors import InvalidArgument
from bulkhead.outputs import RequestOutput

OTHER_MODEL = "cannot resume here:"
"""How the reason of a refusal starts if another replica may fit."""


class SampleDelta(Protocol):
    """What one output or response adds to a sample."""

    text: str
    token_ids: list[int]
    cumulative_logprob: float | None


class DeliveredSample(msgspec.Struct, forbid_unknown_fields=True):
    token_ids: list[int]
    text_bytes: int
    """The size of its text in UTF-8."""
    cumulative_logprob: float | None = None


class ResumeRecord(msgspec.Struct, forbid_unknown_fields=True):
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
        # The parser holds the GIL throughout, and its time grows with these.
        if text.count(b"{") > limits.MAX_N + 1:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_N} samples")
        if text.count(b",") > limits.MAX_RESUME_TOKENS + 3 * limits.MAX_N:
            raise InvalidArgument(f"resume is over the limit of {limits.MAX_RESUME_TOKENS:,} tokens")
        try:
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidArgument(f"resume is not a valid record: {str(error)[:200]}") from None
