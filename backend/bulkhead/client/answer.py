"""A request's responses, one by one and joined."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Sample:
    text: str = ""
    num_tokens: int = 0
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    logprobs: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    stop_reason: str | None = field(default=None, kw_only=True)


@dataclass(slots=True)
class Chunk:
    """One response: what is new for each sample. It may hold several tokens."""

    samples: list[Sample]
    num_input_tokens: int = 0
    prompt_logprobs: list[dict[str, dict[str, Any]] | None] | None = None
    time: float = field(default_factory=time.monotonic)
    """When it arrived."""
    first_prompt_token: str | None = field(default=None, kw_only=True)
    input_token_ids: list[int] | None = field(default=None, kw_only=True)
    num_cached_tokens: int = field(default=0, kw_only=True)
    """Like `input_token_ids`, it comes with the first response."""
    starts_in_reasoning: bool = field(default=False, kw_only=True)
    resume_token: str | None = field(default=None, kw_only=True, repr=False, compare=False)
    moves: int = field(default=0, kw_only=True)
    """How often the request has been cut off and sent again so far."""

    def drop_first_only(self) -> None:
        """A resumed stream has a first response of its own, which is not the caller's first."""
        self.prompt_logprobs = self.first_prompt_token = self.input_token_ids = self.resume_token = None
        self.num_cached_tokens, self.starts_in_reasoning = 0, False

    @property
    def text(self) -> str:
        """Of the first sample, as are `token_ids` and `finish_reason`."""
        return self.samples[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.samples[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.samples[0].finish_reason

    @property
    def num_tokens(self) -> int:
        """Of all samples."""
        return sum(sample.num_tokens for sample in self.samples)


@dataclass(slots=True)
class Answer(Chunk):
    """A request's chunks, joined. Its `time` is when the request was sent."""

    samples: list[Sample] = field(default_factory=lambda: [Sample()])
    chunks: list[Chunk] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        self.samples += [Sample() for _ in chunk.samples[len(self.samples) :]]
        for mine, new in zip(self.samples, chunk.samples, strict=True):
            mine.text += new.text
            mine.num_tokens += new.num_tokens
            mine.token_ids += new.token_ids
            mine.logprobs += new.logprobs
            mine.finish_reason, mine.cumulative_logprob = new.finish_reason, new.cumulative_logprob
            mine.stop_reason = new.stop_reason
        self.num_input_tokens, self.moves = chunk.num_input_tokens, chunk.moves
        if not self.chunks:
            self.starts_in_reasoning = chunk.starts_in_reasoning
            self.input_token_ids, self.num_cached_tokens = chunk.input_token_ids, chunk.num_cached_tokens
        if chunk.prompt_logprobs:
            self.prompt_logprobs, self.first_prompt_token = chunk.prompt_logprobs, chunk.first_prompt_token
        self.chunks.append(chunk)

    @property
    def first_token_s(self) -> float:
        return self.chunks[0].time - self.time

    @property
    def longest_pause_s(self) -> float:
        return max((b.time - a.time for a, b in itertools.pairwise(self.chunks)), default=0.0)
