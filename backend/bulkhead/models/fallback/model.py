"""The library's model, ready to run on the paged cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bulkhead.errors import InvalidArgument
from bulkhead.ipc.messages import AdapterModule
from bulkhead.models.fallback.hooks import route_attention
from bulkhead.models.fallback.matrices import Products
from bulkhead.models.fallback.split_model import SplitModel
from bulkhead.models.fallback.trial import Plan
from bulkhead.models.parallel import Communicator
from bulkhead.models.protocol import ForwardBatch
from bulkhead_kernels.operands import KVCache


class FallbackModel:
    recordable = False
    argmax_head = None
    tower = None
    texts = None

    def __init__(
        self,
        model: Any,
        plan: Plan,
        products: Products,
        caches: Sequence[KVCache],
        communicator: Communicator,
    ) -> None:
        self._model, self._plan, self._products = SplitModel(model, plan.split), plan, products
        self._caches, self._communicator = caches, communicator
        self._calls_made = 0
        route_attention(model, self._attend)

    @torch.no_grad()
    def forward(self, batch: ForwardBatch) -> Tensor:
        self._batch, self._calls_made, self._products.lora_slots = batch, 0, batch.lora_slots
        return self._model.hidden_states(batch.tokens, batch.positions)

    def _attend(
        self, module: object, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
    ) -> Tensor:
        """Takes [tokens, heads, 1, size], and gives [tokens, 1, heads, size]."""
        index, kernels = self._calls_made, self._products.kernels
        self._calls_made += 1
        # A model may attend more than once in a layer.
        self._communicator.enter_layer(index * len(self._plan.blocks) // len(self._plan.calls))
        call, cache, batch = self._plan.calls[index], self._caches[index], self._batch.cache_batches[index]
        tokens, size = query.shape[0], call.head_size
        parts = [query, key, value]
        if call.key_size != call.value_size:
            parts = [functional.pad(part, (0, size - part.shape[3])) for part in parts]
        sinks = None if (given := options.get("s_aux")) is None else given.float().flatten()

        def work(out: Tensor, qkv: Tensor) -> None:
            kernels.rope_and_store(qkv, cache, batch, None)
            queries = qkv[:, : call.heads * size]
            kernels.attention(
                out, queries, cache, batch, call.scale, call.window, call.soft_cap, call.chunked, sinks
            )

        # A recording keeps its tensors alive, so an equal address means the same memory.
        operands = [
            each.data_ptr() if isinstance(each, Tensor) else each for each in (*vars(batch).values(), sinks)
        ]
        qkv = torch.cat(parts, 1).reshape(tokens, -1)
        out = self._products.launches.run(("attention", index), work, qkv, call.heads * size, tuple(operands))
        out = out.view(tokens, 1, call.heads, size)
        return (out if size == call.value_size else out[..., : call.value_size].contiguous()).to(query.dtype)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden).float().contiguous()

    def after_pooling(self, pooled: Tensor) -> Tensor:
        return pooled

    def load_adapter(self, slot: int, modules: list[AdapterModule]) -> None:
        if self._products.lora is None:
            raise InvalidArgument("this model takes no adapters; set enable_lora to true")
        self._products.lora.load(slot, modules)
