"""Brings a resumed request's samples to where its client has them: their text, stops and grammars.

The tokens come from the client, so each is checked before it is used. A record may be long and a grammar
costly, so the work goes in short turns, off the loop.
"""

import asyncio
import time
from collections.abc import Callable, Iterator

from bulkhead.engine.executors import Executors
from bulkhead.engine.inputs.resumption import Delivered, outgrown
from bulkhead.engine.request import RequestState, SampleState
from bulkhead.engine.structured_output.grammar_memory import touched_bytes
from bulkhead.errors import InvalidArgument

_TURN_S = 0.002
_COSTLY_TURN_S = 0.02


class CatchUp:
    """For the engine loop. `charge` is told of the memory that a request's grammar has taken."""

    def __init__(
        self, executors: Executors, vocab_size: int, charge: Callable[[RequestState, int], None]
    ) -> None:
        self._executors, self._vocab_size, self._charge = executors, vocab_size, charge
        # Each turn waits for the loop to start it, which so gets the GIL. Costly masks have their own line.
        self._lines = (asyncio.Lock(), asyncio.Lock())

    async def run(self, request: RequestState) -> None:
        steps, tier, done = self._steps(request), 0, False
        while not done:
            async with self._lines[tier]:
                done, cost_s, grown = await self._executors.run("catch_up", tier, lambda _: _take_turn(steps))
            tier = int(cost_s > _COSTLY_TURN_S)
            if request.inputs.constraints:
                self._charge(request, grown)

    def _steps(self, request: RequestState) -> Iterator[None]:
        allowed = request.params.allowed_token_ids
        tokens = frozenset(allowed) if allowed else range(self._vocab_size)
        for sample, delivered in zip(request.samples, request.delivered, strict=True):
            yield from self._sample_steps(request, sample, delivered, tokens)

    def _sample_steps(
        self,
        request: RequestState,
        sample: SampleState,
        delivered: Delivered,
        allowed: frozenset[int] | range,
    ) -> Iterator[None]:
        """As `OutputProcessor` takes a token from a step, and then its mask."""
        sequence, constraint = sample.sequence, sample.constraint
        what = f"resume: sample {sequence.index}"
        mask = constraint.advance(None) if constraint else None
        reason, text_bytes = None, 0
        for at, token in enumerate(delivered.token_ids):
            if reason:
                raise InvalidArgument(f"{what} has more tokens after its end, at position {at:,}")
            if not 0 <= token < self._vocab_size:
                raise InvalidArgument(f"{what} has a token id outside the vocabulary, at position {at:,}")
            if token not in allowed or (mask and not mask[token >> 3] >> (token & 7) & 1):
                raise InvalidArgument(f"{what} has a token that the request forbids, at position {at:,}")
            sequence.tokens += (token,)
            reason = request.follow_token(sample, token)
            if reason == "length" and request.is_outgrown(sample):
                raise outgrown()
            if constraint and not reason:
                mask = constraint.advance(token)
                reason = "stop" if constraint.finished else None
            if sample.pieces:
                text_bytes += len(sample.pieces.pop().encode())
            yield
        sequence.grammar_bitmask, sample.cumulative_logprob = mask, delivered.cumulative_logprob
        if reason:
            request.finish(sample, reason)
            sequence.ended = True
            # A grammar ends a sample after its last token has gone out, so the rest may still be due.
            if delivered.text_bytes != text_bytes:
                text_bytes += len(sample.pieces.pop().encode())
        if delivered.text_bytes != text_bytes:
            raise InvalidArgument(
                f"{what} has text_bytes of {delivered.text_bytes:,}, and its tokens come with {text_bytes:,}"
            )
        yield


def _take_turn(steps: Iterator[None]) -> tuple[bool, float, int]:
    """Whether all is done, the CPU time that the turn took, and the memory."""
    end, started, touched = time.monotonic() + _TURN_S, time.thread_time(), touched_bytes()
    done = all(time.monotonic() < end for _ in steps)
    return done, time.thread_time() - started, touched_bytes() - touched
