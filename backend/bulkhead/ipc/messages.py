"""The ordered command stream: all that the stub and the ranks say to each other.

Every rank gets every command, in one order, and answers each.
"""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, field

from bulkhead.ipc.cache_groups import CacheGroup
from bulkhead.ipc.pooling import PoolingSpec, PoolRange
from bulkhead.ipc.vision import EncodeTile, ImageSpan, LoadedTower, VisionSpec
from bulkhead.settings import Settings

LAST_SAMPLED = -1
"""In `Step.tokens`: the token that the previous step sampled, which the stub has yet to see."""
DRAFT = -2
"""In `Step.tokens`: room for a draft token, which the ranks fill in or leave out."""
NOT_FINITE = -1
"""In `StepOutput.tokens`: the logits held NaN or infinity, or every token was masked."""
TOKEN_VALUE = np.dtype([("token", "<i4"), ("value", "<f4")])
"""The element of packed biases and logprobs."""


class Inspect(Struct, tag=True):
    """Check the model's configuration and the devices, before any weights are fetched."""

    settings: Settings
    folder: str
    configs: dict[str, str] = {}
    """The first ranks' `Inspected.configs`, for ranks that will attach. They then read no file."""
    draft_folder: str = ""
    draft_configs: dict[str, str] = {}
    """The same two for a draft model."""


class Load(Struct, tag=True):
    """Form a group, fill new memory or attach to what the host holds, and warm up."""

    rendezvous: str
    vocabulary: int | None
    """How many ids the tokenizer has. Later ones have no text, and are never sampled."""
    earlier: "Loaded | None" = None
    """What the model's first ranks answered. Later ones must come to the same sizes."""
    attach: bool = False
    resize: bool = False
    """These ranks are fewer than the `earlier` ones or on other devices, and so size their caches anew."""


class Probe(Struct, tag=True):
    """Show that an idle rank is alive."""


class Sampling(Struct, omit_defaults=True):
    """The three lists of tokens are packed, and a request's samples share one copy of each."""

    key: int
    """Stands for the seed and the sample's index."""
    prompt_length: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: bytes = b""
    """Of `TOKEN_VALUE`."""
    allowed_token_ids: bytes = b""
    """A little-endian bit for each token, up to the last that is allowed. Empty allows all."""
    min_tokens: int = 0
    stop_token_ids: bytes = b""
    """Little-endian int32. Masked until there are `min_tokens` tokens."""
    logprobs: int | None = None

    @property
    def penalized(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class NewSequence(Struct, array_like=True):
    """A sequence takes a row, in place of whatever had it."""

    row: int
    sampling: Sampling
    adapter_slot: int = -1
    history: list[int] = []
    """All its tokens so far, if it has penalties or may get draft tokens."""
    sibling: int | None = None
    """A row that holds another sample of its request. The lists of tokens are then left out of
    `sampling`, and the prompt out of `history`: the ranks have them there."""
    drafter_position: int = 0
    """Up to here its blocks already hold a draft model's keys and values."""


class ScoreRange(Struct, array_like=True):
    """Prompt logprobs: how likely `targets` are after the step's tokens from `first` on."""

    first: int
    targets: list[int]
    top: int


NewBlocks = tuple[int, int, list[int]]
"""An addition to a block table: `row * groups + group`, the first block's index, and each block's pages."""


class Drafting(Struct, array_like=True, frozen=True):
    """Limits on a step's drafting, from the costs that the stub has measured."""

    catch_up_tokens: int = 0
    """The most tokens in a draft model's first pass, each sequence's last token included. It is within a
    step's token budget. A sequence that the pass does not bring to its end gets no drafts."""
    min_chance: float = 0.0
    """A further draft token is not worth its time if the draft so far is less likely than this to stand."""
    repeats: bool = False
    """The step repeats one that a fault lost, so a draft model takes as many passes as it needs."""


class Step(Struct, tag=True, omit_defaults=True):
    """One forward pass. The first four lists have an entry for each sequence.

    Row `max_num_seqs` is scratch: all its positions lie in block 0, and it samples greedily.

    A sequence that starts with `LAST_SAMPLED` is given the position and the state that it has if all its
    drafts in the previous step stand. The ranks know better, and go by what was accepted.
    """

    rows: list[int]
    positions: list[int]
    num_scheduled_tokens: list[int]
    num_samples: list[int]
    """After how many of its last tokens to sample: 0 within a prompt, more than 1 to verify draft tokens."""
    tokens: list[int]
    new_sequences: list[NewSequence] = []
    new_blocks: list[NewBlocks] = []
    grammar_bitmasks: dict[int, bytes] = {}
    """By row, a little-endian bit for each token that may be sampled."""
    scores: list[ScoreRange] = []
    pools: list[PoolRange] = []
    second_texts: dict[int, int] = {}
    """By the index of a sequence that is a pair of texts, the position from which its token type is 1."""
    state_sources: list[int] = []
    """The slot of the recurrent state that each sequence starts from. Empty gives all the zero slot."""
    state_targets: dict[int, int] = {}
    """By index in `tokens`, the slot that gets the state after that token."""
    image_spans: list[ImageSpan] = []
    """In the order of `tokens`. Their tiles are finished, or will be by earlier commands."""
    rope_shifts: list[int] = []
    """Under M-RoPE, for each sequence, the sum of `rope_shift` over its tiles that lie wholly before its
    tokens in this step. Decode steps need it too. Empty gives all 0."""
    drafting: Drafting | None = None
    """Set if a sequence has room for drafts. Such a sequence has just one other token in the step."""


def scratch_step(row: int, counts: list[int]) -> Step:
    """A step that touches nothing but the scratch row, for warm-up and for trying out new ranks."""
    each = len(counts)
    return Step([row] * each, [0] * each, counts, [1] * each, [0] * sum(counts))


class AdapterTensor(Struct, array_like=True):
    dtype: Literal["float32", "float16", "bfloat16"]
    shape: tuple[int, int]
    data: bytes


class AdapterModule(Struct, array_like=True):
    """One linear layer's change, `scale * b @ a`, whole: each rank takes its share."""

    name: str
    """A key of `ModelSizes.adapter_targets`."""
    a: AdapterTensor
    b: AdapterTensor
    scale: float


class LoadAdapter(Struct, tag=True):
    slot: int
    modules: list[AdapterModule]


Command = Inspect | Load | Probe | Step | LoadAdapter | EncodeTile


class ModelSizes(Struct):
    vocab_size: int
    hidden_size: int
    layers: int
    max_model_len: int
    adapter_targets: dict[str, tuple[int, int]]
    """(outputs, inputs) of each linear layer that an adapter may change, by transformers' module name."""
    is_encoder: bool = False
    """Its tokens see later ones too, so a step must have a whole prompt. It keeps no cache."""
    vision: VisionSpec | None = None
    """None if the model takes no images, or the settings allow none. `Loaded.tower` has the last word."""


class Inspected(Struct, tag=True):
    model: ModelSizes
    device: Literal["cpu", "cuda"]
    max_step_tokens: int
    rendezvous: str
    """From rank 0, where it waits for the others."""
    configs: dict[str, str] = {}
    """The configuration files, by name."""
    draft_configs: dict[str, str] = {}


class Verdict(Struct):
    """What the self-check found. It is empty on the CPU."""

    gpus: list[str] = []
    """Where it ran, by rank."""
    disabled: list[str] = []
    """The fast paths that it turned off."""
    seconds: float = 0.0
    """What it took, with the compiling of the kernels, which it is the first to launch."""


class Loaded(Struct, tag=True):
    kv_blocks: int
    """The cache's size, in blocks of all layers. One of them is scratch."""
    max_model_len: int
    weight_bytes: int
    kv_bytes: int
    shared: bool
    """Whether the memory outlives the rank."""
    timings: list[tuple[int, float]]
    """(tokens, seconds) of the warm-up steps."""
    generates: bool
    """False for an encoder, a classifier, or a base model with no output layer."""
    cache_groups: list[CacheGroup]
    notes: list[str] = []
    """Lines for the log."""
    manifest: bytes = b""
    """From rank 0: what ranks that attach need to know of the weights' files."""
    verdict: Verdict = field(default_factory=Verdict)
    state_slots: int = 0
    """For recurrent states, besides the zero slot. 0 if the model has none."""
    state_bytes: int = 0
    pooling: PoolingSpec = PoolingSpec()
    tower: LoadedTower | None = None
    """None if no image can be served, as when the checkpoint lacks its vision tower. A note then says so."""


class TokenLogprobs(Struct, array_like=True, gc=False):
    """One position's logprobs."""

    logprob: float
    rank: int
    top: bytes
    """The likeliest tokens, in order, as `TOKEN_VALUE`."""


class Verified(Struct, array_like=True, gc=False):
    """What became of one sequence's room for drafts. It has `1 + num_drafts` of `StepOutput.tokens`."""

    num_drafts: int
    num_accepted: int
    drafter_position: int
    """As in `NewSequence`."""


class StepOutput(Struct, tag=True, omit_defaults=True):
    digest: int
    """Of the rank's collectives and tokens. The fields below are read only from `Settings.reporting_rank`."""
    tokens: list[int] = []
    logprobs: dict[int, TokenLogprobs] = {}
    """By index in `tokens`."""
    scores: list[list[TokenLogprobs]] = []
    pools: list[bytes] = []
    """Each of `POOLED`."""
    verified: list[Verified] = []
    """For each sequence that had room for drafts."""
    draft_s: float = 0.0
    model_s: float = 0.0
    """With speculation, how long the drafting took, and how long the rest of the step."""


class Done(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    """The command raised. The rank does no more work."""

    kind: Literal["refusal", "exception", "collective", "device"]
    code: str
    reason: str
    stack: str


Reply = Inspected | Loaded | StepOutput | Done | Failed


class RankInfo(Struct, frozen=True):
    """Where a rank stands among the others."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    """How many of the ranks share its host."""
    address: str = "127.0.0.1"
    """Where it may listen for them."""
    gpus: tuple[str, ...] = ()
    """Once a GPU is retired, those of this host's ranks. No other is made visible to them."""


class SpawnRequest(Struct, frozen=True):
    """Asks the fork server for a new rank. Its `RankDescriptors` come with it."""

    rank_info: RankInfo
    worker_cls: str | None


class RankDescriptors(NamedTuple):
    status_channel: int
    """Where the fork server tells the rank's pid, and later its exit code."""
    channel: int
    """Commands and answers."""
    memory_channel: int
    """Carries the descriptors of weights and KV cache to and from the host."""
    board: int
    stacks: int
    """Where SIGUSR1 and fatal signals write the Python stacks."""
    flight_recorder: int
    """Any byte asks for the flight recorder's last collectives."""
