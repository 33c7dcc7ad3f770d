"""Each case drives one kernel and returns what it wrote. Few sizes are multiples of any tile."""

import torch

from bulkhead_kernels.checks.cases import (
    attention,
    encoder,
    experts,
    fp8,
    latent,
    linear,
    lora,
    recurrent,
    rowwise,
    sampling,
)
from bulkhead_kernels.checks.trial import Mismatch, Trial, distance
from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.reference import ReferenceKernels

CASES = linear.CASES | rowwise.CASES | attention.CASES | lora.CASES | sampling.CASES
CASES |= encoder.CASES | experts.CASES | latent.CASES | recurrent.CASES
FP8_CASES = fp8.CASES
"""For a kernel set that has fp8 arithmetic."""
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}


def check(name: str, kernels: Kernels, storage: torch.dtype | None = None) -> float:
    """Run a case, and give its largest relative error or raise `Mismatch`.

    `storage` is the type of plain weights and of the KV cache; by default, that of the activations.
    """
    storage = storage or kernels.dtype
    case, trial = (CASES | FP8_CASES)[name], Trial(kernels, storage)
    results = case(trial)
    trial.require_whole_frames()
    errors = list(map(distance, results, case(Trial(ReferenceKernels(kernels.dtype), storage))))
    # Two right answers may round a key to neighbouring values of the cache's type.
    has_cache = name.startswith(("attention", "latent"))
    tolerance = max(TOLERANCE[kernels.dtype], TOLERANCE[storage] if has_cache else 0)
    for index, error in enumerate(errors):
        if error > tolerance:
            raise Mismatch(
                f"{name}: result {index} is off by {error:.2g}, and rounding explains {tolerance:.2g}"
            )
    return max(errors)
