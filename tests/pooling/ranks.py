"""A model's ranks as threads of this process, with the runner's own pooling."""

from types import SimpleNamespace

import numpy as np
import torch

from bulkhead.ipc.messages import Step
from bulkhead.ipc.pooling import POOLED, PoolRange
from bulkhead.worker.sampling.pooler import Pooler
from tests.models.ranks import ROWS, Ranks

HOST = SimpleNamespace(upload=torch.from_numpy, download=torch.clone)


class PoolingRanks(Ranks):
    def states(self, texts, second_texts=None):
        self.lengths, lengths = [0] * ROWS, list(map(len, texts))
        tokens = [token for text in texts for token in text]
        step = Step([], [], lengths, [], tokens, second_texts=second_texts or {})
        for model in self.models:
            if model.texts:
                model.texts.write(step, len(tokens), torch.from_numpy)
        return self.step(texts, hidden=True)

    def pooled(self, texts, second_texts=None):
        spec, ranges, first = self.loaders[0].pooling, [], 0
        for text in texts:
            positions = spec.positions(text)
            ranges.append(PoolRange(first + positions.start, len(positions), len(positions)))
            first += len(text)
        hidden = torch.cat(self.states(texts, second_texts))
        packed = Pooler(self.models[-1], spec.mode, HOST).pool(hidden, ranges)()
        return np.stack([np.frombuffer(each, POOLED) for each in packed])


def pooled_by_cuda_kernels(folder, ranks, texts, second_texts):
    """For a process with Triton's interpreter."""
    from bulkhead_kernels.cuda import CudaKernels

    kernels = CudaKernels(torch.device("cpu"), torch.float32)
    return PoolingRanks(folder, ranks, kernels).pooled(texts, second_texts)
