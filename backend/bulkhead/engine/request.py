"""A request's truth: its samples' tokens and text, when each ends, and what has yet to be delivered."""

import time
from asyncio import TimerHandle
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from operator import add

import numpy as np
from msgspec import structs

from bulkhead.engine.adapter_files import AdapterFile
from bulkhead.engine.constraints import Constraint
from bulkhead.engine.forked_tokens import ForkedTokens, Tokens
from bulkhead.engine.intake import Prepared
from bulkhead.engine.sampling import pack_sampling
from bulkhead.engine.sequence import Sequence
from bulkhead.engine.stats import RequestRecord
from bulkhead.engine.text import TextStream, Tokenizer
from bulkhead.errors import BulkheadError
from bulkhead.messages import TOKEN_VALUE, Ranked
from bulkhead.outputs import Logprob, Logprobs, RequestOutput, SampleOutput
from bulkhead.prompts import Prompt
from bulkhead.sampling_params import SamplingParams

Listener = Callable[[RequestOutput | BulkheadError], None]


@dataclass(slots=True, eq=False)
class Sample:
    sequence: Sequence
    text: TextStream
    constraint: Constraint | None
    pieces: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    """These three hold what has not been delivered."""
    generated: int = 0
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None


@dataclass(slots=True, eq=False)
class Request:
    id: str
    number: int
    prompt: Prompt
    params: SamplingParams
    listener: Listener
    stream: bool
    queued_tokens: int
    """What it counts for in the queue's bound, until it first runs."""
    embeds: bool = False
    dimensions: int | None = None

    prompt_ids: list[int] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    unfinished: int = 0
    prompt_logprobs: list[Logprobs | None] | None = None
    pooled: list[float] = field(default_factory=list)
    embedding: list[float] | None = None
    ended: bool = False
    timer: TimerHandle | None = None
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    first_token: float | None = None

    _prepared: Prepared | None = None
    _tokenizer: Tokenizer | None = None

    def begin(self, prepared: Prepared, tokenizer: Tokenizer | None) -> None:
        self._prepared, self._tokenizer = prepared, tokenizer
        self.prompt, self.prompt_ids = "", prepared.prompt_ids
        self.unfinished = self.params.n
        if self.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]

    def add_sample(self, engine_seed: int, adapter: AdapterFile | None, salt: bytes | None) -> Sample:
        params, prepared, index = self.params, self._prepared, len(self.samples)
        assert prepared
        seed = (engine_seed, self.number) if params.seed is None else params.seed
        key = int.from_bytes(blake2b(repr((seed, index)).encode(), digest_size=8).digest())
        prompt_length = len(self.prompt_ids)
        tokens: Tokens
        if index:
            # The first sample has computed the prompt and no more, so its block keys hold for all.
            first = self.samples[0].sequence
            sampling, tokens, keys = first.sampling, ForkedTokens(first.tokens, prompt_length), first.keys[:]
        else:
            sampling = pack_sampling(params, prompt_length, prepared.stop_ids)
            tokens, keys = self.prompt_ids[:], []
        sampling, length = structs.replace(sampling, key=key), prompt_length + prepared.max_tokens
        sequence = Sequence(
            self.number, index, tokens, length, sampling, params.priority, adapter, salt, keys=keys
        )
        if params.prompt_logprobs is not None and not index:
            sequence.observed, sequence.top = range(len(self.prompt_ids) - 1), params.prompt_logprobs
        constraint = prepared.constraints[index] if prepared.constraints else None
        sequence.constrained, sequence.generates = constraint is not None, not self.embeds
        self.samples.append(
            Sample(sequence, TextStream(self._tokenizer, self.prompt_ids, params), constraint)
        )
        return self.samples[-1]

    def _logprobs(self, token: int, ranked: Ranked) -> Logprobs:
        tokenizer = self._tokenizer if self.params.detokenize else None
        found = {
            token: Logprob(ranked.logprob, ranked.rank, tokenizer.token_text(token) if tokenizer else None)
        }
        for rank, (other, logprob) in enumerate(np.frombuffer(ranked.top, TOKEN_VALUE).tolist(), 1):
            if other != token:
                found[other] = Logprob(logprob, rank, tokenizer.token_text(other) if tokenizer else None)
        return found

    def take_scores(self, scores: list[Ranked]) -> None:
        assert self.prompt_logprobs
        done = len(self.prompt_logprobs)
        self.prompt_logprobs += map(self._logprobs, self.prompt_ids[done : done + len(scores)], scores)

    def take_pool(self, total: list[float]) -> None:
        self.pooled = list(map(add, self.pooled, total)) if self.pooled else total

    def take_token(self, sample: Sample, token: int, ranked: Ranked | None) -> str | None:
        """The reason to finish, if the sample ends with this token."""
        params, prepared = self.params, self._prepared
        assert prepared
        sample.generated += 1
        sample.token_ids.append(token)
        if ranked:
            sample.cumulative_logprob += ranked.logprob
            sample.logprobs.append(self._logprobs(token, ranked))
        stops = token in prepared.stop_ids
        if not stops or params.include_stop_str_in_output:
            sample.pieces.append(sample.text.push(token, sample.generated > params.min_tokens))
        if stops or sample.text.stopped:
            return "stop"
        return "length" if sample.generated >= prepared.max_tokens else None

    def finish(self, sample: Sample, reason: str) -> None:
        sample.pieces.append(sample.text.flush())
        sample.finish_reason = reason
        self.unfinished -= 1

    def take_output(self) -> RequestOutput:
        ranked = self.params.logprobs is not None
        outputs = []
        for index, sample in enumerate(self.samples):
            scores = (sample.cumulative_logprob, sample.logprobs) if ranked else (None, None)
            outputs.append(
                SampleOutput(index, "".join(sample.pieces), sample.token_ids, sample.finish_reason, *scores)
            )
            sample.pieces, sample.token_ids, sample.logprobs = [], [], []
        scored, self.prompt_logprobs = self.prompt_logprobs, None
        output = RequestOutput(self.id, self.prompt_ids, outputs, not self.unfinished, scored, self.embedding)
        if scored and self._tokenizer and self.params.detokenize:
            output.first_prompt_token = self._tokenizer.token_text(self.prompt_ids[0])
        return output

    def record(self, reason: str | None) -> RequestRecord:
        now, first = time.monotonic(), self.first_token
        longest = max((sample.generated for sample in self.samples), default=0)
        cut_short = any(sample.finish_reason == "length" for sample in self.samples)
        return RequestRecord(
            reason=reason or ("length" if cut_short else "stop"),
            n=self.params.n,
            prompt_tokens=len(self.prompt_ids),
            generated_tokens=sum(sample.generated for sample in self.samples),
            queue_s=None if self.started is None else self.started - self.arrived,
            first_token_s=None if first is None else first - self.arrived,
            per_token_s=(now - first) / (longest - 1) if first is not None and longest > 1 else None,
            total_s=now - self.arrived,
        )
