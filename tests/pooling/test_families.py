"""Encoders and classification heads against transformers, on small random checkpoints."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from bulkhead.errors import InvalidArgument, Unsupported
from tests.kernels.cuda.processes import triton_processes
from tests.models.ranks import cpu_kernels, describe, prompts
from tests.pooling.checkpoints import ENCODERS, edit_config, outputs_of, write_classifier, write_model
from tests.pooling.ranks import PoolingRanks, pooled_by_cuda_kernels

# Token 1 is RoBERTa's padding, which takes no position. Token 258 is the decoders', which they pass over.
TEXTS = [*prompts(31, 1, 12), [5, 1, 1, 7, 9, 258]]
BIASES = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
CLASSIFIERS = {
    "bert": ("bert", {"num_labels": 1}),
    "roberta": ("roberta", {"num_labels": 3}),
    "xlm-roberta": ("xlm-roberta", {"num_labels": 1}),
    "modernbert": ("modernbert", {"num_labels": 2}),
    "modernbert-mean": ("modernbert", {"num_labels": 5, "classifier_pooling": "mean", **BIASES}),
    "qwen3": ("qwen3", {"num_labels": 1, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"num_labels": 3}),
}


def second_texts(family):
    return {0: 9, 2: 11} if family in ("bert", "xlm-roberta") else {}


def logits_of(model, family):
    return np.concatenate([each.logits for each in outputs_of(model, TEXTS, second_texts(family))])


def assert_states_match(folder, model, ranks=1, second=None):
    expected = [each.last_hidden_state[0] for each in outputs_of(model.base_model, TEXTS, second)]
    found = PoolingRanks(folder, ranks).states(TEXTS, second)
    torch.testing.assert_close(list(found), expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", ENCODERS)
def test_packed_texts_get_the_states_that_transformers_gives_each_alone(tmp_path, family, ranks):
    model = write_model(tmp_path, family, "AutoModel" if ranks == 1 else "AutoModelForMaskedLM")
    assert_states_match(tmp_path, model, ranks, second_texts(family))
    assert not describe(tmp_path).notes


@pytest.mark.skipif(not cpu_kernels().int16_is_faster, reason="this processor has no AVX2")
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_default_int16_errs_less_than_transformers_in_float16(tmp_path, family):
    def states(model):
        return torch.cat([each.last_hidden_state[0] for each in outputs_of(model, TEXTS)])

    model = write_model(tmp_path, family)
    exact, default = states(model), torch.cat(PoolingRanks(tmp_path, dtype="auto").states(TEXTS))
    assert not torch.equal(default, torch.cat(PoolingRanks(tmp_path, dtype="float32").states(TEXTS)))
    assert (default - exact).norm() < (states(model.half()) - exact).norm() / 2


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_head_gives_transformers_logits_on_one_rank_and_two(tmp_path, name):
    family, config = CLASSIFIERS[name]
    expected = logits_of(write_classifier(tmp_path, family, **config), family)
    for ranks in (1, 2):
        found = PoolingRanks(tmp_path, ranks).pooled(TEXTS, second_texts(family))
        np.testing.assert_allclose(found, expected, 2e-4, 2e-4)


def test_the_cuda_kernels_give_them_on_two_ranks(tmp_path):
    """test_engine.py has ModernBERT on these kernels."""
    model = write_classifier(
        tmp_path, "xlm-roberta", num_labels=1, num_hidden_layers=1, num_attention_heads=2
    )
    with triton_processes(1, TRITON_INTERPRET="1", PYTHONWARNINGS="ignore::RuntimeWarning") as pool:
        found = pool.submit(pooled_by_cuda_kernels, tmp_path, 2, TEXTS, second_texts("xlm-roberta")).result()
    np.testing.assert_allclose(found, logits_of(model, "xlm-roberta"), 2e-4, 2e-4)


def test_a_checkpoint_from_tensorflow_loads_with_gamma_and_beta(tmp_path):
    model = write_model(tmp_path, "bert", "AutoModelForPreTraining")
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    assert "bert.embeddings.LayerNorm.gamma" in tensors
    save_file(
        tensors | {"bert.embeddings.position_ids": torch.arange(64)[None]}, tmp_path / "model.safetensors"
    )
    assert_states_match(tmp_path, model)


def test_modernberts_first_spelling_of_its_layers_and_rope(tmp_path):
    rope = {"full_attention": {"rope_theta": 300.0}, "sliding_attention": {"rope_theta": 20.0}}
    rope = {kind: each | {"rope_type": "default"} for kind, each in rope.items()}
    model = write_model(tmp_path, "modernbert", rope_parameters=rope, global_attn_every_n_layers=2)
    assert_states_match(tmp_path, model)
    older = {"global_rope_theta": 300.0, "local_rope_theta": 20.0, "global_attn_every_n_layers": 2}
    edit_config(tmp_path, rope_parameters=None, layer_types=None, **older)
    assert_states_match(tmp_path, model)


def test_what_an_encoder_cannot_follow_is_refused_by_name(tmp_path):
    write_model(tmp_path, "roberta")
    assert describe(tmp_path).max_model_len == 62
    for key, value in {"position_embedding_type": "relative_key", "is_decoder": True}.items():
        with pytest.raises(Unsupported, match=key):
            describe(tmp_path, hf_overrides={key: value})
    with pytest.raises(Unsupported, match="RobertaForTokenClassification"):
        describe(tmp_path, hf_overrides={"architectures": ["RobertaForTokenClassification"]})
    with pytest.raises(InvalidArgument, match=r"classifier\.dense\.weight is missing"):
        PoolingRanks(tmp_path, hf_overrides={"architectures": ["RobertaForSequenceClassification"]})
