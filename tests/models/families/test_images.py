"""Every vision family against transformers, with several images in a prompt."""

import functools

import pytest
import torch

from tests.kernels.cuda.processes import triton_processes
from tests.models.families import MODELS
from tests.models.seeing import SeeingRanks, random_tiles, see_on_cuda

SEEING = [name for name, model in MODELS.items() if model.tiles]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, MODELS[name].write(folder), random_tiles(MODELS[name].tiles)

    return write


@torch.no_grad()
def expected_logits(name, reference, tokens, tiles):
    tokens = torch.tensor([tokens])
    return reference(input_ids=tokens, **MODELS[name].image_inputs(reference, tokens, tiles)).logits[0]


def assert_sees(name, reference, tiles, tokens, logits):
    expected = expected_logits(name, reference, tokens, tiles)
    torch.testing.assert_close(torch.as_tensor(logits), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", SEEING)
def test_cpu_logits(written, name, ranks):
    folder, reference, tiles = written(name)
    assert_sees(name, reference, tiles, *SeeingRanks(folder, ranks).see(tiles))


@pytest.fixture(scope="module")
def pool():
    with triton_processes(1, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning") as pool:
        yield pool


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", SEEING)
def test_cuda_logits(written, pool, name, ranks):
    folder, reference, tiles = written(name)
    assert_sees(name, reference, tiles[1:], *pool.submit(see_on_cuda, folder, ranks, tiles[1:]).result())
