import numpy as np
import pytest

from bulkhead.ipc import vision
from bulkhead.ipc.messages import Step
from bulkhead.ipc.progress_board import LAYER
from bulkhead.ipc.vision import MAX_UNFINISHED_TILES, EncodeTile, ImageSpan
from tests.models.families import MODELS
from tests.worker.image_steps import as_tile
from tests.worker.self_check.made_up_rank import PlainHopper, load

BLOCKS, LARGEST = 3, 32


def tile(tokens):
    return as_tile(np.zeros((4, 4 * tokens, 3), np.uint8))


def step_with(key):
    return Step([0], [0], [2], [1], [0, 0], image_spans=[ImageSpan(0, 2, key, 0, 1, 2)])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    MODELS["qwen3_vl"].write(folder := tmp_path_factory.mktemp("qwen3_vl"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vision, "_LEAST_CACHE_TOKENS", 40)
        yield load(folder, PlainHopper, max_model_len=LARGEST)


@pytest.fixture
def rank(loaded):
    loaded[0].encode_tile(EncodeTile(0, 0, BLOCKS, tile(2), free=list(range(10))))
    return loaded[0]


def test_each_block_is_posted_as_progress(rank, monkeypatch):
    posted = []
    monkeypatch.setattr(rank.board, "on_progress", lambda: posted.append(rank.board.cells[LAYER]))
    rank.encode_tile(EncodeTile(1, 0, BLOCKS, tile(2)))
    assert [*posted, rank.board.cells[LAYER]] == [0, 1, 2, 3, 0]


def test_a_step_takes_only_a_tile_that_is_finished_and_not_freed(rank):
    rank.step(step_with(0))
    rank.encode_tile(EncodeTile(1, 0, 1, tile(2), free=[0]))
    for key in (0, 1):
        with pytest.raises(ValueError, match=f"tile {key}, which has not been encoded"):
            rank.step(step_with(key))


def test_no_block_may_be_skipped(rank):
    rank.encode_tile(EncodeTile(1, 0, 1, tile(2)))
    with pytest.raises(ValueError, match="not at block 2"):
        rank.encode_tile(EncodeTile(1, 2, BLOCKS))


def test_the_store_holds_what_the_load_promised_and_no_more(rank, loaded):
    assert loaded[1].tower.cache_tokens == 2 + 2 * LARGEST + 6
    for key, tokens in enumerate((LARGEST, LARGEST, 6), 1):
        rank.encode_tile(EncodeTile(key, 0, BLOCKS, tile(tokens)))
    with pytest.raises(ValueError, match="no room"):
        rank.encode_tile(EncodeTile(4, 0, BLOCKS, tile(1)))
    rank.encode_tile(EncodeTile(4, 0, BLOCKS, tile(6), free=[3]))


def test_only_a_few_tiles_may_be_unfinished(rank):
    for key in range(MAX_UNFINISHED_TILES):
        rank.encode_tile(EncodeTile(key, 0, 1, tile(1)))
    with pytest.raises(ValueError, match="no room"):
        rank.encode_tile(EncodeTile(9, 0, 1, tile(1)))
