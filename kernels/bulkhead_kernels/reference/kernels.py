"""The reference set. It computes in float32 and rounds once, into `out`."""

import torch
from torch import Tensor

from bulkhead_kernels.interface import Kernels
from bulkhead_kernels.operands import (
    Adapters,
    Draws,
)
from bulkhead_kernels.reference.attention import ReferenceAttentionOps
from bulkhead_kernels.reference.encoder import ReferenceEncoderOps
from bulkhead_kernels.reference.experts import ReferenceExpertOps
from bulkhead_kernels.reference.latent import ReferenceLatentOps
from bulkhead_kernels.reference.matrices import ReferenceMatrixOps
from bulkhead_kernels.reference.noise import gumbel
from bulkhead_kernels.reference.recurrent import ReferenceRecurrentOps
from bulkhead_kernels.reference.rowwise import ReferenceRowwiseOps


def _draw(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, key: int) -> int:
    if not logits.max().isfinite():
        return -1
    if temperature == 0:
        return int(logits.argmax())
    scores = (logits - logits.max()) / temperature
    scores[scores.exp() < min_p] = -torch.inf
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(top_k).values[-1]] = -torch.inf
    if top_p < 1:
        ordered = scores.sort(descending=True).values
        short = int((ordered.double().softmax(0).cumsum(0) < top_p).sum())
        scores[scores < ordered[min(short, len(scores) - 1)]] = -torch.inf
    return int((scores + gumbel(key, len(scores)).to(scores.device)).argmax())


class ReferenceKernels(
    ReferenceMatrixOps,
    ReferenceRowwiseOps,
    ReferenceAttentionOps,
    ReferenceEncoderOps,
    ReferenceLatentOps,
    ReferenceRecurrentOps,
    ReferenceExpertOps,
    Kernels,
):
    def __init__(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> None:
        self.dtype = dtype
        self.device = device or torch.device("cpu")

    def lora(self, out: Tensor, x: Tensor, adapters: Adapters, slots: Tensor) -> None:
        for part, down, up, ranks in adapters.sections(out):
            for slot, rank in enumerate(ranks.tolist()):
                mine = slots == slot
                change = x[mine].float() @ down[slot, :rank].float().T @ up[slot, :rank].float()
                part[mine] = (part[mine] + change).to(out.dtype)

    def sample(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        rules = (draws.temperature, draws.top_k, draws.top_p, draws.min_p, draws.keys)
        for row, rule in enumerate(zip(*(column.tolist() for column in rules), strict=True)):
            out[row] = _draw(logits[row], *rule)
