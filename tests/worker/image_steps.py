"""A rank's commands for one prompt with images. The interpreter's process imports this."""

from unittest.mock import patch

import torch

from bulkhead.ipc.messages import LAST_SAMPLED, NewSequence, Sampling, Step
from bulkhead.ipc.vision import EncodeTile, ImageSpan, Tile, rope_shift
from bulkhead.worker import loading
from bulkhead.worker.devices.cuda import CudaDevice
from bulkhead.worker.self_check.verdict import SelfCheck
from tests.models.seeing import MEAN, STD
from tests.worker.self_check.made_up_rank import load


def as_tile(pixels):
    return Tile(*pixels.shape[:2], pixels.tobytes(), mean=MEAN, std=STD)


def on_the_simulated_gpu(folder, pixels):
    """A prompt and two decode steps: the prompt, each step's graph, and its token and logprob."""
    # Each pass takes the interpreter a second, so the load makes only those that capture one graph.
    with (
        patch.object(SelfCheck, "check_kernels", lambda *_: None),
        patch.object(loading, "wrong_graphs", lambda *_: {}),
        patch.object(loading.RankLoader, "_batches", lambda *_: []),
        patch.object(loading.RankLoader, "_time", lambda *_: []),
        patch.object(loading.RankLoader, "_profile_run", lambda *_: None),
        patch.object(CudaDevice, "warm_up_tiles", lambda *_: [1]),
        patch.object(CudaDevice, "graph_sizes", lambda *_: []),
    ):
        rank, _ = load(folder, None, device="cuda", dtype="float32", max_num_batched_tokens=16)
    spec = rank.runner.tiles.spec
    rows, columns = (side // spec.token_size for side in pixels.shape[:2])
    prompt = [5, 6, *[spec.image_token_id] * (rows * columns), 7]
    new = [NewSequence(0, Sampling(0, len(prompt), temperature=0.0, logprobs=0))]
    steps = [Step([0], [0], [len(prompt)], [1], prompt, new, [(0, 0, [1])])]
    steps[0].image_spans = [ImageSpan(2, rows * columns, 9, 0, rows, columns)]
    for position in (len(prompt), len(prompt) + 1):
        steps.append(Step([0], [position], [1], [1], [LAST_SAMPLED], rope_shifts=[rope_shift(rows, columns)]))

    torch.cuda.set_sync_debug_mode("error")
    rank.encode_tile(EncodeTile(9, 0, 1, as_tile(pixels)))
    rank.encode_tile(EncodeTile(9, 1, spec.blocks))
    answers = list(map(rank.step, steps))
    torch.cuda.set_sync_debug_mode("default")
    rank.device.synchronize()
    sampled = [(output.tokens[0], output.logprobs[0].logprob) for output in (answer() for answer in answers)]
    return prompt, list(map(rank.runner.graph_for, steps)), sampled
