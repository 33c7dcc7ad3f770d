"""What the engine tells about itself. Counters only grow; whoever exports them takes differences."""

from dataclasses import dataclass, field
from typing import Literal

from bulkhead.chat_formats.traits import ChatTraits
from bulkhead.settings.generation import SamplingDefaults
from bulkhead.tasks import Task

State = Literal["loading", "ready", "recovering", "stuck", "failed", "closed"]


@dataclass(frozen=True, slots=True)
class ModelInfo:
    device: str
    ranks: int
    vocab_size: int
    max_model_len: int
    kv_tokens: int
    """How many tokens the KV cache holds."""
    weight_bytes: int
    kv_bytes: int
    tool_format: str | None = None
    """Such as `hermes`; `other` if it is unknown, and None if the model was taught none."""
    special_markers: dict[str, int] = field(default_factory=dict, hash=False)
    """The special tokens in the markers of calls and reasoning, such as `<tool_call>`, with their ids."""
    state_bytes: int = 0
    """Of all slots of recurrent state."""
    chat: ChatTraits = field(default_factory=ChatTraits, kw_only=True)
    max_images: int = field(default=0, kw_only=True)
    """In a request. 0 if the model takes none."""
    tasks: tuple[Task, ...] = ("generate", "embed")
    """What the model can be asked for, its main task first."""
    labels: tuple[str, ...] = ()
    """The classes of its classification head, if it has one."""
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults, hash=False, kw_only=True)
    """For the gateway. The engine itself applies none."""


@dataclass(frozen=True, slots=True)
class RequestRecord:
    """One request that has ended. A time is None if the request did not get that far."""

    reason: str
    """`stop`, `length`, `cancelled`, `timeout` or `error`."""
    n: int
    prompt_tokens: int
    generated_tokens: int
    queue_s: float | None
    first_token_s: float | None
    per_token_s: float | None
    """The mean time between a sample's tokens."""
    total_s: float
    longest_pause_s: float | None = None
    """The longest wait from a token to the next, or to the end. All of `total_s` for a request that was
    cancelled or failed with no token; None for an embedding that was answered."""


@dataclass(slots=True)
class Stats:
    state: State = "loading"
    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0
    free_kv_blocks: int = 0
    active_pids: list[int] = field(default_factory=list)
    standby_pids: list[int] = field(default_factory=list)
    """Empty until the standbys are warm."""

    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    block_size: int = field(default=0, kw_only=True)
    encoded_tiles: int = field(default=0, kw_only=True)
    """Tiles of images that the vision tower has encoded. One that is found in a cache does not count."""
    preemptions: int = 0
    guessed_tokens: int = 0
    accepted_guesses: int = 0
    finishes: dict[str, int] = field(default_factory=dict)
    """By `RequestRecord.reason`, and `refused` for requests that the queue had no room for."""
    restarts: dict[str, int] = field(default_factory=dict)
    """By cause, each of them present from the start."""
    recovery_s: float = 0.0
    """In all, from noticing each fault until ranks were ready again."""
    last_recovery_s: float = 0.0
    state_slots: int = 0
    """0 for a model with no recurrent state."""
    free_state_slots: int = 0
    """Those with a snapshot that no sequence is reading count as free."""
    tensor_parallel_size: int = field(default=0, kw_only=True)
    missing_ranks: int = field(default=0, kw_only=True)
    """How many fewer ranks run than the settings ask for. Above 0, the model is degraded."""
    retired_devices: int = field(default=0, kw_only=True)
    """Those given up since the load, whether or not a spare took their place."""

    @property
    def kv_cache_usage(self) -> float:
        return 1 - self.free_kv_blocks / self.kv_blocks if self.kv_blocks else 0.0

    @property
    def state_slot_usage(self) -> float:
        return 1 - self.free_state_slots / self.state_slots if self.state_slots else 0.0
