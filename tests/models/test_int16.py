"""The CPU's default arithmetic. families/test_against_transformers.py runs the newer families in it."""

import math

import pytest
import torch

from tests.checkpoints import reference_model, write_checkpoint
from tests.models.editing import edit_weights
from tests.models.ranks import Ranks, cpu_kernels, median_error, model_loader, prompts, zeros
from tests.models.variants import VARIANTS

pytestmark = pytest.mark.skipif(not cpu_kernels().int16_is_faster, reason="this processor has no AVX2")


@pytest.mark.parametrize(("ranks", "model_impl"), [(1, "auto"), (2, "auto"), (1, "transformers")])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_it_moves_logits_less_than_float16_would(tmp_path, family, ranks, model_impl):
    folder, (prompt,) = write_checkpoint(tmp_path, family), prompts(40)
    reference, ids = reference_model(folder), torch.tensor([prompt])
    with torch.no_grad():
        exact, halved = reference(ids).logits[0], reference.half()(ids).logits[0]

    def error(**settings):
        (logits,) = Ranks(folder, ranks, model_impl=model_impl, **settings).step([prompt])
        return (logits - exact).norm() / (halved - exact).norm()

    assert error(dtype="auto") < 0.8
    if model_impl == "auto":
        # With a float32 KV cache, which shows the products' own share.
        assert error(quantization="int16") < 0.5


@pytest.mark.parametrize("name", {family: name for name, (family, _) in VARIANTS.items()}.values())
def test_each_older_family_stays_near(variant, name):
    (prompt,) = prompts(40)
    (logits,) = Ranks(variant(name), dtype="auto").step([prompt])
    assert median_error(reference_model(variant(name)), prompt, logits) < 0.003


@pytest.mark.parametrize(("model_impl", "tied"), [("auto", False), ("auto", True), ("transformers", True)])
def test_only_routers_and_an_embedding_of_its_own_stay_as_stored(tmp_path, monkeypatch, model_impl, tied):
    folder, specs = write_checkpoint(tmp_path, "mixtral", tie_word_embeddings=tied), []
    loader = model_loader(folder, dtype="auto", model_impl=model_impl)
    matrix = cpu_kernels().matrix
    monkeypatch.setattr(cpu_kernels(), "matrix", lambda spec, at: specs.append(spec) or matrix(spec, at))
    loader.lay_out(zeros)
    stored = [spec.outputs for spec in specs if spec.encoding != "int16"]
    assert set(stored) <= {5, 301} and stored.count(301) == (not tied)
    assert stored.count(5) == 2 or model_impl == "transformers"
    assert {(301, 1), (72, 5)} <= {(spec.outputs, spec.stack) for spec in specs if spec.encoding == "int16"}


def test_a_checkpoints_own_quantization_and_the_setting_come_first(quantized, tiny_llama):
    def encodings(folder, **settings):
        weights = model_loader(folder, dtype="auto", **settings).lay_out(zeros)
        gemms = (weights.blocks[0].attention.qkv.gemms[0], weights.head.gemm)
        return [gemm.matrix.spec.encoding for gemm in gemms]

    assert encodings(quantized("gptq-act-order")[0]) == ["int4", "int16"]
    assert encodings(tiny_llama, quantization="fp8") == ["fp8", "fp8"]


@pytest.mark.parametrize("weight", [math.nan, math.inf, 1e30])
def test_an_odd_weight_in_the_head_changes_only_its_own_logit(copy_of, weight):
    def spoiled(tensors):
        tensors["lm_head.weight"][7, 3] = weight
        return tensors

    folder = edit_weights(copy_of("llama"), spoiled)
    exact, default = (Ranks(folder, dtype=dtype).step(prompts(9))[0] for dtype in ("float32", "auto"))
    assert torch.equal(exact.isfinite(), default.isfinite())
    assert (((default - exact).abs() < 0.05 + 0.05 * exact.abs()) == exact.isfinite()).all()
