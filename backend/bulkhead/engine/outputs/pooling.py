"""From the vector that the ranks give for a text to what its request asked for."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from bulkhead.ipc.pooling import POOLED, HeadActivation, PoolingSpec
from bulkhead.tasks import PoolingParams

Vector = NDArray[np.float64]
_ACTIVATIONS: Mapping[HeadActivation, Callable[[Vector], Vector]] = {
    "identity": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "tanh": np.tanh,
}


def is_finite(packed: bytes) -> bool:
    return bool(np.isfinite(np.frombuffer(packed, POOLED)).all())


def finish(spec: PoolingSpec, params: PoolingParams, packed: bytes) -> list[float]:
    vector = np.frombuffer(packed, POOLED).astype(np.float64)
    if head := spec.classifier:
        if head.use_activation if params.use_activation is None else params.use_activation:
            activation = head.score_activation if params.task == "score" else head.classify_activation
            vector = _ACTIVATIONS[activation](vector)
    else:
        # It is cut before it is normalized, as Matryoshka models expect.
        vector = vector[: params.dimensions or spec.dimensions]
        if spec.normalize:
            vector /= max(math.hypot(*vector.tolist()), 1e-12)
    numbers: list[float] = vector.astype(POOLED).tolist()
    return numbers
