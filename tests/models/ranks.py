"""A model's ranks as threads of this process, driven step by step as the runner would."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from bulkhead.engine.lora.peft_files import read_adapter
from bulkhead.models import registry
from bulkhead.models.caches import lay_out_cache
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.protocol import ForwardBatch
from bulkhead.settings import Settings
from bulkhead_kernels.cpu import CpuKernels
from bulkhead_kernels.operands import NO_SLOT, ZERO_SLOT, Batch, StateBatch

MAX_TOKENS = 64
ROWS = 4
BLOCKS_IN_ROW = 6
LORA = {"enable_lora": True, "max_loras": 3, "max_lora_rank": 9}


@functools.cache
def cpu_kernels():
    return CpuKernels(1)


def zeros(shape, dtype):
    size = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.zeros(size + 256, dtype=torch.uint8)
    return raw[-raw.data_ptr() % 256 :][:size].view(dtype).view(shape)


def describe(folder, **settings):
    return registry.describe(ConfigFiles(folder), Settings(model=str(folder), **settings))


def definition(folder, **settings):
    settings = Settings(model=str(folder), **{"dtype": "float32"} | settings)
    return registry.open_model(ConfigFiles(folder), settings)


def model_loader(folder, shard=None, kernels=None, **settings):
    return definition(folder, **settings).loader(shard or Shard(0, 1), kernels or cpu_kernels())


def load(loader):
    weights = loader.lay_out(zeros)
    weights.fill(lambda: None)
    return weights


def allocations(loader):
    asked = []

    def count(shape, dtype):
        asked.append(torch.empty(shape, dtype=dtype, device="meta"))
        return asked[-1]

    loader.lay_out(count)
    return asked


def weight_bytes(loader):
    return sum(tensor.nbytes for tensor in allocations(loader))


class Turns:
    """Only the rank that holds `turn` runs, since kernels may not be used from two threads at once."""

    def __init__(self, ranks):
        self.turn = threading.Lock()
        self.barrier = threading.Barrier(ranks, timeout=250)
        self.parts = [None] * ranks

    def exchange(self, rank, part):
        self.turn.release()
        try:
            self.parts[rank] = part.clone()
            self.barrier.wait()
            parts = list(self.parts)
            self.barrier.wait()
            return parts
        finally:
            self.turn.acquire()


class ThreadCommunicator:
    def __init__(self, turns, rank):
        self.turns, self.rank, self.layers = turns, rank, []

    def all_reduce(self, x):
        assert x.is_contiguous()
        x.copy_(sum(self.turns.exchange(self.rank, x)))

    def all_gather(self, out, part, widths):
        parts = self.turns.exchange(self.rank, part)
        assert [each.shape[1] for each in parts] == widths
        out.copy_(torch.cat(parts, dim=1))

    def enter_layer(self, index):
        self.layers.append(index)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def caches(weights, dtype, kernels=None):
    sizes = (ROWS * BLOCKS_IN_ROW, 16, dtype, kernels or cpu_kernels(), zeros)
    return [lay_out_cache(spec, *sizes) for spec in weights.cache_specs]


def states(weights):
    """Each row reads one of its two slots and writes the other. All but the zero slot start as NaN."""
    made = [zeros((1 + 2 * ROWS, spec.size), torch.float32) for spec in weights.state_specs]
    for slots in made:
        slots[1:] = torch.nan
    return made


class Ranks:
    def __init__(self, folder, ranks=1, kernels=None, **settings):
        self.turns = Turns(ranks)
        self.loaders = [
            model_loader(folder, Shard(rank, ranks), kernels, **settings) for rank in range(ranks)
        ]
        self.sizes = definition(folder, **settings).sizes
        self.communicators = [ThreadCommunicator(self.turns, rank) for rank in range(ranks)]
        self.weights = [load(loader) for loader in self.loaders]
        length = settings.get("max_model_len") or min(self.sizes.max_model_len, 512)
        self.models = [
            weights.build(
                caches(weights, loader.kv_dtype, kernels), communicator, MAX_TOKENS, length, states(weights)
            )
            for loader, weights, communicator in zip(
                self.loaders, self.weights, self.communicators, strict=True
            )
        ]
        order = torch.randperm(ROWS * BLOCKS_IN_ROW, generator=torch.Generator().manual_seed(0))
        self.tables = order.int().view(ROWS, BLOCKS_IN_ROW)
        self.lengths, self.state_slots = [0] * ROWS, [1 + 2 * row for row in range(ROWS)]

    def load_adapter(self, slot, adapter):
        modules = read_adapter(adapter, self.sizes, LORA["max_lora_rank"]).modules
        for model in self.models:
            model.load_adapter(slot, modules)

    def on_each(self, action):
        def run(model):
            with self.turns.turn:
                try:
                    return action(model).clone()
                except threading.BrokenBarrierError:
                    return None
                except BaseException:
                    self.turns.barrier.abort()
                    raise

        with ThreadPoolExecutor(len(self.models)) as pool:
            first, *others = pool.map(run, self.models)
        assert all(torch.equal(first, other) for other in others), "the ranks disagree"
        return first

    def batch(self, chunks, slots=None):
        """The inputs of a step that adds a chunk to each row from 0 on."""
        counts = [len(chunk) for chunk in chunks]
        positions = [self.lengths[row] + at for row, count in enumerate(counts) for at in range(count)]
        rows = [row for row, count in enumerate(counts) for _ in range(count)]
        starts = [sum(counts[:row]) for row in range(len(counts) + 1)]
        sources, targets = ints([NO_SLOT] * len(rows)), ints([NO_SLOT] * len(rows))
        for row, count in enumerate(counts):
            if count:
                sources[starts[row]] = self.state_slots[row] if self.lengths[row] else ZERO_SLOT
                targets[starts[row + 1] - 1] = self.state_slots[row] = 4 * row + 3 - self.state_slots[row]
            self.lengths[row] += count
        tokens = ints([token for chunk in chunks for token in chunk])
        batch = Batch(ints(positions), ints(rows), self.tables, ints(starts), max(counts))
        slots = slots and ints(slots)[batch.rows.long()]
        batches = [batch] * len(self.weights[0].cache_specs)
        state_batch = StateBatch(sources, targets, batch.starts, batch.longest)
        return ForwardBatch(tokens, batch.positions, batches, slots, state_batch=state_batch)

    def step(self, chunks, slots=None, hidden=False):
        """The logits, or hidden states, after every token of each chunk."""
        batch = self.batch(chunks, slots)

        def run(model):
            states = model.forward(batch)
            return states if hidden else model.logits(states)

        return self.on_each(run).split([len(chunk) for chunk in chunks])

    def greedy(self, prompts, count, slots=None, first_chunk=3):
        """Prefill in chunks, then decode: each sequence, and the logits after all but its last token."""
        self.lengths = [0] * ROWS
        steps = [self.step([prompt[:first_chunk] for prompt in prompts], slots)] if first_chunk else []
        chunks, sequences = [prompt[first_chunk:] for prompt in prompts], [list(prompt) for prompt in prompts]
        for _ in range(count):
            steps.append(self.step(chunks, slots))
            chunks = [[int(logits[-1].argmax())] for logits in steps[-1]]
            sequences = [sequence + chunk for sequence, chunk in zip(sequences, chunks, strict=True)]
        return sequences, [torch.cat(pieces) for pieces in zip(*steps, strict=True)]


def prompts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def assert_follows(reference, prompt, sequence, logits, tolerance=2e-4):
    """The logits are transformers', and each new token is the one that it would have chosen."""
    expected = reference(input_ids=torch.tensor([sequence[:-1]])).logits[0]
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=tolerance)
    assert sequence[len(prompt) :] == expected[len(prompt) - 1 :].argmax(-1).tolist()


def assert_matches(ranks, reference, lengths=(37, 5), count=8, tolerance=2e-4):
    asked = prompts(*lengths)
    for case in zip(asked, *ranks.greedy(asked, count), strict=True):
        assert_follows(reference, *case, tolerance)


@torch.no_grad()
def median_error(reference, sequence, logits):
    """Relative, and of the median token, since rounding may change an expert or a selected position."""
    expected = reference(input_ids=torch.tensor([sequence])).logits[0]
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()
