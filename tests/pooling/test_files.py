"""Pooling follows sentence-transformers' files, vLLM's settings, and transformers' way of cutting texts."""

import random
import shutil

import numpy as np
import pytest
import torch
import transformers

from bulkhead import TextPair, hub
from bulkhead.engine.inputs.packed_prompts import pack
from bulkhead.engine.inputs.pooled_inputs import prepare_pooled
from bulkhead.engine.outputs.pooling import finish
from bulkhead.errors import InvalidArgument, NotFound, Unsupported
from bulkhead.ipc.pooling import POOLED, PoolingSpec
from bulkhead.models.config_files import ConfigFiles
from bulkhead.models.parallel import Shard
from bulkhead.models.registry import open_model
from bulkhead.settings import parse_settings
from bulkhead.tasks import PoolingParams, read_pooling_params
from tests.models.ranks import allocations, cpu_kernels
from tests.pooling.checkpoints import (
    RERANKER,
    edit_config,
    outputs_of,
    reference,
    write_classifier,
    write_json,
    write_model,
    write_modules,
)
from tests.pooling.ranks import PoolingRanks
from tests.vocabularies import open_preprocessor, write_sentencepiece

TEXTS = ["A first text", "b", "The last of three texts"]
MEAN = {"pooling_mode": "mean"}


def loader(folder, **settings):
    settings = parse_settings({"model": str(folder), **settings})
    return open_model(ConfigFiles(folder), settings).loader(Shard(0, 1), cpu_kernels())


def tasks(folder, **settings):
    opened = loader(folder, **settings)
    return opened.pooling.tasks(opened.generates, parse_settings({"model": "a/b", **settings}).asked_task)


def answers(folder, texts, task="embed"):
    ranks, (preprocessor, _) = PoolingRanks(folder), open_preprocessor(folder)
    preprocessor.pooling = spec = ranks.loaders[0].pooling
    pooled = ranks.pooled([prepare_pooled(preprocessor, pack(text)).prompt_ids for text in texts])
    return np.array([finish(spec, PoolingParams(task), vector.tobytes()) for vector in pooled])


def with_dense(base, folder, mode="mean", safe=True):
    torch.manual_seed(0)
    modules = reference().sentence_transformer.modules
    later = [modules.Dense(72, 50), modules.Dense(50, 21, False, torch.nn.Identity()), modules.Normalize()]
    model = reference().SentenceTransformer(
        modules=[modules.Transformer(str(base)), modules.Pooling(72, mode), *later]
    )
    model.save(str(folder), create_model_card=False, safe_serialization=safe)
    return model


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder


@pytest.fixture
def llama(tmp_path, tiny_llama):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.mark.parametrize("mode", ["cls", "mean", "max", "lasttoken", "mean_sqrt_len_tokens"])
def test_each_mode_with_dense_modules_gives_sentence_transformers_embeddings(bert, tmp_path, mode):
    model = with_dense(bert, tmp_path, mode, safe=mode != "cls")
    np.testing.assert_allclose(answers(tmp_path, TEXTS), model.encode(TEXTS), atol=2e-5)


def test_an_encoder_with_no_such_files_takes_the_mean_as_sentence_transformers_does(bert):
    np.testing.assert_allclose(
        answers(bert, TEXTS), reference().SentenceTransformer(str(bert)).encode(TEXTS), atol=2e-5
    )


def test_a_standby_lays_out_dense_modules_once_the_files_are_gone(bert, tmp_path):
    with_dense(bert, folder := tmp_path / "model")
    configs, settings = ConfigFiles(folder), parse_settings({"model": str(folder)})
    first = open_model(configs, settings).loader(Shard(0, 1), cpu_kernels())
    expected, manifest = [each.shape for each in allocations(first)], first.manifest()
    shutil.rmtree(folder)
    later = open_model(ConfigFiles(folder, configs.saved), settings).loader(
        Shard(0, 1), cpu_kernels(), manifest
    )
    assert [each.shape for each in allocations(later)] == expected and later.pooling.size == 21


def test_a_decoder_runs_dense_modules_and_generates_without_their_weights(llama, tmp_path):
    model = with_dense(llama, folder := tmp_path / "model", "lasttoken")
    for name in ("model.safetensors", "config.json"):
        shutil.copy(llama / name, folder)
    found = answers(folder, TEXTS[:1])
    np.testing.assert_allclose(
        found,
        model(model.tokenizer(TEXTS[:1], return_tensors="pt").data | {})["sentence_embedding"].detach(),
        atol=2e-5,
    )
    assert tasks(folder) == ("embed", "generate")
    (folder / "3_Dense" / "model.safetensors").unlink()
    assert (
        tasks(folder) == ("generate",)
        and "3_Dense has no model.safetensors" in loader(folder).pooling.refusal
    )
    assert allocations(loader(folder))


@pytest.mark.parametrize(
    ("pooling", "later", "rules", "cause"),
    [
        ({"pooling_mode_weightedmean_tokens": True}, [], {}, "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, [], {}, "'cls' and 'mean'"),
        (MEAN, ["LSTM"], {}, "LSTM"),
        (MEAN, ["Normalize", "Dense"], {}, "in the order"),
        (MEAN, ["Dense"], {}, "2_Dense/config.json"),
        ([], [], {}, "1_Pooling/config.json"),
        (MEAN, [], {"max_seq_length": 0}, "max_seq_length"),
        (MEAN, [], {"do_lower_case": 7}, "do_lower_case"),
    ],
)
def test_files_that_cannot_be_followed_fail_an_encoder_and_leave_a_decoder_its_text(
    bert, llama, tmp_path, pooling, later, rules, cause
):
    encoder = shutil.copytree(bert, tmp_path / "bert")
    for folder in (encoder, llama):
        write_modules(folder, pooling, *later, **rules)
    assert cause in loader(llama).pooling.refusal and tasks(llama) == ("generate",)
    with pytest.raises((InvalidArgument, NotFound, Unsupported), match=cause):
        loader(encoder)


@pytest.mark.parametrize(
    ("flag", "mode"),
    [("cls_token", "cls"), ("mean_tokens", "mean"), ("max_tokens", "max"), ("lasttoken", "lasttoken")],
)
def test_older_files_have_a_flag_for_each_mode(llama, flag, mode):
    write_modules(llama, {"pooling_mode_mean_sqrt_len_tokens": False, f"pooling_mode_{flag}": True})
    assert (loader(llama).pooling.mode, loader(llama).pooling.normalize) == (mode, False)


@pytest.mark.parametrize(
    "named",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        {"sentence_transformers": {"activation_fn": "os.abort"}},
        "saved",
    ],
)
def test_a_score_has_the_activation_that_cross_encoder_gives_it(tmp_path, named):
    write_classifier(tmp_path, "modernbert", num_labels=1)
    if named == "saved":
        reference().CrossEncoder(str(tmp_path), activation_fn=torch.nn.Identity()).save(
            str(tmp_path), create_model_card=False
        )
    else:
        edit_config(tmp_path, **named)
    expected = reference().CrossEncoder(str(tmp_path)).predict([("Which?", text) for text in TEXTS])
    found = answers(tmp_path, [TextPair("Which?", text) for text in TEXTS], "score")
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_classes_have_the_activation_of_transformers_pipeline(tmp_path, problem):
    write_classifier(tmp_path, "roberta", num_labels=3, problem_type=problem)
    [expected] = transformers.pipeline("text-classification", str(tmp_path))(TEXTS[:1], top_k=None)
    [found] = answers(tmp_path, TEXTS[:1], "classify")
    labels = loader(tmp_path).pooling.classifier.labels
    assert dict(zip(labels, found, strict=True)) == pytest.approx(
        {e["label"]: e["score"] for e in expected}, abs=1e-4
    )


def test_task_runner_and_convert_choose_among_what_a_checkpoint_can_do(bert, llama, tmp_path):
    assert (
        tasks(llama)
        == tasks(llama, runner="generate")
        == tasks(llama, task="reward")
        == ("generate", "embed")
    )
    for asked in ({"task": "embedding"}, {"runner": "pooling"}, {"runner": "pooling", "convert": "embed"}):
        assert tasks(llama, **asked) == ("embed", "generate")
    assert "cannot classify; it can generate text and embed" in loader(llama, convert="classify").notes[0]
    with pytest.raises(Unsupported, match="cannot generate text; it can embed"):
        loader(bert, runner="generate")

    write_classifier(reranker := tmp_path / "reranker", "bert", num_labels=1)
    assert tasks(reranker) == tasks(reranker, task="score", runner="pooling") == ("score", "classify")
    assert tasks(reranker, convert="embed") == ("embed",) and allocations(loader(reranker, convert="embed"))
    write_modules(reranker, MEAN)
    assert tasks(reranker) == ("embed",)


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model_scores_by_two_of_its_tokens(tmp_path, tied):
    model = write_model(tmp_path, "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied)
    tokenizer = open_preprocessor(tmp_path)[1]
    [output] = outputs_of(model, [tokenizer.encode("Which? That")])
    logits = output.logits[0, -1, tokenizer.encode("ny")]
    pair, overrides = [TextPair("Which?", " That")], {"architectures": ["Qwen3ForSequenceClassification"]}
    edit_config(tmp_path, **overrides, classifier_from_token=["n", "y"], is_original_qwen3_reranker=True)
    np.testing.assert_allclose(answers(tmp_path, pair, "score")[0], logits.softmax(0)[1:], atol=1e-4)
    edit_config(tmp_path, method="no_post_processing")
    np.testing.assert_allclose(answers(tmp_path, pair, "classify")[0], logits.softmax(0), atol=1e-4)
    edit_config(tmp_path, classifier_from_token=["n", "yes"])
    with pytest.raises(InvalidArgument, match="'yes', which is not a token"):
        PoolingRanks(tmp_path)


def test_pooler_config_wins_over_the_files(bert, tmp_path):
    write_modules(folder := shutil.copytree(bert, tmp_path / "bert"), {"pooling_mode": "weightedmean"})
    asked = {"pooling_type": "LAST", "normalize": "true", "dimensions": 2, "step_tag_id": None}
    spec = loader(folder, override_pooler_config=asked).pooling
    vector = np.array([3, 4, 12], POOLED).tobytes()
    assert spec.mode == "lasttoken" and finish(spec, PoolingParams(), vector) == pytest.approx([0.6, 0.8])
    assert finish(spec, PoolingParams(dimensions=3), vector) == pytest.approx([3 / 13, 4 / 13, 12 / 13])
    for wrong in ({"pooling_type": "ALL"}, {"enable_chunked_processing": True}, {"dimensions": 73}):
        with pytest.raises((InvalidArgument, Unsupported), match=next(iter(wrong))):
            loader(bert, pooler_config=wrong)

    write_classifier(reranker := tmp_path / "reranker", "bert", num_labels=1)
    spec = loader(reranker, pooler_config='{"softmax": false}').pooling
    assert finish(spec, PoolingParams("score"), bytes(4)) == [0]
    assert finish(spec, PoolingParams("score", use_activation=True), bytes(4)) == [0.5]


@pytest.mark.parametrize(
    "wrong",
    [
        *({"dimensions": size} for size in (0, 4, 1.5, True)),
        {"truncate_prompt_tokens": 0},
        {"use_activation": "maybe"},
    ],
)
def test_a_requests_parameters_must_fit_the_model(wrong):
    with pytest.raises(InvalidArgument, match=next(iter(wrong))):
        read_pooling_params(PoolingParams(**wrong), 3)


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.txt"])
def test_texts_and_pairs_are_framed_and_cut_as_transformers_does(tmp_path, vocabulary):
    real = hub.fetch_tokenizer(parse_settings({"model": RERANKER}))
    theirs = transformers.AutoTokenizer.from_pretrained(real)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real / name, tmp_path)
    if vocabulary == "vocab.txt":
        (tmp_path / "tokenizer.json").unlink()
        theirs.backend_tokenizer.model.save(str(tmp_path))
    preprocessor, _ = open_preprocessor(tmp_path, 64)
    preprocessor.pooling = PoolingSpec(always_cuts=True)
    draw, words = random.Random(0), ["the", "Füchse", "東京", "[SEP]", "unaffable", " " * 900, "x" * 200]
    for _ in range(40):
        first, second = (" ".join(draw.choices(words, k=draw.randint(1, 40))) for _ in range(2))
        cut = draw.choice([None, 9, 32])
        params, options = (
            PoolingParams(truncate_prompt_tokens=cut),
            {"truncation": True, "max_length": cut or 64},
        )
        assert prepare_pooled(preprocessor, first, params).prompt_ids == theirs(first, **options).input_ids
        found = prepare_pooled(preprocessor, pack(TextPair(first, second)), params)
        expected = theirs(first, second, **options)
        assert (found.prompt_ids, found.second_text) == (expected.input_ids, expected.token_type_ids.index(1))


@pytest.mark.parametrize(("side", "kept"), [("right", "the fox"), ("left", "lazy dog")])
def test_a_decoders_text_is_lowered_and_cut_only_as_its_files_say(tmp_path, side, kept):
    preprocessor, tokenizer = open_preprocessor(
        write_sentencepiece(tmp_path, add_eos_token=True, truncation_side=side)
    )
    text = "THE fox " * 5000 + "LAZY dog"
    preprocessor.pooling = PoolingSpec(max_tokens=4, lowercase=True)
    assert prepare_pooled(preprocessor, text).prompt_ids == tokenizer.encode(kept)
    for most in (None, 65):
        preprocessor.pooling = PoolingSpec(max_tokens=most)
        with pytest.raises(InvalidArgument, match="this model takes 64"):
            prepare_pooled(preprocessor, text)
    assert len(prepare_pooled(preprocessor, text, PoolingParams(truncate_prompt_tokens=-1)).prompt_ids) == 64


def test_a_module_outside_the_checkpoint_is_never_read(llama):
    write_json(llama / "modules.json", [{"type": "Pooling", "path": "../other"}])
    assert "outside the checkpoint" in loader(llama).pooling.refusal
