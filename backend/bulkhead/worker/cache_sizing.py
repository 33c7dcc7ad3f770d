"""Divides the memory that is left after the weights between the KV cache and the recurrent states."""

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from bulkhead.errors import Unavailable
from bulkhead.ipc.state_budget import SLOTS_PER_SEQUENCE, ample_slots, max_sequences, min_slots
from bulkhead.machine import show_bytes
from bulkhead.settings import Settings

_USUAL_LENGTH = 4096
"""With sequences of this length, blocks and slots run out together."""
_LEAST_STATE_SHARE = 1 / 8
"""Small states are worth more than their proportion, since prefix hits need snapshots."""
_FEWEST_SEQUENCES = 4
"""Large states get room for so many beyond what is usual, if that leaves half of the memory."""
_BLOCKS_WITHOUT_MEMORY = 1 << 16
"""A model with only states still has blocks, which name its snapshots. They cost the stub's memory alone."""


class RankRoom(NamedTuple):
    """One rank's bytes. Stages differ, and one may have no blocks or no slots."""

    usual: int
    most: int
    """What blocks and slots together take by default, and at most."""
    usual_for_states: int
    block_bytes: int
    slot_bytes: int


class CacheSizes(NamedTuple):
    blocks: int
    """Of all layers, without scratch."""
    slots: int
    """Without the zero slot. 0 for a model with no recurrent state."""
    max_model_len: int
    """One sequence of this length fits."""


def size_caches(
    settings: Settings, rooms: list[RankRoom], length: int, blocks_for: Callable[[int], int], remedy: str
) -> CacheSizes:
    """`blocks_for` gives what one sequence of a length needs. `remedy` says how to get more memory."""
    longest = -(-length // settings.block_size)
    least = settings.num_kv_blocks or (blocks_for(length) if settings.max_model_len else 1)
    slots = 0
    if stateful := [room for room in rooms if room.slot_bytes]:
        slots = settings.num_state_slots or min(_usual_slots(settings, r, longest, least) for r in stateful)
    for room in rooms:
        _require_room(settings, room, least, slots, remedy)
    usual = min(
        (_usual_blocks(room, slots) for room in rooms if room.block_bytes),
        default=max(longest, _BLOCKS_WITHOUT_MEMORY),
    )
    blocks = settings.num_kv_blocks or max(least, min(usual, longest * settings.max_num_seqs))
    if blocks_for(length) > blocks:
        length = bisect_right(range(1, length), blocks, key=blocks_for)
    return CacheSizes(blocks, slots, length)


def resize_caches(
    settings: Settings, rooms: list[RankRoom], length: int, blocks_for: Callable[[int], int], remedy: str
) -> CacheSizes:
    """For a model that has lost a device. Sizes that the settings ask for give way if they no longer fit.

    The length stays, since RoPE may depend on it. The engine ends the sequences that outgrow the cache.
    """
    try:
        sizes = size_caches(settings, rooms, length, blocks_for, remedy)
    except Unavailable:
        unset = structs.replace(settings, max_model_len=None, num_kv_blocks=None, num_state_slots=None)
        sizes = size_caches(unset, rooms, length, blocks_for, remedy)
    return CacheSizes(
        min(sizes.blocks, settings.num_kv_blocks or sizes.blocks),
        min(sizes.slots, settings.num_state_slots or sizes.slots),
        length,
    )


def describe(settings: Settings, sizes: CacheSizes, rooms: list[RankRoom], length: int) -> list[str]:
    """Lines for the log."""
    notes = []
    if sizes.max_model_len < length:
        notes.append(
            f"max_model_len is lowered to {sizes.max_model_len:,}, which is all that the KV cache holds"
        )
    if sizes.slots:
        sequences, each = max_sequences(sizes.slots), show_bytes(sum(room.slot_bytes for room in rooms))
        note = f"{sizes.slots:,} slots of {each} hold the recurrent states, "
        if sequences < settings.max_num_seqs:
            notes.append(note + f"so at most {sequences:,} sequences run at once; num_state_slots sets that")
        else:
            notes.append(note + f"enough for all {settings.max_num_seqs:,} sequences of max_num_seqs")
    return notes


def _usual_slots(settings: Settings, room: RankRoom, longest: int, least_blocks: int) -> int:
    states = SLOTS_PER_SEQUENCE * room.slot_bytes
    keys = min(longest, _USUAL_LENGTH // settings.block_size) * room.block_bytes
    share = max(states / (states + keys), _LEAST_STATE_SHARE)
    usual = min(int(share * room.usual), room.usual_for_states) // room.slot_bytes - 1
    fewest = min(min_slots(_FEWEST_SEQUENCES), room.most // 2 // room.slot_bytes - 1)
    most = (room.most - (least_blocks + 1) * room.block_bytes) // room.slot_bytes - 1
    blocks = min(longest * settings.max_num_seqs, room.usual // max(room.block_bytes, 1))
    ample = ample_slots(settings, settings.num_kv_blocks or blocks)
    return max(min(max(usual, fewest), most, ample), SLOTS_PER_SEQUENCE)


def _usual_blocks(room: RankRoom, slots: int) -> int:
    """Where there is memory beyond the usual, many slots leave the blocks half of the usual."""
    states = (slots + 1) * room.slot_bytes
    return min(max(room.usual - states, room.usual // 2), room.most - states) // room.block_bytes - 1


def _require_room(settings: Settings, room: RankRoom, blocks: int, slots: int, remedy: str) -> None:
    """Scratch and the zero slot come on top of both."""
    states = (slots + 1) * room.slot_bytes
    if states and states + 2 * room.block_bytes > room.most:
        other = "lower num_state_slots" if slots > SLOTS_PER_SEQUENCE else "raise tensor_parallel_size"
        raise Unavailable(
            f"too little memory: {slots:,} slots of recurrent state take {show_bytes(states)} on a rank, and "
            f"{show_bytes(room.most)} is left; {remedy}, or {other}"
        )
    if room.block_bytes and blocks > (most := (room.most - states) // room.block_bytes - 1):
        key = "num_kv_blocks" if settings.num_kv_blocks else "max_model_len"
        beside = f" beside {show_bytes(states)} of recurrent states" if states else ""
        raise Unavailable(
            f"too little memory: a KV cache of {blocks * settings.block_size:,} tokens takes "
            f"{show_bytes(blocks * room.block_bytes)} on each rank, and "
            f"{show_bytes(max(most, 0) * room.block_bytes)} is left{beside}; {remedy}, or lower {key}"
        )
