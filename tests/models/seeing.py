"""Prompts with images on a model's ranks. The interpreter's process imports it, so it has no transformers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from bulkhead.ipc.messages import Step
from bulkhead.ipc.vision import ImageSpan, rope_shift
from bulkhead.models.protocol import ImageInputs
from bulkhead.worker.tile_store import last_seen, mrope_positions
from tests.models.ranks import Ranks, ints, prompts

MEAN, STD = (0.4, 0.5, 0.6), (0.3, 0.25, 0.2)


def random_tiles(sizes):
    random = np.random.default_rng(0)
    return [random.integers(256, size=(height, width, 3), dtype=np.uint8) for height, width in sizes]


def normalized(tile):
    return (torch.from_numpy(tile) / 255 - torch.tensor(MEAN)) / torch.tensor(STD)


class SeeingRanks(Ranks):
    def encode(self, tiles):
        """Each tile's features. The tiles take turns, a block at a time, as those of two requests may."""
        side = self.sizes.vision.patch_size
        whole = [
            normalized(tile[: len(tile) // side * side, : tile.shape[1] // side * side]) for tile in tiles
        ]

        def run(model):
            encodings = [model.tower.begin(pixels.contiguous()) for pixels in whole]
            for index in range(self.sizes.vision.blocks):
                for encoding in encodings:
                    encoding.run_block(index)
            return torch.cat([encoding.features for encoding in encodings])

        return self.on_each(run).split([rows * columns for rows, columns in map(self.grid, tiles)])

    def grid(self, tile):
        return tuple(side // self.sizes.vision.token_size for side in tile.shape[:2])

    def prompt(self, tiles):
        """Tokens with text around each tile, and each tile's span in them."""
        first, *texts = prompts(3, *[2] * (len(tiles) - 1), 4)
        tokens, spans = first, []
        for key, ((rows, columns), text) in enumerate(zip(map(self.grid, tiles), texts, strict=True)):
            spans.append(ImageSpan(len(tokens), rows * columns, key, 0, rows, columns))
            tokens += [self.sizes.vision.image_token_id] * (rows * columns) + text
        return tokens, spans

    def see(self, tiles, cuts=True):
        """The prompt and its logits. Its last token goes alone. With `cuts`, a step ends in the first tile.

        Another sequence's text goes before it in each step.
        """
        (tokens, spans), features, spec = self.prompt(tiles), self.encode(tiles), self.sizes.vision
        within = spans[0].first + (spans[0].count if spec.bidirectional else spans[0].count // 2)
        self.lengths, logits = [0] * len(self.lengths), []
        for start, end in pairwise([0, *[within] * cuts, len(tokens) - 1, len(tokens)]):
            text, here = [7], []
            for span in spans:
                if own := range(max(span.first, start), min(span.first + span.count, end)):
                    first, offset = len(text) + own.start - start, own.start - span.first
                    here.append(ImageSpan(first, len(own), span.key, offset, span.rows, span.columns))
            shift = sum(rope_shift(s.rows, s.columns) for s in spans if s.first + s.count <= start)
            chunks = [text, tokens[start:end]]
            step = Step([0, 1], self.lengths[:2], list(map(len, chunks)), [0, 0], text + chunks[1])
            step.image_spans, step.rope_shifts = here, [0, shift]
            batch = self._with_images(self.batch(chunks), step, features)
            logits.append(
                self.on_each(lambda model, batch=batch: model.logits(model.forward(batch)))[len(text) :]
            )
        return tokens, torch.cat(logits)

    def _with_images(self, batch, step, features):
        spans = step.image_spans
        positions = torch.from_numpy(mrope_positions(step)) if self.sizes.vision.mrope else None
        if not spans:
            return (
                batch if positions is None else replace(batch, rope_positions=ints(positions[:, 0].tolist()))
            )
        indices = torch.cat([torch.arange(span.first, span.first + span.count) for span in spans])
        rows = torch.cat([features[span.key][span.offset : span.offset + span.count] for span in spans])
        return replace(
            batch, images=ImageInputs(spans, indices, rows, positions, torch.from_numpy(last_seen(step)))
        )


def see_on_cuda(folder, size, tiles):
    from bulkhead_kernels.cuda import CudaKernels

    ranks = SeeingRanks(folder, size, CudaKernels(torch.device("cpu"), torch.float32))
    tokens, logits = ranks.see(tiles, cuts=False)
    return tokens, logits.numpy()
