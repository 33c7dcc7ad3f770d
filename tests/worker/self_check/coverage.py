"""Takes a rank through Triton's real launch path, and collects the compiler's keys. Nothing is compiled."""

import random
from unittest.mock import patch

from bulkhead.ipc.messages import NewSequence, Sampling, ScoreRange, Step
from bulkhead.ipc.vision import EncodeTile, Tile
from bulkhead.worker import loading
from bulkhead_kernels.checks.known_answers import Checker
from tests.kernels.cuda.absent_gpu import kernels_for, variant_keys
from tests.worker.self_check.made_up_rank import load


def _steps(settings, count):
    """Decodes, drafts and prompts in any mix, with adapters and scores or without."""
    draw, most = random.Random(0), settings.max_num_batched_tokens
    for _ in range(count):
        rows = list(range(int(settings.max_num_seqs ** draw.random() + 0.5)))
        counts = [1] * len(rows)
        for row in draw.choices(rows, k=draw.choice([0, 1, 3])):
            more = int((most - sum(counts) + 1) ** draw.random()) - 1
            counts[row] = min(counts[row] + more, settings.max_model_len or most)
        slots = [-1, 0] if settings.enable_lora and draw.random() < 0.5 else [-1]
        new = [NewSequence(row, Sampling(0, 0), draw.choice(slots)) for row in rows]
        step = Step(rows, [0] * len(rows), counts, [min(n, 3) for n in counts], [0] * sum(counts), new)
        step.scores = [ScoreRange(0, [0] * counts[0], 1)] * draw.choice([0, 0, 1])
        yield step


def _random_tile(spec, seed):
    draw = random.Random(seed)
    rows = int(spec.max_tile_tokens ** (draw.random() / 2))
    columns = int((spec.max_tile_tokens // rows) ** draw.random())
    height, width = (spec.tile_size or side * spec.token_size for side in (rows, columns))
    return EncodeTile(0, 0, spec.blocks, Tile(height, width, bytes(height * width * 3)))


def variants(folder, capability, steps, **settings):
    """Those whose results the check compared, and those that a standby's warm-up and serving launch."""
    checked = set()

    def kernels(dtype):
        made = kernels_for(capability, dtype)
        made.record = lambda work, tokens: work() or (lambda tokens: work())
        sample = made.sample
        made.sample = lambda out, *rest: sample(out.zero_(), *rest)  # No kernel runs, and tokens are indices.
        return made

    def judge(checker, call, probe, least_tolerance):
        with variant_keys() as keys:
            list(probe.errors())
        checked.update(keys)

    with (
        patch.object(Checker, "_judge", judge),
        patch.object(loading, "wrong_graphs", lambda *_: {}),
        variant_keys(),
    ):
        _, loaded = load(folder, kernels, **settings)
    with variant_keys() as served:
        rank, _ = load(folder, kernels, loaded, **settings)
        for number, step in enumerate(_steps(rank.settings, steps)):
            if number == steps // 2:
                rank.runner.disable_graphs("decode", "mixed")
            rank.step(step)
            if tiles := rank.runner.tiles:
                rank.step(tiles.with_scratch_image(step))
                rank.encode_tile(_random_tile(tiles.spec, number))
    return checked, served
