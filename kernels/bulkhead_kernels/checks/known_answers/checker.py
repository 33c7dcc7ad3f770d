"""Runs a model with its kernels intercepted, and checks the first call of each layout."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from bulkhead_kernels.checks.known_answers.attention import AttentionCheck
from bulkhead_kernels.checks.known_answers.calls import Call, intercepted
from bulkhead_kernels.checks.known_answers.check import Check, Probe, Subject
from bulkhead_kernels.checks.known_answers.encoder import EncoderCheck
from bulkhead_kernels.checks.known_answers.latent import LatentCheck
from bulkhead_kernels.checks.known_answers.periodic import PeriodicWeights
from bulkhead_kernels.checks.known_answers.recurrent import RecurrentCheck
from bulkhead_kernels.checks.known_answers.tokenwise import TokenwiseCheck
from bulkhead_kernels.interface import Kernels

_CHECKS: tuple[type[Check], ...] = (TokenwiseCheck, AttentionCheck, EncoderCheck, LatentCheck, RecurrentCheck)
"""The first takes every kernel that the others do not list."""
# The most that one number may be off, as `worst_error` counts. cuBLAS may add partial sums in 16 bits,
# the environment may make it use TF32, and in fp8 a number may be rounded to its neighbour.
_TOLERANCE = {torch.float32: 6e-3, torch.float16: 6e-3, torch.bfloat16: 5e-2, torch.float8_e4m3fn: 0.15}
_REPEATS = 8
"""Of a kernel that has failed once. A race must not pass by luck, and put the blame on a fast path."""


class WrongKernel(Exception):
    """A kernel disagrees with the reference, or raised the error that is this one's cause."""


class Checker:
    """Overwrites every operand, the weights included: use it before they are read, on a spare runner."""

    def __init__(self, kernels: Kernels, max_model_len: int, context: int, tick: Callable[[], None]) -> None:
        """Attention is checked at a `context` of this length, and at shorter ones."""
        self._subject = Subject(kernels, PeriodicWeights(kernels, tick), max_model_len, context, tick)
        self._suspects: set[str] = set()

    def check(self, warm_up: Callable[[], None]) -> None:
        """`warm_up` must make a call of every layout that serving will. It may differ from rank to rank."""
        checks = [kind(self._subject) for kind in _CHECKS]
        by_name = {name: check for check in checks for name in check.KERNELS}
        seen: set[Hashable] = set()

        def handle(call: Call) -> Any:
            check = by_name.get(call.name, checks[0])
            if (probe := check.probe(call)) and probe.key not in seen:
                seen.add(probe.key)
                self._judge(call, probe, check.TOLERANCES.get(call.name, 0))
            # Nothing else needs to run, but the runner must get valid tokens and the layers their results.
            if call.name == "sample":
                call.arguments["out"].zero_()
            return None if call.signature.return_annotation is None else call.run()

        with intercepted(self._subject.kernels, handle):
            warm_up()
        for check in checks:
            check.finish()

    def _judge(self, call: Call, probe: Probe, least_tolerance: float) -> None:
        for _ in range(_REPEATS if call.name in self._suspects else 1):
            self._subject.tick()
            try:
                found = list(probe.errors())
            except Exception as error:
                self._suspects.add(call.name)
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                raise WrongKernel(f"{call} raised {reason}") from error
            for result, distance, dtype in found:
                tolerance = max(
                    _TOLERANCE[self._subject.kernels.dtype], _TOLERANCE.get(dtype, 0), least_tolerance
                )
                if distance > tolerance:
                    self._suspects.add(call.name)
                    raise WrongKernel(
                        f"{call} is off by {distance:.2g} in {result}, and rounding explains {tolerance:.2g}"
                    )
