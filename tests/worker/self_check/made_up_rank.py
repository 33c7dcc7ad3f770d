"""A real CUDA rank in this process, on a made-up GPU that runs any kernel set in the host's memory."""

import gc
import os
import socket
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch

from bulkhead.ipc.messages import Inspect, Load, RankInfo
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.settings import Settings
from bulkhead.worker import worker
from bulkhead.worker.devices.base import Region
from bulkhead.worker.devices.cuda import CudaDevice
from bulkhead_kernels.cuda import CudaKernels
from bulkhead_kernels.cuda.chip import Chip
from bulkhead_kernels.reference import ReferenceKernels
from bulkhead_kernels.reference.fp8 import ReferenceFp8
from tests.models.ranks import zeros

_TOKENIZER_SIZE = 259  # That of tests.checkpoints, which is slow to import.


class PlainHopper(ReferenceKernels):
    """The reference, with the fast paths of an H100. Its graphs run the Python again."""

    warm_up_batches, arithmetic = CudaKernels.warm_up_batches, ReferenceFp8
    chip = Chip(90, 132, 227 * 1024)

    def set_disabled(self, paths):
        self.chip = replace(self.chip, disabled=paths)
        self.fp8 = self.arithmetic(self) if self.chip.uses("fp8 arithmetic") else None

    def record(self, work, tokens):
        work()
        return lambda tokens: work()


class MadeUpGpu:
    device = torch.device("cpu")

    def __init__(self, kernels, label):
        self.kernels, self.label = kernels, label

    def open(self, dtype):
        kernels = self.kernels(dtype)
        return kernels, kernels.warm_up_batches

    def capacity(self):
        return 80 << 30

    free = capacity

    def peak(self, work):
        return 0

    def create(self, size):
        return Region(zeros((size,), torch.uint8), None)

    def upload(self, array):
        return torch.from_numpy(array).clone()

    def download(self, tensor):
        return tensor.clone()

    def broken(self):
        return False

    def synchronize(self):
        pass


@contextmanager
def as_in_a_rank():
    threads = torch.get_num_threads()
    with torch.set_grad_enabled(torch.is_grad_enabled()), patch.dict(os.environ):
        gc.freeze()  # As the fork server does, or each collection would scan all of transformers.
        try:
            yield
        finally:
            gc.unfreeze()
            torch.set_num_threads(threads)


def load(folder, kernels=PlainHopper, earlier=None, label="GPU 0 (made up)", **settings):
    """The rank and its `Loaded`. With no `kernels` it is on the simulated device."""
    defaults = {"max_num_seqs": 3, "max_num_batched_tokens": 8, "num_kv_blocks": 24, "standby": False}
    settings = Settings(model=str(folder), **defaults | settings)
    gpu = kernels and MadeUpGpu(kernels, label)
    channel, host = socket.socketpair()
    with (
        as_in_a_rank(),
        patch.object(worker, "open_device", lambda *arguments: CudaDevice(*arguments, gpu)),
        open(os.memfd_create("board")) as board,
        channel,
        host,
    ):
        rank = worker.Worker(RankInfo(0, 1, 0, 1), ProgressBoard(board.fileno()), channel)
        rank.inspect(Inspect(settings, str(folder)))
        return rank, rank.load(Load("", _TOKENIZER_SIZE, earlier))
