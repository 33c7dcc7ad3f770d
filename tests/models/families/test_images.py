"""Every vision family against transformers, with several images in a prompt.

By default the slower tests take only some models. With `-m ""` they take all.
"""

import copy
import functools
import os
import signal
from pathlib import Path

import peft
import pytest
import torch
from PIL import Image

from bulkhead import Engine, SamplingParams
from bulkhead.errors import Unsupported
from tests.checkpoints import TOKENIZER_SIZE, train_at_random
from tests.engine.workloads import Listener
from tests.kernels.cuda.processes import triton_processes
from tests.models.families import MODELS
from tests.models.ranks import LORA, definition
from tests.models.seeing import MEAN, STD, SeeingRanks, random_tiles, see_on_cuda
from tests.sampled import on_one_rank_and_two, sample
from tests.worker.image_steps import on_the_simulated_gpu
from tests.worker.self_check import made_up_rank
from tests.worker.self_check.test_verdict import turned_off

SEEING = [name for name, model in MODELS.items() if model.tiles]
# Each of the others differs from one of these only in its text model or its name.
EVERY_TOWER = [name for name in SEEING if name not in ("idefics3", "qwen3_vl_moe", "qwen3_5_moe")]


def by_default(*names):
    return pytest.mark.parametrize("name", sample(SEEING, names))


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


@pytest.mark.parametrize("run", on_one_rank_and_two(SEEING, EVERY_TOWER, ["qwen3_vl"]), ids=str)
def test_cuda_logits(written, pool, run):
    name, ranks = run
    folder, reference, tiles = written(name)
    assert_sees(name, reference, tiles[1:], *pool.submit(see_on_cuda, folder, ranks, tiles[1:]).result())


def assert_greedy(name, reference, tiles, prompt, sampled):
    """`sampled` has each new token with its logprob."""
    tokens, logprobs = zip(*sampled, strict=True)
    logits = expected_logits(name, reference, [*prompt, *tokens[:-1]], tiles)[len(prompt) - 1 :]
    assert list(tokens) == logits[:, :TOKENIZER_SIZE].argmax(-1).tolist()
    assert logprobs == pytest.approx(logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=1e-3)


def test_cuda_graphs_go_on_from_an_eager_step_with_an_image_and_the_host_never_waits(written, pool):
    folder, reference, tiles = written("qwen3_vl")
    prompt, graphs, sampled = pool.submit(on_the_simulated_gpu, folder, tiles[2]).result()
    assert graphs == [None, "mixed", "mixed"]
    assert_greedy("qwen3_vl", reference, tiles[2:], prompt, sampled)


@by_default("gemma4-vision-edge")
def test_a_gpu_rank_with_sound_kernels_passes_its_self_check(written, name):
    _, loaded = made_up_rank.load(written(name)[0], dtype="bfloat16", max_model_len=64)
    assert loaded.tower and turned_off(loaded) == []


def for_engine(folder, reference, tiles):
    """Three tiles with the same number of tokens, since Gemma 4 scales every picture to one number."""
    first = tiles[0]
    return folder, reference, [first, first.transpose(1, 0, 2).copy(), first[::-1].copy()]


def engine_for(name, folder, **settings):
    processor = MODELS[name].processor | {"image_mean": MEAN, "image_std": STD}
    return Engine(folder, dtype="float32", mm_processor_kwargs=processor, **settings)


def ask(engine, prompt, tiles, on_first_token=lambda: None, **rules):
    def listen(output):
        if not listener.items:
            on_first_token()
        listener(output)

    listener, images = Listener(), {"image": list(map(Image.fromarray, tiles))}
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=0, **rules)
    engine.submit({"prompt_token_ids": prompt, "multi_modal_data": images}, params, listen)
    return listener


def sampled_by(listener):
    (sample,) = listener.wait().outputs
    return [(token, at[token].logprob) for token, at in zip(sample.token_ids, sample.logprobs, strict=True)]


@by_default("qwen3_vl", "qwen3_5", "gemma4-vision")
def test_two_stages_in_chunks_through_a_killed_rank_and_a_prefix_hit(written, name):
    folder, reference, tiles = for_engine(*written(name))
    prompt, _ = SeeingRanks(folder).prompt(tiles)
    with engine_for(name, folder, pipeline_parallel_size=2, max_num_batched_tokens=17) as engine:
        victim = engine.stats().active_pids[0]
        first = sampled_by(ask(engine, prompt, tiles, lambda: os.kill(victim, signal.SIGKILL)))
        assert sum(engine.stats().restarts.values()) == 1
        # The new ranks have no tiles. One request goes on from within the prompt, and the other has no hit.
        again, shifted = ask(engine, prompt, tiles), ask(engine, [9, *prompt], tiles)
        assert sampled_by(again) == first
        assert_greedy(name, reference, tiles, [9, *prompt], sampled_by(shifted))
        assert engine.stats().prefix_hit_tokens
    assert_greedy(name, reference, tiles, prompt, first)


@by_default("smolvlm")
def test_an_adapter_beside_the_base_model_on_two_ranks(written, name, tmp_path):
    folder, reference, tiles = for_engine(*written(name))
    config = peft.LoraConfig(r=4, target_modules=list(definition(folder).sizes.adapter_targets))
    tuned = train_at_random(peft.get_peft_model(copy.deepcopy(reference), config), tmp_path, seed=1)
    prompt, _ = SeeingRanks(folder).prompt(tiles)
    with engine_for(name, folder, tensor_parallel_size=2, standby=False, **LORA) as engine:
        engine.add_lora("tuned", tmp_path)
        with_adapter, without = ask(engine, prompt, tiles, lora_name="tuned"), ask(engine, prompt, tiles)
        assert_greedy(name, tuned, tiles, prompt, sampled_by(with_adapter))
        assert_greedy(name, reference, tiles, prompt, sampled_by(without))


def test_a_model_that_fits_only_without_its_tower_serves_text(written, caplog):
    folder, _, tiles = written("qwen3_vl")
    worker = f"{Path(__file__).parents[2]}/worker/cramped_worker.py:CrampedWorker"
    with Engine(folder, worker_cls=worker) as engine:
        assert "does not load with its vision tower: too little memory" in caplog.text
        assert engine.stats().standby_pids
        (output,) = engine.generate([[1, 2]], SamplingParams(max_tokens=3, ignore_eos=True), progress=False)
        assert len(output.outputs[0].token_ids) == 3
        with pytest.raises(Unsupported, match="takes only text"):
            engine.generate([{"prompt": "a", "multi_modal_data": {"image": Image.fromarray(tiles[0])}}])
