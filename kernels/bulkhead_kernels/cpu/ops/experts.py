"""The CPU set's kernels for mixtures of experts."""

import torch
from torch import Tensor

from bulkhead_kernels.cpu import experts as grouped
from bulkhead_kernels.cpu import rowwise
from bulkhead_kernels.cpu.ops.base import CpuOps
from bulkhead_kernels.cpu.ops.products import Product
from bulkhead_kernels.cpu.routing import route
from bulkhead_kernels.cpu.shapes import expect
from bulkhead_kernels.cpu.tiling import TASK_ROWS
from bulkhead_kernels.interface.experts import Clamp, ExpertKernels, Experts, Routing
from bulkhead_kernels.interface.matrices import MatrixKernels
from bulkhead_kernels.operands import Matrix


def _expect_choices(tokens: int, chosen: Tensor, weights: Tensor) -> int:
    top_k = chosen.shape[1]
    expect((tokens, top_k), chosen, dtype=torch.int32)
    expect((tokens, top_k), weights)
    if not (chosen.is_contiguous() and weights.is_contiguous()):
        raise ValueError("a kernel got choices of experts that are not contiguous")
    return top_k


class CpuExpertOps(CpuOps, MatrixKernels, ExpertKernels):
    def router_logits(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> None:
        self.linear(out, x, matrix, bias)

    def route(self, chosen: Tensor, weights: Tensor, logits: Tensor, routing: Routing) -> None:
        tokens, count = logits.shape
        top_k, (size, rest) = _expect_choices(tokens, chosen, weights), divmod(count, routing.groups)
        expect((tokens, count), logits)
        expect((count,), routing.correction, routing.scales)
        limited, least = routing.top_groups < routing.groups, 1 if routing.correction is None else 2
        if rest or not 0 < top_k <= min(count, size * routing.top_groups) or (limited and size < least):
            raise ValueError(
                f"{top_k} of {count} experts cannot be chosen from {routing.top_groups} of "
                f"{routing.groups} groups"
            )
        tensors = (chosen, weights, logits, routing.correction, routing.scales)
        numbers = (top_k, routing.top_groups, float(routing.eps), float(routing.factor))
        self._launch(
            route,
            tokens,
            *tensors,
            *numbers,
            experts=count,
            groups=routing.groups if limited else 1,
            scoring=routing.scoring,
            renormalize=routing.renormalize,
        )

    def experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, add: bool = False
    ) -> None:
        up, down, rule = experts.up.spec, experts.down.spec, experts.activation
        tokens, count, inner, width = len(x), down.stack, down.inputs, down.outputs
        if up.stack != count or not (experts.gated or (up.outputs == inner and not isinstance(rule, Clamp))):
            raise ValueError(f"{up} and {down} are not the two halves of the same experts")
        top_k = _expect_choices(tokens, chosen, weights)
        expect((tokens, width), out)
        expect((tokens, up.inputs), x)
        expect((count, up.outputs), experts.up_bias)
        expect((count, width), experts.down_bias)
        choices, launch = tokens * top_k, self._launch
        places = self._buffer("places", tokens, top_k, dtype=torch.int32)
        bands = self._buffer("bands", 1 + count + choices // TASK_ROWS, 3, dtype=torch.int32)
        # Each stage reads one of two buffers and writes the other.
        inputs, products = self._buffer("even", choices, up.inputs), self._buffer("odd", choices, up.outputs)
        hidden, results = self._buffer("even", choices, inner), self._buffer("odd", choices, width)
        before, after = (weights, None) if experts.weighs_inputs else (None, weights)

        launch(grouped.sort, tokens, places, bands, chosen, top_k, experts=count)
        launch(grouped.scatter, tokens, inputs, x, places, before, top_k, up.inputs)
        self._multiply(Product(products, inputs, experts.up, experts.up_bias, top_k, bands))
        operands = (hidden, products, inner, top_k)
        if isinstance(rule, Clamp):
            launch(grouped.clamped_swiglu, tokens, *operands, float(rule.limit), float(rule.alpha))
        else:
            launch(rowwise.activate, tokens, *operands, activation=rule, gated=experts.gated)
        self._multiply(Product(results, hidden, experts.down, experts.down_bias, top_k, bands))
        launch(grouped.combine, tokens, out, results, places, after, top_k, width, add=add)
