"""Turns the scheduler's entries into a command that holds only what the ranks do not know yet."""

from collections.abc import Iterator

from msgspec import structs

from bulkhead.engine.cache.encoder_cache import EncoderCache
from bulkhead.engine.core.encoder_scheduler import EncoderScheduler
from bulkhead.engine.core.prompt_tiles import PromptTiles
from bulkhead.engine.core.scheduler import ScheduledSequence
from bulkhead.engine.core.sequence import Sequence
from bulkhead.ipc.messages import LAST_SAMPLED, NewSequence, ScoreRange, Step
from bulkhead.ipc.pooling import PoolRange
from bulkhead.ipc.vision import ImageSpan


def build_step(
    entries: list[ScheduledSequence], encoder: EncoderScheduler | None = None, speculating: bool = False
) -> Step:
    step = Step([], [], [], [], [])
    known: dict[int, int] = {}
    for sequence, _, position, length, samples, draft_tokens, output_positions, transition in entries:
        row = sequence.row
        if not sequence.known_to_ranks:
            known = known or _known_rows(entries)
            step.new_sequences.append(
                _new_sequence(sequence, known.get(sequence.request_number), speculating)
            )
            known.setdefault(sequence.request_number, row)
            sequence.known_to_ranks = True
        if position + length > sequence.blocks.sent_end:
            step.new_blocks += sequence.blocks.take_unsent(row, position + length)
        if output_positions:
            first = len(step.tokens) + output_positions.start - position
            if sequence.num_prompt_logprobs is None:
                pooled = sequence.num_pooled if output_positions.stop == sequence.output_positions.stop else 0
                step.pools.append(PoolRange(first, len(output_positions), pooled, sequence.pooled_total))
            else:
                targets = sequence.tokens[output_positions.start + 1 : output_positions.stop + 1]
                step.scores.append(ScoreRange(first, targets, sequence.num_prompt_logprobs))
        if samples and sequence.grammar_bitmask is not None:
            step.grammar_bitmasks[row] = sequence.grammar_bitmask
        if transition:
            step.state_sources.append(transition.source.number if transition.source else 0)
            for end, slot in transition.targets.items():
                step.state_targets[len(step.tokens) + end - 1 - position] = slot.number
        if sequence.tiles and encoder:
            step.image_spans += _image_spans(
                sequence.tiles, position, length, len(step.tokens), encoder.cache
            )
        if encoder and encoder.spec.mrope:
            step.rope_shifts.append(sequence.tiles.rope_shift_at(position) if sequence.tiles else 0)
        if sequence.second_text:
            step.second_texts[len(step.rows)] = sequence.second_text
        step.rows.append(row)
        step.positions.append(position)
        step.num_scheduled_tokens.append(length)
        step.num_samples.append(samples)
        step.tokens += sequence.tokens[position : position + length] or (LAST_SAMPLED,)
        step.tokens += draft_tokens
    return step


def _image_spans(
    tiles: PromptTiles, position: int, length: int, first: int, cache: EncoderCache
) -> Iterator[ImageSpan]:
    """`first` is the index of `position` in the step's tokens."""
    for tile in tiles.overlapping(position, position + length):
        start, end = max(tile.start, position), min(tile.end, position + length)
        key = cache.use(tile.digest)
        yield ImageSpan(
            first + start - position, end - start, key, start - tile.start, tile.rows, tile.columns
        )


def _known_rows(entries: list[ScheduledSequence]) -> dict[int, int]:
    """A row of each request that the ranks know already."""
    return {e.sequence.request_number: e.sequence.row for e in entries if e.sequence.known_to_ranks}


def _new_sequence(sequence: Sequence, sibling: int | None, speculating: bool) -> NewSequence:
    sampling, first = sequence.sampling, 0
    if sibling is not None:
        first = sampling.prompt_length
        sampling = structs.replace(sampling, logit_bias=b"", allowed_token_ids=b"", stop_token_ids=b"")
    history = sequence.tokens[first:] if sampling.penalized or (speculating and sequence.generates) else []
    return NewSequence(
        sequence.row, sampling, sequence.adapter_slot, history, sibling, sequence.blocks.drafter_position
    )
