"""How a text becomes one vector: an embedding, or a classification head's logits.

The ranks pool the tokens' final states and run the layers that follow. The stub does what a request can
change: it cuts and normalizes an embedding, and applies the activation to logits.
"""

from typing import Literal

import numpy as np
from msgspec import Struct

from bulkhead.tasks import Task

POOLED = np.dtype("<f4")
"""The element of a packed vector."""

PoolingMode = Literal["lasttoken", "cls", "mean", "mean_sqrt_len_tokens", "max"]
HeadActivation = Literal["identity", "sigmoid", "softmax", "tanh"]


class ClassifierSpec(Struct, frozen=True):
    labels: tuple[str, ...]
    classify_activation: HeadActivation
    score_activation: HeadActivation
    use_activation: bool = True
    """For requests that do not say."""


class PoolingSpec(Struct, frozen=True, kw_only=True):
    mode: PoolingMode = "lasttoken"
    size: int = 0
    """How many numbers the ranks give for a text."""
    normalize: bool = True
    dimensions: int | None = None
    """For requests that do not say."""
    classifier: ClassifierSpec | None = None
    """A model with a classification head gives no embeddings."""
    is_declared: bool = False
    """The checkpoint has sentence-transformers' files, and so was made to embed."""
    refusal: str | None = None
    """Why a checkpoint that generates cannot embed. That is no reason to fail its load."""

    max_tokens: int | None = None
    """sentence-transformers' `max_seq_length`. A longer text is cut."""
    always_cuts: bool = False
    """A text is also cut to the tokenizer's and the model's length, where it would otherwise be refused."""
    lowercase: bool = False
    skipped_token: int | None = None
    """The last token that is pooled is the last that is not this one."""

    def tasks(self, generates: bool, asked: str = "auto") -> tuple[Task, ...]:
        """The model's main task comes first. `asked` is `Settings.asked_task`."""
        if self.classifier:
            if len(self.classifier.labels) > 1:
                return ("classify",)
            return ("classify", "score") if asked == "classify" else ("score", "classify")
        if self.refusal:
            return ("generate",) if generates else ()
        if not generates:
            return ("embed",)
        embeds_first = asked in ("embed", "pooling") or (asked == "auto" and self.is_declared)
        return ("embed", "generate") if embeds_first else ("generate", "embed")

    def positions(self, tokens: list[int]) -> range:
        """Those whose states are pooled."""
        if self.mode == "cls":
            return range(1)
        if self.mode != "lasttoken":
            return range(len(tokens))
        last = len(tokens) - 1
        while last and tokens[last] == self.skipped_token:
            last -= 1
        return range(last, last + 1)


class PoolRange(Struct, array_like=True):
    """Pool the final states of `count` of the step's tokens.

    A decoder's prompt may take several steps. Each but the last is answered with its running total, which
    the next one brings back, so that the ranks keep nothing that a swap would lose.
    """

    first: int
    count: int
    length: int
    """In the last range of a text, how many tokens all its ranges have. Otherwise 0."""
    total: bytes = b""
    """The answer to the range before, if there was one."""
