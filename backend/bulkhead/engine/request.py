"""A request's state: its samples' tokens and text, when each ends, and what has yet to be delivered."""

import time
from array import array
from asyncio import TimerHandle
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat

from bulkhead.answer_size import AnswerSize
from bulkhead.engine.core.sequence import Sequence
from bulkhead.engine.core.stats import RequestRecord
from bulkhead.engine.inputs.images.packed import PackedImage
from bulkhead.engine.inputs.packed_prompts import PackedPrompt
from bulkhead.engine.inputs.preprocessor import ProcessedInputs
from bulkhead.engine.inputs.resumption import Delivered, Resumption
from bulkhead.engine.inputs.tokenization import Tokenization
from bulkhead.engine.inputs.tokenizer import Tokenizer
from bulkhead.engine.outputs.detokenizer import IncrementalDetokenizer
from bulkhead.engine.structured_output import Constraint
from bulkhead.errors import BulkheadError
from bulkhead.flat_logprobs import FlatLogprobs
from bulkhead.ipc.messages import TokenLogprobs
from bulkhead.outputs import RequestOutput, SampleOutput
from bulkhead.sampling_params import SamplingParams
from bulkhead.tasks import PoolingParams

Listener = Callable[[RequestOutput | BulkheadError], None]
Seed = int | tuple[int, int]
"""The client's, or else the engine's with the request's number."""


@dataclass(slots=True, eq=False)
class SampleState:
    sequence: Sequence
    detokenizer: IncrementalDetokenizer
    constraint: Constraint | None
    logprobs: FlatLogprobs | None
    token_ids: "list[int] | array[int]"
    pieces: list[str] = field(default_factory=list)
    utf8: bytearray = field(default_factory=bytearray)
    """These four hold what has not been delivered. A stream holds little, so it uses the lists, which are
    quicker. A whole answer uses the array and the bytes, which are smaller."""
    num_generated: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None


@dataclass(slots=True, eq=False)
class RequestState:
    id: str
    number: int
    prompt: PackedPrompt
    params: SamplingParams
    listener: Listener
    stream: bool
    queued_tokens: int
    """What it counts for in the queue's bound, until it first runs."""
    pooling: PoolingParams | None = None
    """None if it generates."""
    tokenization: Tokenization | None = None
    """Set if it only tokenizes."""
    images: list[PackedImage] = field(default_factory=list, kw_only=True)
    """Until they are decoded."""
    pixel_bytes: int = field(default=0, kw_only=True)
    """Of the tiles that they make."""
    resumption: Resumption | None = field(default=None, kw_only=True)
    """Set if it is resumable."""

    prompt_ids: list[int] = field(default_factory=list)
    samples: list[SampleState] = field(default_factory=list)
    num_unfinished: int = 0
    prompt_logprobs: FlatLogprobs | None = None
    undelivered: AnswerSize = field(default_factory=AnswerSize)
    """Meaningful only if it does not stream."""
    pooled: list[float] | None = None
    ended: bool = False
    timer: TimerHandle | None = None
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    longest_pause_s: float = 0.0
    """Between two tokens, of whichever samples."""

    inputs: ProcessedInputs = field(init=False)
    seed: Seed = field(init=False)
    _tokenizer: Tokenizer | None = None
    _resume_token: str | None = None
    """Until it is delivered."""

    @property
    def delivered(self) -> list[Delivered]:
        """What each sample's client has from before a resume. Empty if the request began here."""
        return self.resumption.delivered if self.resumption else []

    @property
    def num_delivered(self) -> int:
        return sum(len(sample.token_ids) for sample in self.delivered)

    def set_inputs(self, inputs: ProcessedInputs, tokenizer: Tokenizer | None, engine_seed: int) -> None:
        params = self.params
        self.inputs, self._tokenizer = inputs, tokenizer
        own_seed = engine_seed, self.number
        if self.resumption:
            own_seed, self._resume_token = self.resumption.token.seed, self.resumption.token.to_text()
        self.seed = own_seed if params.seed is None else params.seed
        self.prompt, self.prompt_ids = "", inputs.prompt_ids
        self.num_unfinished = params.n
        if self.delivered:
            # Its client has been waiting for the next token since it came.
            self.last_token = self.arrived
        else:
            self.prompt_logprobs = self._new_logprobs(params.prompt_logprobs, of_prompt=True)

    def add_sample(self, sequence: Sequence) -> SampleState:
        constraints = self.inputs.constraints
        sample = SampleState(
            sequence,
            IncrementalDetokenizer(self._tokenizer, self.prompt_ids, self.params),
            constraints[sequence.index] if constraints else None,
            self._new_logprobs(self.params.logprobs),
            [] if self.stream else array("i"),
        )
        self.samples.append(sample)
        return sample

    def _new_logprobs(self, top: int | None, of_prompt: bool = False) -> FlatLogprobs | None:
        if top is None:
            return None
        return FlatLogprobs(top, self._tokenizer if self.params.detokenize else None, of_prompt)

    def add_prompt_logprobs(self, scores: list[TokenLogprobs]) -> None:
        scored = self.prompt_logprobs
        assert scored is not None
        for position, logprobs in enumerate(scores, len(scored) + 1):
            scored.append(self.prompt_ids[position], logprobs.logprob, logprobs.rank, logprobs.top)
        self.undelivered.add_tokens(len(scores), scored.top)

    def add_token(self, sample: SampleState, token: int, logprobs: TokenLogprobs | None) -> str | None:
        """The reason to finish, if the sample ends with this token."""
        now = time.monotonic()
        if self.last_token is not None and now - self.last_token > self.longest_pause_s:
            self.longest_pause_s = now - self.last_token
        self.last_token = now
        sample.token_ids.append(token)
        if not self.stream:
            self.undelivered.add_tokens(1, self.params.logprobs)
        if logprobs and sample.logprobs is not None:
            sample.cumulative_logprob += logprobs.logprob
            sample.logprobs.append(token, logprobs.logprob, logprobs.rank, logprobs.top)
        return self.follow_token(sample, token)

    def follow_token(self, sample: SampleState, token: int) -> str | None:
        """The part of `add_token` that holds for a token from before a resume too."""
        params, inputs = self.params, self.inputs
        sample.num_generated += 1
        stops = token in inputs.stop_ids
        if not stops or params.include_stop_str_in_output:
            self._add_text(sample, sample.detokenizer.push(token, sample.num_generated > params.min_tokens))
        if stops or sample.detokenizer.stopped:
            return "stop"
        return "length" if sample.num_generated >= inputs.max_tokens else None

    def is_outgrown(self, sample: SampleState) -> bool:
        """At its end by `length`: whether the longer model that it began on would have gone on."""
        if not self.resumption:
            return False
        promised = self.resumption.token.max_tokens
        return sample.num_generated < min(promised, self.params.max_tokens or promised)

    def _add_text(self, sample: SampleState, text: str) -> None:
        if self.stream:
            return sample.pieces.append(text)
        utf8 = text.encode()
        sample.utf8 += utf8
        self.undelivered.text_bytes += len(utf8)

    def finish(self, sample: SampleState, reason: str) -> None:
        self._add_text(sample, sample.detokenizer.flush())
        sample.finish_reason = reason
        self.num_unfinished -= 1

    def take_output(self) -> RequestOutput:
        outputs = []
        for index, sample in enumerate(self.samples):
            if isinstance(sample.token_ids, list):
                new = SampleOutput(index, "".join(sample.pieces), sample.token_ids, sample.finish_reason)
                sample.pieces, sample.token_ids = [], []
            else:
                new = SampleOutput(
                    index, sample.utf8.decode(), sample.token_ids.tolist(), sample.finish_reason
                )
                del sample.utf8[:], sample.token_ids[:]
            new.stop_reason = sample.detokenizer.stop_string
            if sample.logprobs is not None:
                new.cumulative_logprob, new.flat_logprobs = sample.cumulative_logprob, sample.logprobs
                sample.logprobs = self._new_logprobs(self.params.logprobs)
            outputs.append(new)
        output = RequestOutput(self.id, self.prompt_ids, outputs, not self.num_unfinished)
        output.starts_in_reasoning = self.inputs.starts_in_reasoning
        output.num_cached_tokens = (
            0 if self.resumption and self.resumption.delivered else self.samples[0].sequence.num_cached_tokens
        )
        if self._resume_token:
            output.resume_token, self._resume_token = self._resume_token, None
        if self.pooling and self.pooling.task == "embed":
            output.embedding = self.pooled
        else:
            output.scores = self.pooled
        if self.prompt_logprobs is not None:
            output.flat_prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
            if self._tokenizer and self.params.detokenize:
                output.first_prompt_token = self._tokenizer.token_text(self.prompt_ids[0])
        return output

    def record(self, reason: str | None) -> RequestRecord:
        """The lengths are the whole request's, also after a resume. The times are those spent here."""
        now, first = time.monotonic(), self.first_token
        before = [len(sample.token_ids) for sample in self.delivered] or repeat(0)
        longest = max(
            (s.num_generated - had for s, had in zip(self.samples, before, strict=False)), default=0
        )
        cut_short = any(sample.finish_reason == "length" for sample in self.samples)
        pause_s: float | None
        if self.last_token is not None:
            pause_s = max(self.longest_pause_s, now - self.last_token)
        else:
            # No other histogram shows the client that waited in vain.
            pause_s = now - self.arrived if reason else None
        return RequestRecord(
            reason=reason or ("length" if cut_short else "stop"),
            n=self.params.n,
            prompt_tokens=len(self.prompt_ids),
            generated_tokens=sum(sample.num_generated for sample in self.samples),
            queue_s=None if self.started is None else self.started - self.arrived,
            first_token_s=None if first is None or self.delivered else first - self.arrived,
            per_token_s=(now - first) / (longest - 1) if first is not None and longest > 1 else None,
            total_s=now - self.arrived,
            longest_pause_s=pause_s,
        )
