"""From the final states of a step's tokens to one packed vector for each text."""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from bulkhead.ipc.pooling import POOLED, PoolingMode, PoolRange
from bulkhead.models.protocol import Model
from bulkhead.worker.devices.base import Device

_DIVISORS: dict[PoolingMode, Callable[[int], float]] = {"mean": float, "mean_sqrt_len_tokens": math.sqrt}


class Pooler:
    """On the CPU a text's states are added one by one, so no batch and no chunking changes a bit."""

    def __init__(self, model: Model, mode: PoolingMode, device: Device) -> None:
        self._model, self._mode, self._device = model, mode, device

    def pool(self, hidden: Tensor, ranges: list[PoolRange]) -> Callable[[], list[bytes]]:
        """The result gives the vectors once the device is done."""
        if not ranges:
            return list
        totals, device = self._totals(hidden, ranges), self._device
        pooled = totals
        if divisor := _DIVISORS.get(self._mode):
            divisors = [divisor(each.length or 1) for each in ranges]
            pooled = totals / device.upload(np.array(divisors, np.float32))[:, None]
        finished = device.download(self._model.after_pooling(pooled))
        unfinished = finished if all(each.length for each in ranges) else device.download(totals)

        def read() -> list[bytes]:
            vectors = (unfinished.numpy(), finished.numpy())
            return [vectors[each.length > 0][at].tobytes() for at, each in enumerate(ranges)]

        return read

    def _totals(self, hidden: Tensor, ranges: list[PoolRange]) -> Tensor:
        takes_max, upload = self._mode == "max", self._device.upload
        tokens = np.concatenate([np.arange(each.first, each.first + each.count) for each in ranges])
        texts = np.arange(len(ranges)).repeat([each.count for each in ranges])
        of_token, of_text = upload(np.array([tokens, texts], np.int64))
        states = hidden.index_select(0, of_token).float()
        totals = states.new_full((len(ranges), states.shape[1]), -math.inf if takes_max else 0.0)
        for at, each in enumerate(ranges):
            if each.total:
                totals[at] = upload(np.frombuffer(each.total, POOLED).copy())
        if takes_max:
            return totals.scatter_reduce_(0, of_text[:, None].expand_as(states), states, "amax")
        return totals.index_add_(0, of_text, states)

    def warm_up(self, hidden: Tensor) -> None:
        """With each token as a text."""
        self.pool(hidden, [PoolRange(first, 1, 1) for first in range(len(hidden))])
