"""Known answers for `encoder_attention`: inputs of uneven lengths, of which the reference computes a few."""

import math
from itertools import accumulate, cycle

import torch

from bulkhead_kernels.checks.cases.encoder import packed
from bulkhead_kernels.checks.known_answers.calls import Call
from bulkhead_kernels.checks.known_answers.check import Check, Errors, Probe
from bulkhead_kernels.checks.known_answers.periodic import WEIGHT_PERIOD, repeat_into, worst_error
from bulkhead_kernels.reference import ReferenceKernels

_LENGTHS = (331, 1, 16, 77, 600, 128, 15)
_REACH = 37


def _lengths(tokens: int) -> list[int]:
    lengths, each = [], cycle(_LENGTHS)
    while tokens:
        lengths.append(min(next(each), tokens))
        tokens -= lengths[-1]
    return lengths


class EncoderCheck(Check):
    KERNELS = ("encoder_attention",)

    def probe(self, call: Call) -> Probe:
        return Probe(call.layout, lambda: self._errors(call))

    def _errors(self, call: Call) -> Errors:
        out, qkv, heads, kv_heads, firsts, ends, scale, angles = call.arguments.values()
        size, random = out.shape[1] // heads, torch.Generator().manual_seed(9)
        period = torch.randn(WEIGHT_PERIOD, qkv.shape[1], generator=random)
        # Scores spread by 1.5: enough for one key to matter, and too little to magnify their rounding.
        period[:, : out.shape[1]] *= 1.5 / (scale * math.sqrt(size))
        turns = 3 * torch.randn(WEIGHT_PERIOD, size // 2, generator=random)
        period, turns = period.to(qkv.dtype), torch.cat([turns.cos(), turns.sin()], 1)
        lengths = _lengths(len(out))
        starts, reference = [0, *accumulate(lengths)], ReferenceKernels(qkv.dtype)
        if angles is not None:
            repeat_into(angles, turns.to(qkv.device))
        # The call's own runs of tokens stay as they are: later passes may read them.
        for reach in (None, _REACH):
            runs = [torch.empty_like(firsts), torch.empty_like(ends)]
            for tensor, values in zip(runs, packed(lengths, reach), strict=True):
                tensor.copy_(values)
            repeat_into(qkv, period.to(qkv.device))
            out.fill_(math.nan)
            call.run(firsts=runs[0], ends=runs[1])
            for index in sorted({0, len(lengths) // 2, len(lengths) - 1}):
                tokens = torch.arange(starts[index], starts[index + 1])
                rows, expected = tokens % WEIGHT_PERIOD, torch.empty(len(tokens), out.shape[1])
                given = (*packed([len(tokens)], reach), scale, None if angles is None else turns[rows])
                reference.encoder_attention(expected, period[rows], heads, kv_heads, *given)
                got = out[starts[index] : starts[index + 1]].cpu()
                yield (
                    "out",
                    worst_error(*(x.view(len(tokens), heads, size) for x in (got, expected))),
                    out.dtype,
                )
            if not out.isfinite().all():
                yield "out", math.inf, out.dtype
