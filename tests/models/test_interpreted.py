"""The models again, on the CUDA kernels under Triton's interpreter."""

import pytest
import torch

from tests.checkpoints import reference_model, write_adapter
from tests.kernels.cuda.processes import selected, triton_processes
from tests.models import interpreted
from tests.models.quantized import FORMATS
from tests.models.ranks import assert_follows, prompts
from tests.models.test_kv_scales import assert_rounded_alike, with_scales
from tests.sampled import on_one_rank_and_two

# Of each family, the variant that uses the most.
FAMILIES = [
    *("llama-llama3", "gpt2", "mistral", "qwen2-yarn-window", "qwen3-yarn-tuned", "gemma2", "gemma3-linear"),
    *("phi3-partial-window", "opt", "opt-350m-layout", "mixtral-window", "qwen3_moe-partly-dense"),
    "ministral",
]
RUNS = on_one_rank_and_two(FAMILIES, FAMILIES, ["llama-llama3", "mixtral-window"])
RUNS += [("awq-mixture", 1), ("gptq-act-order", 2), ("fp8-blocks", 1), ("compressed-w8a8", 1)]
RUNS += [("mxfp4-gpt-oss", 1), ("modelopt-nvfp4-mixture", 1)]
PROMPTS = prompts(35)


@pytest.fixture(scope="module")
def pool():
    with triton_processes(2, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning") as pool:
        yield pool


@pytest.fixture(scope="module")
def started(pool, request, variant, quantized):
    def start(name, ranks):
        folder, plain = quantized(name) if name in FORMATS else (variant(name), variant(name))
        return plain, pool.submit(interpreted.run, folder, ranks, PROMPTS)

    return {run: start(*run) for run in selected(request, "run")}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run[0]}-{run[1]}")
def test_cuda_kernels_give_the_logits_and_tokens_of_transformers(started, run):
    plain, work = started[run]
    (sequence,), (logits,) = work.result()
    assert_follows(reference_model(plain), PROMPTS[0], sequence, torch.from_numpy(logits))


def test_cuda_kernels_scale_and_round_an_fp8_cache(pool, variant, copy_of):
    work = pool.submit(interpreted.run, with_scales(copy_of("llama")), 1, PROMPTS, kv_cache_dtype="fp8")
    (sequence,), (logits,) = work.result()
    assert_rounded_alike(variant("llama"), sequence, torch.from_numpy(logits))


def test_cuda_kernels_match_peft_with_adapters_beside_the_base_model_on_two_ranks(pool, variant, tmp_path):
    folder, asked = variant("gpt2"), prompts(9, 3, 5)
    adapters = [write_adapter(tmp_path / str(rank), folder, rank, rank) for rank in (3, 9)]
    sequences, logits = pool.submit(interpreted.run, folder, 2, asked, adapters, [1, -1, 0]).result()
    for adapter, *case, found in zip((adapters[1], None, adapters[0]), asked, sequences, logits, strict=True):
        assert_follows(reference_model(folder, adapter), *case, torch.from_numpy(found))
