"""How many slots of recurrent state sequences need, for the ranks' memory and for the scheduler."""

from bulkhead.settings import Settings

SLOTS_PER_SEQUENCE = 2
"""Its committed state, and the one that a step is writing."""
_RESERVED_SHARE = 8
_SPECULATING_SEQUENCES = 16
"""So many have slots for all their draft tokens, in each of two steps."""


def reserved_slots(num_slots: int) -> int:
    """Those left to snapshots under any load. Without them a busy server would have no prefix hits."""
    return min(-(-num_slots // _RESERVED_SHARE), num_slots - SLOTS_PER_SEQUENCE)


def max_sequences(num_slots: int) -> int:
    """How many can run at once."""
    return (num_slots - reserved_slots(num_slots)) // SLOTS_PER_SEQUENCE


def min_slots(num_sequences: int) -> int:
    """The fewest with which so many run at once. The ranks also hold the zero slot."""
    slots = SLOTS_PER_SEQUENCE * num_sequences
    while max_sequences(slots) < num_sequences:
        slots += 1
    return slots


def ample_slots(settings: Settings, num_blocks: int) -> int:
    """More would be of little use, beside a KV cache of so many blocks."""
    sequences, speculation = settings.max_num_seqs, settings.speculative_config
    # Besides its two, a sequence has use for one for each further step in flight, and one for a snapshot.
    slots = sequences * (SLOTS_PER_SEQUENCE + settings.pipeline_parallel_size + 1)
    if speculation:
        slots += 2 * min(sequences, _SPECULATING_SEQUENCES) * speculation.num_speculative_tokens
    slots += slots // (_RESERVED_SHARE - 1) + 1
    return slots + (num_blocks // 2 if settings.enable_prefix_caching else 0)
