"""Chooses tokens. A draw depends on the logits, the sequence's key and the position, and on nothing else."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bulkhead import limits
from bulkhead.ipc.messages import NewSequence, Sampling
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.worker.devices.base import Device
from bulkhead.worker.sampling.logits_processors import (
    Penalties,
    Sampled,
    TokenLists,
    apply_token_lists,
    chunks,
    keep_allowed,
)
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import Draws

_GREEDY = Sampling(key=0, prompt_length=0, temperature=0.0)
_GAMMA, _MIX_1, _MIX_2, _SHIFT_1, _SHIFT_2, _SHIFT_3 = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 30, 27, 31], np.uint64
)


def _keys(sequence_keys: NDArray[np.uint64], positions: list[int]) -> NDArray[np.uint64]:
    """SplitMix64, so that neighbouring positions draw unrelated noise."""
    x = np.array(positions, np.uint64) * _GAMMA + _GAMMA + sequence_keys
    x = (x ^ (x >> _SHIFT_1)) * _MIX_1
    x = (x ^ (x >> _SHIFT_2)) * _MIX_2
    keys: NDArray[np.uint64] = x ^ (x >> _SHIFT_3)
    return keys


def key_after_first_token(key: int) -> int:
    """With it, a sequence that lacks its first token draws the same noise for the same token."""
    return key + int(_GAMMA)


class Sampler:
    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        board: ProgressBoard,
        rows: int,
        max_model_len: int,
        vocab_size: int,
        vocabulary: int,
    ) -> None:
        self._device, self._kernels, self._board = device, kernels, board
        self._vocab_size, self._vocabulary = vocab_size, vocabulary
        self._rules = [_GREEDY] * rows
        self._draw_rules = np.tile(np.array([[0], [1], [0], [0]], np.float32), rows)
        """Each row's temperature, top-p, min-p and, as int32, top-k."""
        self._sequence_keys = np.zeros(rows, np.uint64)
        self._penalties = Penalties(device, board, rows, max_model_len)
        self._lists: dict[int, TokenLists] = {}
        self._penalized: set[int] = set()
        self._processed: set[int] = set()
        """Rows with a rule that needs a logits processor. The others pay for none."""

    def admit(self, sequence: NewSequence) -> None:
        row, rules = sequence.row, sequence.sampling
        self._rules[row] = rules
        self._draw_rules[:3, row] = rules.temperature, rules.top_p, rules.min_p
        self._draw_rules.view(np.int32)[3, row] = min(max(rules.top_k, 0), self._vocab_size)
        self._sequence_keys[row] = rules.key % (1 << 64)
        self._lists.pop(row, None)
        self._processed.discard(row)
        self._penalized.discard(row)
        if sequence.sibling in self._lists:
            self._lists[row] = self._lists[sequence.sibling]
        elif rules.allowed_token_ids or rules.stop_token_ids or rules.logit_bias:
            self._lists[row] = TokenLists(rules, self._vocab_size, self._device)
        if rules.penalized:
            self._penalized.add(row)
            self._penalties.admit(sequence)
        if rules.penalized or row in self._lists:
            self._processed.add(row)

    def observe(self, rows: list[int], counts: list[int], inputs: Tensor) -> None:
        """Take note of a step's tokens: `inputs` starts with their ids, positions and rows."""
        if self._penalized and not self._penalized.isdisjoint(rows):
            penalized = np.repeat([row in self._penalized for row in rows], counts)
            self._penalties.observe(penalized.nonzero()[0], inputs)

    def wants_only_the_largest(self, rows: list[int]) -> bool:
        return self._processed.isdisjoint(rows) and all(
            not self._rules[row].temperature and self._rules[row].logprobs is None for row in rows
        )

    def is_greedy(self, row: int) -> bool:
        return not self._rules[row].temperature

    def logprobs(self, rows: list[int]) -> list[int | None]:
        return [self._rules[row].logprobs for row in rows]

    def sample(
        self, logits: Tensor, rows: list[int], positions: list[int], masks: dict[int, bytes]
    ) -> Tensor:
        """The token for each of `positions`. The logits are overwritten."""
        if self._vocabulary < self._vocab_size:
            logits[:, self._vocabulary :] = -torch.inf
        if masks:
            self._mask(logits, [(at, masks[row]) for at, row in enumerate(rows) if row in masks])
        if not self._processed.isdisjoint(rows):
            each = enumerate(zip(rows, positions, strict=True))
            batch = [Sampled(at, row, p, self._rules[row]) for at, (row, p) in each if row in self._processed]
            self._process(logits, batch)
        tokens = torch.empty(len(rows), dtype=torch.int32, device=logits.device)
        self._board.tick()
        self._kernels.sample(tokens, logits, self._draws(rows, positions))
        return tokens

    def _mask(self, logits: Tensor, masks: list[tuple[int, bytes]]) -> None:
        for part in chunks(range(len(masks)), logits, self._board):
            keep_allowed(logits, dict(masks[part]), self._device)

    def _process(self, logits: Tensor, batch: list[Sampled]) -> None:
        """In vLLM's order. Temperature and the cuts follow, in the kernel."""
        apply_token_lists(logits, [s for s in batch if s.row in self._lists], self._lists, self._board)
        self._penalties.apply(logits, [s for s in batch if s.row in self._penalized])

    def _draws(self, rows: list[int], positions: list[int]) -> Draws:
        count, chosen = len(rows), np.array(rows)
        # One upload holds all five columns, each starting on a multiple of 16 bytes.
        width = -(-count // 4) * 4
        table = np.zeros((6, width), np.float32)
        table[:4, :count] = self._draw_rules.take(chosen, axis=1)
        table[4:].reshape(-1).view(np.uint64)[:count] = _keys(self._sequence_keys[chosen], positions)
        columns = self._device.upload(table)
        temperature, top_p, min_p, top_k = columns[:4, :count].unbind()
        keys = columns.view(-1).view(torch.int64)[2 * width : 2 * width + count]
        return Draws(temperature, top_k.view(torch.int32), top_p, min_p, keys)

    def profile_run(self) -> None:
        """Take as much memory as a full batch that uses every feature, so that it can be measured."""
        rows = len(self._rules)
        logits = torch.zeros(rows, self._vocab_size, device=self._device.torch_device)
        kept_for_logprobs = logits.clone()
        list_bytes = self._vocab_size + 12 * limits.MAX_LOGIT_BIASES + 8 * limits.MAX_STOP_TOKEN_IDS
        lists = logits.new_empty(rows, list_bytes, dtype=torch.uint8)
        self._mask(logits, [(row, b"\xff") for row in range(rows)])
        self._penalties.profile_run(logits)
        del kept_for_logprobs, lists
