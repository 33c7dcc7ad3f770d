"""Every family against transformers: on both kernel sets, on one rank and two, and in an engine.

By default the slower tests run the models that `MAIN` names, which together have every kind of layer. With
`-m ""` they run all.
"""

import copy
import functools
import json
import os
import re
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file

from bulkhead import Engine, SamplingParams
from bulkhead.models.families import FAMILIES
from bulkhead.models.layers.base import Layer
from bulkhead_kernels.reference import ReferenceKernels
from tests import checkpoints
from tests.checkpoints import TOKENIZER_SIZE, train_at_random
from tests.engine.workloads import Listener
from tests.kernels.cuda.processes import triton_processes
from tests.models import interpreted
from tests.models.families import MAIN, MODELS
from tests.models.ranks import (
    LORA,
    Ranks,
    assert_follows,
    assert_matches,
    definition,
    describe,
    median_error,
    prompts,
)
from tests.pooling.checkpoints import ENCODERS
from tests.sampled import on_one_rank_and_two, sample
from tests.worker.self_check import made_up_rank
from tests.worker.self_check.test_verdict import turned_off

SAMPLE = sample(MODELS, MAIN)
# Those with a cache, a state or a kernel that their ranks split in a way of its own.
SPLIT = ["minimax_m2", "gemma4-edge", "qwen3_5_moe", "nemotron_h-latent-experts", "glm_moe_dsa"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a model's folder and transformers' model, which tests share and must not change."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, MODELS[name].write(folder)

    return write


@pytest.fixture(scope="module")
def adapted(written, tmp_path_factory):
    """Gives the folder of an adapter for all that a model's adapters may change, and PEFT's model."""

    @functools.cache
    def train(name):
        (model_folder, reference), folder = written(name), tmp_path_factory.mktemp("adapter")
        targets = MODELS[name].lora_targets or list(definition(model_folder).sizes.adapter_targets)
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets)
        return folder, train_at_random(peft.get_peft_model(copy.deepcopy(reference), config), folder, seed=1)

    return train


@pytest.fixture(scope="module")
def pool():
    with triton_processes(1, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning") as pool:
        yield pool


def test_every_family_has_a_model(written):
    types = {json.loads((written(name)[0] / "config.json").read_text())["model_type"] for name in MODELS}
    # test_families.py has the older ones, and tests/pooling the encoders.
    assert set(FAMILIES) - types <= {*checkpoints.FAMILIES, *ENCODERS}


def test_the_main_models_have_every_kind_of_layer(written):
    def kinds(names):
        return {type(layer) for name in names for layer in describe(written(name)[0]).find(Layer)}

    # Gemma 3's text model is one of the older ones, and is here only for its tower.
    assert kinds(MAIN) == kinds(set(MODELS) - {"gemma3-vision"})


@pytest.mark.parametrize("name", MODELS)
def test_no_tensor_keeps_the_zeros_or_ones_that_would_hide_a_mistake(written, name):
    folder = written(name)[0]
    unused = re.compile(describe(folder).unused)
    tensors = load_file(folder / "model.safetensors").items()
    assert not [key for key, it in tensors if not unused.fullmatch(key) and (it == it.round()).all()]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_cpu_logits_and_greedy_tokens(written, name, ranks):
    folder, reference = written(name)
    assert_matches(Ranks(folder, ranks), reference)


@pytest.mark.parametrize("name", MODELS)
def test_no_key_is_left_unread(written, name):
    assert describe(written(name)[0]).notes == ()


@pytest.mark.parametrize("name", MODELS)
def test_the_default_stays_near_and_its_bits_do_not_depend_on_chunks_or_on_the_batch(written, name):
    (folder, reference), asked = written(name), prompts(37, 21)
    ranks = Ranks(folder, dtype="auto")
    _, (alone,) = ranks.greedy(asked[:1], 3, first_chunk=0)
    sequences, logits = ranks.greedy(asked[::-1], 3, first_chunk=18)
    assert torch.equal(alone, logits[1])
    # Another expert for one of the first tokens changes all of a sequence.
    assert any(
        median_error(reference, each[:-1], got) < 0.003 for each, got in zip(sequences, logits, strict=True)
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_adapter_beside_the_base_model_on_two_ranks(written, adapted, name):
    (folder, reference), (adapter, tuned) = written(name), adapted(name)
    ranks, asked = Ranks(folder, 2, **LORA), prompts(19, 5)
    ranks.load_adapter(1, adapter)
    for model, *case in zip((tuned, reference), asked, *ranks.greedy(asked, 3, [1, -1]), strict=True):
        assert_follows(model, *case)


@pytest.mark.parametrize("run", on_one_rank_and_two(MODELS, MAIN, SPLIT), ids=str)
def test_cuda_logits_and_greedy_tokens(written, pool, run):
    name, ranks = run
    folder, reference = written(name)
    asked, first_chunk = prompts(35), 18 if ranks == 1 else 0
    (sequence,), (logits,) = pool.submit(
        interpreted.run, folder, ranks, asked, first_chunk=first_chunk
    ).result()
    assert_follows(reference, asked[0], sequence, torch.from_numpy(logits))


@pytest.mark.parametrize("name", SAMPLE)
def test_16_bit_buffers_as_on_a_gpu_stay_near_on_two_ranks(written, name):
    (folder, reference), asked = written(name), prompts(30)
    (logits,) = Ranks(folder, 2, ReferenceKernels(torch.float16), dtype="float16").step(asked)
    assert median_error(reference, asked[0], logits) < 0.01


@pytest.mark.parametrize("name", SAMPLE)
def test_a_gpu_rank_with_sound_kernels_passes_its_self_check_in_fp8(written, name):
    settings = {"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8", "enable_lora": True}
    assert turned_off(made_up_rank.load(written(name)[0], **settings)[1]) == []


@pytest.mark.parametrize("name", sample(MODELS, [*SPLIT, "lfm2", "llama4", "gpt_oss"]))
def test_an_adapter_on_two_stages_through_a_killed_rank_and_a_prefix_hit(
    written, adapted, name, monkeypatch, capfd
):
    (folder, _), (adapter, reference), (prompt,) = written(name), adapted(name), prompts(70)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    params = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True, lora_name="tuned")
    settings = {"pipeline_parallel_size": 2, "max_num_batched_tokens": 24, "dtype": "float32"}
    with Engine(folder, **settings, **LORA) as engine:
        engine.add_lora("tuned", adapter)
        victim = engine.stats().active_pids[0]

        def kill_at_the_first_token(output):
            if not listener.items:
                os.kill(victim, signal.SIGKILL)
            listener(output)

        listener = Listener()
        engine.submit(prompt, params, kill_at_the_first_token)
        tokens = listener.wait().outputs[0].token_ids
        assert sum(engine.stats().restarts.values()) == 1
        (again,) = engine.generate([prompt], params, progress=False)
        assert again.outputs[0].token_ids == tokens
        assert engine.stats().prefix_hit_tokens
    imports = capfd.readouterr().err
    # Arithmetic on the meta device imports torch's compiler, which costs each rank seconds.
    assert "torch.nn" in imports and "torch._dynamo" not in imports
    with torch.no_grad():
        logits = reference(input_ids=torch.tensor([prompt + tokens[:-1]])).logits
    assert tokens == logits[0, len(prompt) - 1 :, :TOKENIZER_SIZE].argmax(-1).tolist()
