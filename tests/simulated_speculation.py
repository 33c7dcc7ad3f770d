"""The ranks' real `Speculator` over a `SimulatedRunner`, with the real prompt lookup or a seeded drafter."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import repeat

from msgspec import msgpack

from bulkhead.ipc.messages import Step, StepOutput
from bulkhead.settings import Speculation
from bulkhead.worker.speculation.ngram import NgramProposer
from bulkhead.worker.speculation.proposer import Proposer
from bulkhead.worker.speculation.speculator import Speculator

_LOOKUP = Speculation(num_speculative_tokens=3, prompt_lookup_min=1, adaptive=False)


class SeededDrafter(Proposer):
    """A draft model that is right by chance. Its cache holds the tokens, and is checked as it drafts."""

    def __init__(self, runner, cache, simulated):
        self._runner, self._cache, self._simulated, self._cached = runner, cache, simulated, {}

    def update(self, step):
        self._runner.update(step)
        self._cached |= {new.row: new.drafter_position for new in step.new_sequences}

    def num_cached(self, row):
        return self._cached[row]

    def propose(self, requests, catch_up_tokens, min_chance):
        simulated, proposals = self._simulated, []
        for row, tokens, max_drafts in requests:
            start = min(self._cached[row], len(tokens) - 1)
            self._cached[row] = end = min(len(tokens), start + catch_up_tokens)
            catch_up_tokens -= end - start
            simulated.drafter_tokens += end - start
            simulated.now += simulated.draft_s / 8 * (end - start)
            places = self._runner.drafter_places(row, 0, len(tokens) + max_drafts)
            self._cache.update(zip(places[start:end], tokens[start:end], strict=True))
            assert [self._cache[place] for place in places[:end]] == list(tokens[:end])
            drafts = self._runner.guess(row, tokens, max_drafts) if end == len(tokens) else []
            drafts = [token ^ (simulated.chance.random() >= simulated.agreement) for token in drafts]
            if drafts and simulated.chance.random() < simulated.stops_early:
                drafts.insert(simulated.chance.randint(0, max_drafts), -1)
            self._cache.update(zip(places[end:], drafts, strict=False))
            proposals.append(drafts)
        simulated.now += simulated.draft_s * max(map(len, proposals))
        return proposals


@dataclass
class SimulatedSpeculation:
    """It outlives the ranks. Their clock moves only by what their work is said to cost."""

    settings: Speculation = _LOOKUP
    agreement: float = 0.7
    stops_early: float = 0.0
    chance: random.Random = field(default_factory=lambda: random.Random(0))
    draft_s: float = 0.05
    free_tokens: int = 8
    """A step takes a second, and longer in proportion if it has more tokens than this."""
    fixed_s: float = 0.0
    """The part of that second that does not grow with the tokens."""
    slowdowns: Iterator[float] = field(default_factory=lambda: repeat(1.0))
    """Of a busy host, step by step."""
    now: float = 0.0
    drafter_tokens: int = 0

    def start(self, runner, cache, stages=1, compute=None):
        """Gives what stands for `runner.run`, or for `compute` in its place, on new ranks."""
        parts, computed = [], None

        def run(step, observe):
            nonlocal computed
            computed = msgpack.encode(step)
            parts[:], output = (compute or runner.run)(step)
            share = max(1, len(step.tokens) / self.free_tokens)
            self.now += (self.fixed_s + (1 - self.fixed_s) * share) * next(self.slowdowns)
            return lambda: output

        def speculator(run):
            proposer = NgramProposer(self.settings, waits_are_free=True)
            if self.settings.method == "draft_model":
                proposer = SeededDrafter(runner, cache, self)
            return Speculator(proposer, run, lambda: None, lambda: None, lambda: self.now)

        first_stage, last_stage = speculator(lambda *_: lambda: StepOutput(0)), speculator(run)

        def run_stages(step):
            early = msgpack.decode(msgpack.encode(step), type=Step)
            output = last_stage.run(step)()
            if stages > 1:
                first_stage.run(early)()
                assert msgpack.encode(early) == computed
            return parts, output

        return run_stages
