"""What a request yields. A stream's outputs each hold what is new; joined, they equal the whole."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from bulkhead.flat_logprobs import FlatLogprobs


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None


Logprobs = dict[int, Logprob]
"""One position: the token that stands there first, then the most likely ones."""


@dataclass(slots=True)
class SampleOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    """`stop` or `length`, from the output in which this sample ends onwards."""
    cumulative_logprob: float | None = None
    """Over all of the sample's tokens so far, if `logprobs` was asked for."""
    logprobs: list[Logprobs] | None = None
    stop_reason: str | None = field(default=None, kw_only=True)
    """The stop string that has ended it, if one has."""
    if TYPE_CHECKING:
        flat_logprobs: FlatLogprobs | None = field(init=False)
        held_logprobs: object = field(init=False)


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[SampleOutput]
    """One for each of the `n` samples, even those with nothing new."""
    finished: bool = False
    prompt_logprobs: list[Logprobs | None] | None = None
    """In the first output only. The first token has none."""
    embedding: list[float] | None = None
    first_prompt_token: str | None = None
    """Beside `prompt_logprobs`: the text of the token that they leave out."""
    scores: list[float] | None = None
    """From a classification head, one for each of `ModelInfo.labels`."""
    num_cached_tokens: int = field(default=0, kw_only=True)
    """Of the prompt's tokens, those that came from the prefix cache."""
    starts_in_reasoning: bool = field(default=False, kw_only=True)
    """The prompt has opened a block of reasoning, so each text starts inside it."""
    resume_token: str | None = field(default=None, kw_only=True)
    """In the first output of a resumable stream. `ResumeRecord` keeps it."""
    if TYPE_CHECKING:
        flat_prompt_logprobs: FlatLogprobs | None = field(init=False)
        held_prompt_logprobs: object = field(init=False)

    def extend(self, later: "RequestOutput") -> None:
        """Take in the next output of the same request."""
        for mine, new in zip(self.outputs, later.outputs, strict=True):
            mine.text += new.text
            mine.token_ids += new.token_ids
            mine.finish_reason, mine.stop_reason = new.finish_reason, new.stop_reason
            mine.cumulative_logprob = new.cumulative_logprob
            if new.held_logprobs is None:
                continue
            if mine.flat_logprobs is not None and new.flat_logprobs is not None:
                mine.flat_logprobs.extend(new.flat_logprobs)
            elif mine.logprobs is not None and new.logprobs:
                mine.logprobs += new.logprobs
        self.finished = later.finished


def _unpack_when_read(owner: type, name: str) -> None:
    """Let a field hold `FlatLogprobs`, as `flat_NAME`, until its first reader gets a list made of them.

    The reader's thread then pays for the objects, and not the engine's. The server never makes them.
    `held_NAME` is whichever form is there, and is the quick way to see that there is none.
    """
    slot = getattr(owner, name)

    def flat(output: object) -> FlatLogprobs | None:
        held = slot.__get__(output)
        return held if isinstance(held, FlatLogprobs) else None

    def unpacked(output: object) -> Any:
        if (held := flat(output)) is not None:
            slot.__set__(output, [*[None] * held.of_prompt, *held.positions(Logprob)])
        return slot.__get__(output)

    setattr(owner, name, property(unpacked, slot.__set__))
    setattr(owner, f"held_{name}", slot)
    setattr(owner, f"flat_{name}", property(flat, slot.__set__))


_unpack_when_read(SampleOutput, "logprobs")
_unpack_when_read(RequestOutput, "prompt_logprobs")
