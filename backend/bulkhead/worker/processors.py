"""Logits processors. Each handles all of a step's rows that use it at once, on the device, in place."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bulkhead.messages import Sampling
from bulkhead.worker.devices.base import Device


class Sampled(NamedTuple):
    """One token that is about to be chosen."""

    at: int
    """Its row of the logits."""
    row: int
    position: int
    rules: Sampling


def pack_bits(token_ids: list[int], vocab_size: int) -> bytes:
    allowed = np.zeros(vocab_size, np.bool_)
    allowed[token_ids] = True
    return np.packbits(allowed, bitorder="little").tobytes()


def keep_allowed(logits: Tensor, masks: dict[int, bytes], device: Device) -> None:
    """`masks` has a bit for each token, by row of the logits. Missing bits are zeros."""
    if not masks:
        return
    width = -(-logits.shape[1] // 8)
    joined = bytearray().join(mask[:width].ljust(width, b"\0") for mask in masks.values())
    packed = device.upload(np.frombuffer(joined, np.uint8).reshape(len(masks), width, 1))
    bits = device.upload(np.array([1 << bit for bit in range(8)], np.uint8))
    banned = ((packed & bits) == 0).flatten(1)[:, : logits.shape[1]]
    at = device.upload(np.array(list(masks), np.int64))
    logits.index_copy_(0, at, logits.index_select(0, at).masked_fill_(banned, -torch.inf))


def hold_back_stops(logits: Tensor, batch: list[Sampled], device: Device) -> None:
    cells = [
        s.at * logits.shape[1] + token
        for s in batch
        if s.position - s.rules.prompt_length < s.rules.min_tokens
        for token in s.rules.stop_token_ids
        if token < logits.shape[1]
    ]
    if cells:
        logits.view(-1).index_fill_(0, device.upload(np.array(cells, np.int64)), -torch.inf)


def add_bias(logits: Tensor, batch: list[Sampled], device: Device) -> None:
    biased = [(s.at, s.rules.logit_bias) for s in batch if s.rules.logit_bias]
    if biased:
        cells = np.concatenate([np.fromiter(bias, np.int64) + at * logits.shape[1] for at, bias in biased])
        amounts = np.concatenate([np.fromiter(bias.values(), np.float32) for _, bias in biased])
        logits.view(-1).index_add_(0, device.upload(cells), device.upload(amounts))


class Penalties:
    """Repetition, frequency and presence. They cost by the sequence's length, not by the vocabulary."""

    _CELLS = 1 << 22
    """How much history is gathered at a time."""

    def __init__(self, device: Device, rows: int, max_model_len: int) -> None:
        self._device = device
        # Left untouched, so that on the CPU only rows with penalties take memory.
        self._history = torch.empty(rows, max_model_len, dtype=torch.int32, device=device.torch_device)

    def admit(self, row: int, tokens: list[int]) -> None:
        self._history[row, : len(tokens)] = self._device.upload(np.array(tokens, np.int32))

    def observe(self, indices: list[int], inputs: Tensor) -> None:
        tokens, positions, rows, _ = inputs.index_select(1, self._device.upload(np.array(indices, np.int64)))
        # A token that was fed forward is negative if its logits were not finite. Its sequence is ending.
        self._history.index_put_((rows, positions), tokens.clamp(min=0))

    def apply(self, logits: Tensor, batch: list[Sampled]) -> None:
        if batch:
            longest = max(s.position for s in batch)
            size = max(1, self._CELLS // longest)
            for first in range(0, len(batch), size):
                self._apply(logits, batch[first : first + size], longest)

    def _apply(self, logits: Tensor, batch: list[Sampled], longest: int) -> None:
        facts = np.array([(s.at, s.row, s.position, s.rules.prompt_length) for s in batch], np.int64)
        at, rows, lengths, prompts = self._device.upload(facts)[:, :, None].unbind(1)
        rates = [
            (s.rules.repetition_penalty, s.rules.frequency_penalty, s.rules.presence_penalty) for s in batch
        ]
        repetition, frequency, presence = self._device.upload(np.array(rates, np.float32))[:, :, None].unbind(
            1
        )

        # A position that does not count stands in for the last one. Writing a cell twice does no harm.
        order = torch.arange(longest, device=logits.device)
        seen = at * logits.shape[1] + self._history[rows, torch.minimum(order, lengths - 1)]
        generated = (order >= prompts) & (order < lengths)
        outputs = torch.where(generated, seen, seen[:, -1:])

        cells = logits.view(-1)
        before = cells[seen]
        largest = torch.finfo(logits.dtype).max
        scaled = torch.where(before > 0, before / repetition, before * repetition).clamp(-largest, largest)
        cells[seen] = torch.where(before.isfinite(), scaled, before)
        cells.index_add_(0, outputs.flatten(), (-frequency * generated).flatten())
        cells[outputs] -= presence * (lengths > prompts)

    def rehearse(self, logits: Tensor) -> None:
        rows, length = self._history.shape
        self._history.zero_()
        self.apply(logits, [Sampled(row, row, length, Sampling(0, 1)) for row in range(rows)])
