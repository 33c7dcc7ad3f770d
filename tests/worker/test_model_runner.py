"""What the runner shows a model on CUDA: which graph takes a step, and how its inputs are padded."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bulkhead.ipc.cache_groups import plan_cache
from bulkhead.ipc.cache_spec import FullAttentionSpec
from bulkhead.ipc.messages import LAST_SAMPLED, NewSequence, RankInfo, Sampling, Step
from bulkhead.ipc.progress_board import ProgressBoard
from bulkhead.settings import Settings
from bulkhead.worker.devices.cuda import CudaDevice
from bulkhead.worker.model_runner import ModelRunner

VOCABULARY = 64


class Bench:
    """A GPU, its kernels and a model in one. The token after t is t + 1."""

    device, label = torch.device("cpu"), "the test's GPU"
    replays_any_batch, recordable, argmax_head, tower, digest = False, True, None, None, 0
    texts = None
    upload = staticmethod(torch.from_numpy)
    download = staticmethod(torch.clone)

    def __init__(self, max_tokens=2048, max_model_len=4096, disabled=(), **settings):
        with open(os.memfd_create("board")) as file:
            board = ProgressBoard(file.fileno())
        device = CudaDevice(Settings(model="m", **settings), RankInfo(0, 1, 0, 1), self)
        link = SimpleNamespace(device=device, kernels=self, board=board, digest=0, leave_layers=lambda: None)
        layout = plan_cache([[FullAttentionSpec(1, 16)]], 0, max_model_len)
        self._hidden = torch.zeros(max_tokens, dtype=torch.int64)
        self.runner = ModelRunner(self, link, layout, max_tokens, max_model_len, VOCABULARY, VOCABULARY)
        self.runner.disable_graphs(*disabled)
        self.runner.record([], device.graph_sizes(min(device.settings.max_num_seqs, max_tokens)))

    def capacity(self):
        return 80 << 30

    def record(self, work, tokens):
        def replay(tokens):
            work()
            self.replayed = True

        work()
        return replay

    def forward(self, batch):
        self.batch, (self.cache_batch,), self.replayed = batch, batch.cache_batches, False
        assert self.cache_batch.positions.max() < self.runner.max_model_len
        return self._hidden[: len(batch.tokens)].copy_(batch.tokens)

    def logits(self, hidden):
        return torch.eye(VOCABULARY)[(hidden + 1) % VOCABULARY]

    def sample(self, out, logits, draws):
        self.draws = draws
        out.copy_(logits.argmax(1))

    def way(self, counts):
        """Which graph takes the step, and the tokens, sequences and longest length that the model sees."""
        each = len(counts)
        step = Step(list(range(each)), [0] * each, counts, [1] * each, [0] * sum(counts))
        self.runner.run(step)
        assert self.replayed == bool(self.runner.graph_for(step))
        shape = len(self.batch.tokens), len(self.cache_batch.starts) - 1, self.cache_batch.longest
        return self.runner.graph_for(step), *shape


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"})


@pytest.mark.parametrize(
    ("limits", "counts", "way"),
    [
        ({}, [1, 1, 1], ("decode", 4, 4, 1)),
        ({}, [1, 2], ("mixed", 8, 8, 8)),
        ({}, [1] * 64 + [448], ("mixed", 512, 256, 512)),
        ({}, [1000, 1], ("mixed", 1024, 256, 1024)),
        ({}, [1024, 1], (None, 1025, 2, 1024)),
        ({"max_num_seqs": 600}, [1] * 513, ("mixed", 576, 576, 576)),
        ({"max_num_seqs": 1}, [3], ("mixed", 8, 1, 8)),
        ({"max_tokens": 5}, [1, 2], ("mixed", 5, 5, 5)),
        ({"max_tokens": 1}, [1], ("decode", 1, 1, 1)),
        ({"max_model_len": 7, "max_num_seqs": 3}, [7, 7, 6], ("mixed", 21, 3, 21)),
        ({"enforce_eager": True}, [1, 2], (None, 3, 2, 2)),
        ({"disabled": ["mixed"]}, [1, 2], (None, 3, 2, 2)),
        ({"disabled": ["mixed"]}, [1, 1, 1], ("decode", 4, 4, 1)),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_it(limits, counts, way):
    assert Bench(**limits).way(counts) == way


def test_graphs_that_are_turned_off_are_not_replayed_even_at_their_own_size():
    bench = Bench(max_num_seqs=1)
    bench.runner.disable_graphs("mixed")
    assert (bench.way([8]), bench.way([1])) == ((None, 8, 1, 8), ("decode", 1, 1, 1))
    bench.runner.disable_graphs("decode")
    assert (bench.way([1]), bench.runner.graphs) == ((None, 1, 1, 1), [])


def test_padding_lies_in_the_scratch_row_and_in_no_sequence_and_leaves_nothing_of_the_step_before():
    bench, greedy = Bench(max_num_seqs=4, enable_lora=True), Sampling(0, 1, temperature=0.0)
    new = [NewSequence(row, greedy, slot) for row, slot in enumerate([-1, 2, 0, -1])]
    first = Step([0, 1, 2, 3], [0] * 4, [2] * 4, [1, 1, 0, 1], [*range(10, 18)], new, [(1, 0, [5])])
    assert bench.runner.run(first)().tokens == [12, 14, 18]
    second = Step([3, 1], [2, 15], [1, 4], [1, 3], [LAST_SAMPLED, 20, 30, 40, 50], new_blocks=[(1, 1, [9])])
    assert bench.runner.run(second)().tokens == [19, 31, 41, 51]
    assert bench.replayed
    assert bench.batch.tokens.tolist() == [18, 20, 30, 40, 50, 0, 0, 0]
    assert bench.batch.positions.tolist() == [2, 15, 16, 17, 18, 0, 0, 0]
    assert bench.batch.lora_slots.tolist() == [-1, 2, 2, 2, 2, -1, -1, -1]
    assert bench.cache_batch.rows.tolist() == [3, 1, 1, 1, 1, 4, 4, 4]
    assert bench.cache_batch.starts.tolist() == [0, 1, 5, 5, 5]
    assert bench.cache_batch.block_tables[:, :2].tolist() == [[0, 0], [5, 9], [0, 0], [0, 0], [0, 0]]
    bench.runner.run(Step([0, 1, 3], [2, 19, 3], [1] * 3, [1] * 3, [LAST_SAMPLED, 31, LAST_SAMPLED]))
    assert bench.batch.tokens.tolist() == [12, 31, 19, 0]
    assert (bench.cache_batch.rows.tolist(), bench.cache_batch.starts.tolist()) == ([0, 1, 3, 4], [*range(5)])


def test_a_draw_has_its_rows_rules_and_the_splitmix64_of_its_key_and_position():
    bench = Bench(max_num_seqs=4)
    rules = [Sampling(1234567, 1, 0.5, top_k=999, top_p=0.25), Sampling(-1, 1, 2.0, top_k=-1, min_p=0.125)]
    new = [NewSequence(row, each) for row, each in zip((2, 0), rules, strict=True)]
    bench.runner.run(Step([2, 0], [0, 0], [2, 1], [2, 1], [0, 0, 0], new))
    draws = bench.draws
    assert (draws.temperature.tolist(), draws.top_k.tolist()) == ([0.5, 0.5, 2], [VOCABULARY, VOCABULARY, 0])
    assert (draws.top_p.tolist(), draws.min_p.tolist()) == ([0.25, 0.25, 1], [0, 0, 0.125])
    # The generator's second and third numbers from that seed.
    assert draws.keys.numpy().view(np.uint64)[:2].tolist() == [3203168211198807973, 9817491932198370423]
