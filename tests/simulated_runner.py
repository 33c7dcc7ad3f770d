"""A rank's model runner in a few lines, so that simulations can run many thousands of steps.

A cache cell holds a digest of its layer's input, its adapter and the cells that it may attend to, and is
found through the ranks' real block tables. A block that is shared wrongly, freed too early, overwritten or
missing from a table therefore changes the results. A recurrent layer's state is a digest of its input and its
state before, so the same goes for a slot that is a token behind or ahead, or that a lost step has written.

A model is given as `windows`: for each stage, the window of each layer, with 0 for full attention, or
`RECURRENT`.
"""

import struct
from collections import namedtuple
from dataclasses import dataclass
from itertools import islice

from bulkhead.ipc.messages import LAST_SAMPLED, Sampling, StepOutput, TokenLogprobs
from bulkhead.worker.kv_cache import BlockTables
from tests.cache_layouts import RECURRENT, layouts_of

_GARBAGE = -1
Part = namedtuple("Part", "tokens sampling samples")
"""One sequence's part in a step."""
_Layer = namedtuple("_Layer", "window tensor table mask")


def digests(windows, tokens, adapter=0, cells=None):
    """The model with no blocks: a digest after each token. It goes on from `cells`, by layer, if given."""
    layers = [window for stage in windows for window in stage]
    cells = cells or [[] for _ in layers]
    for state in tokens:
        for window, past in zip(layers, cells, strict=True):
            state = hash((state, adapter, *past[_first_seen(len(past), window) :]))
            past.append(state)
        yield state


def _first_seen(position, window):
    if window == RECURRENT:
        return max(position - 1, 0)
    return max(position + 1 - window, 0) if window else 0


def score(digest, token):
    """Stands for a logprob or a hidden state. It is exact in float32."""
    return -float(hash((digest, token)) % (1 << 16))


@dataclass
class _Row:
    sampling: Sampling
    adapter_slot: int
    history: list[int]
    last_sampled: int | None = None


class SimulatedRunner:
    """`cache` may outlive it. `sample` gets a token, its digest, the `Sampling`, a mask and a history."""

    def __init__(self, windows, rows, block_size, step_tokens, max_length, sample, cache):
        self._cache, self._windows, self._block_size, self._sample = cache, windows, block_size, sample
        self._rows, self._adapters, self._tables, self._layers = {}, {-1: 0}, [], []
        for stage, layout in enumerate(layouts_of(windows)):
            tables = BlockTables(layout, rows, block_size, step_tokens, max_length, "cpu")
            self._tables.append((tables, tables.cells.numpy()))
            paged = zip(layout.layers, tables.table_of_layer, strict=True)
            for window in windows[stage]:
                if window == RECURRENT:
                    self._layers.append(_Layer(window, len(self._layers), None, None))
                    continue
                slot, number = next(paged)
                table, mask = tables.tables[number]
                self._layers.append(_Layer(window, (stage, slot.part), memoryview(table.numpy()), mask))
        self._recurrent = [layer for layer in self._layers if layer.window == RECURRENT]
        self._paged = [layer for layer in self._layers if layer.window != RECURRENT]

    def load_adapter(self, load):
        self._adapters[load.slot] = load.modules[0].scale

    def update(self, step):
        for new in step.new_sequences:
            self._add_row(new)
        for tables, memory in self._tables if step.new_blocks else ():
            cells, pages = tables.changes(step.new_blocks)
            assert 0 not in pages and len(set(cells)) == len(cells)
            memory[cells] = pages

    def begin(self, step):
        """All that a lost step does: it leaves garbage wherever it was to write."""
        self.update(step)
        for row, first, count in zip(step.rows, step.positions, step.num_scheduled_tokens, strict=True):
            for layer in self._paged:
                self._cache.update(dict.fromkeys(self._places(layer, row, first, first + count), _GARBAGE))
        targets = list(step.state_targets.values())
        assert len({0, *targets, *step.state_sources}) == len(targets) + len({0, *step.state_sources})
        for layer in self._recurrent:
            self._cache.update({(layer.tensor, slot): _GARBAGE for slot in targets})

    def run(self, step):
        """Its `Part`s and its output."""
        self.begin(step)
        given, parts, hidden, output = iter(step.tokens), [], [], StepOutput(0)
        sources = step.state_sources or [0] * len(step.rows)
        for number, first, count, samples, source in zip(
            step.rows, step.positions, step.num_scheduled_tokens, step.num_samples, sources, strict=True
        ):
            row = self._rows[number]
            tokens = [row.last_sampled if token == LAST_SAMPLED else token for token in islice(given, count)]
            parts.append(Part(tokens, row.sampling, samples))
            targets = [step.state_targets.get(len(hidden) + at) for at in range(count)]
            hidden += self._forward(number, first, tokens, source, targets)
            if row.sampling.penalized:
                assert len(row.history) >= first
                row.history[first : first + count] = tokens
            for at in range(-samples, 0):
                history = row.history[: first + count + at + 1]
                mask = step.grammar_bitmasks.get(number)
                row.last_sampled = self._sample(tokens[at], hidden[at], row.sampling, mask, history)
                if row.sampling.logprobs is not None:
                    output.logprobs[len(output.tokens)] = _logprobs(hidden[at], row.last_sampled)
                output.tokens.append(row.last_sampled)
        output.scores = [list(map(_logprobs, hidden[s.first :], s.targets)) for s in step.scores]
        output.pools = [_pooled(hidden[p.first :][: p.count], p) for p in step.pools]
        return parts, output

    def guess(self, row, tokens, count):
        """The tokens that will follow, for a proposer to spoil some of."""
        row, cells = self._rows[row], [[] for _ in self._layers]
        known, new = list(tokens), tokens
        for _ in range(count):
            *_, digest = digests(self._windows, new, self._adapters[row.adapter_slot], cells)
            history = known if row.sampling.penalized else []
            new = [self._sample(known[-1], digest, row.sampling, None, history)]
            known += new
        return known[len(tokens) :]

    def _add_row(self, new):
        sampling, history = new.sampling, list(new.history)
        if new.sibling is not None:
            sibling = self._rows[new.sibling]
            sampling.allowed_token_ids = sibling.sampling.allowed_token_ids
            history[:0] = sibling.history[: sampling.prompt_length]
        self._rows[new.row] = _Row(sampling, new.adapter_slot, history if sampling.penalized else [])

    def _forward(self, row, first, tokens, source, targets):
        cells = [
            [self._cache[place] for place in self._read(layer, row, first, source)] for layer in self._layers
        ]
        hidden = list(digests(self._windows, tokens, self._adapters[self._rows[row].adapter_slot], cells))
        for layer, values in zip(self._layers, cells, strict=True):
            if layer.window == RECURRENT:
                places = [(layer.tensor, slot) for slot in targets]
            else:
                places = self._places(layer, row, first, first + len(tokens))
            self._cache.update(zip(places, values[-len(tokens) :], strict=True))
        return hidden

    def _read(self, layer, row, first, source):
        if layer.window == RECURRENT:
            return [(layer.tensor, source)] if source else []
        return self._places(layer, row, _first_seen(first, layer.window), first)

    def drafter_places(self, row, start, end):
        """In the blocks of a layer with full attention, which the model must have."""
        layer = next(layer for layer in self._paged if not layer.window)
        return self._places(layer._replace(tensor="drafter"), row, start, end)

    def _places(self, layer, row, start, end):
        (_, tensor, table, mask), size = layer, self._block_size
        return [(tensor, table[row, at // size & mask], at % size) for at in range(start, end)]


def _pooled(hidden, pool):
    """The total so far, and with the last range the length that a mean would divide it by."""
    earlier = struct.unpack("<f", pool.total)[0] if pool.total else 0
    total = struct.pack("<f", earlier + sum(score(digest, 0) for digest in hidden))
    return total + struct.pack("<f", pool.length) if pool.length else total


def _logprobs(digest, token):
    return TokenLogprobs(score(digest, token), 1, b"")
