import numpy as np
import pytest

from bulkhead import SamplingParams, limits
from bulkhead.engine.inputs.packed_prompts import pack
from bulkhead.engine.inputs.pooled_inputs import prepare_pooled
from bulkhead.engine.inputs.preprocessor import InputPreprocessor
from bulkhead.errors import InvalidArgument, Unsupported
from bulkhead.settings import Settings
from tests.vocabularies import open_preprocessor, prepare, write_byte_level, write_json, write_sentencepiece

PLAIN = SamplingParams()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_preprocessor(write_byte_level(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (b"caf\xe9", "UTF-8 at byte 3"),
        ("a\ud800", "surrogate"),
        ([5, -1], "token id -1"),
        ([10**6], "token id 1000000"),
        ([10**5000], "a huge number"),
        ([1.0], "whole numbers"),
        ([True], "whole numbers"),
        (["secret"], "whole numbers, not str$"),
        ([[1]], "whole numbers"),
        (np.zeros((2, 2), int), "must be a string"),
        (None, "must be a string"),
        ({1}, "must be a string"),
        ([1] * 64, "has 64 tokens and this model takes 64.*truncate_prompt_tokens"),
        ("!" * 65, "has 65 tokens"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else type(value).__name__,
)
def test_a_bad_prompt_is_refused_with_its_cause(model, prompt, cause):
    with pytest.raises(InvalidArgument, match=cause):
        prepare(model[0], prompt, PLAIN)


def test_a_prompt_that_cannot_fit_is_refused_without_tokenizing_it(model, monkeypatch):
    preprocessor, tokenizer = model
    monkeypatch.setattr(tokenizer, "encode", None)
    with pytest.raises(InvalidArgument, match=r"has over [\d,]+ tokens"):
        prepare(preprocessor, "a" * 100_000, PLAIN)
    for prompt in ("é" * (limits.MAX_PROMPT_BYTES // 2 + 1), range(limits.MAX_PROMPT_TOKEN_IDS + 1)):
        with pytest.raises(InvalidArgument, match="limit"):
            preprocessor.pack(prompt)[1]


@pytest.mark.parametrize(
    "prompt", ["the fox", "🙂🙂", b"caf\xc3\xa9", (1, 2), np.array([1, 2]), [np.int32(4)]]
)
def test_every_form_of_prompt_gives_plain_ids_and_no_more_than_measured(model, prompt):
    ids = prepare(model[0], prompt, PLAIN).prompt_ids
    assert set(map(type, ids)) == {int}
    assert len(ids) <= model[0].pack(prompt)[1]


@pytest.mark.parametrize(
    ("length", "asked", "given"), [(63, 16, 1), (10, 16, 16), (10, None, 54), (10, 10**12, 54)]
)
def test_max_tokens_is_clipped_to_what_the_length_leaves(model, length, asked, given):
    assert prepare(model[0], [1] * length, SamplingParams(max_tokens=asked)).max_tokens == given


def test_an_embedding_may_use_the_whole_length(model):
    assert len(prepare_pooled(model[0], pack([1] * 64)).prompt_ids) == 64
    with pytest.raises(InvalidArgument, match="65 tokens"):
        prepare_pooled(model[0], pack([1] * 65))


@pytest.mark.parametrize(
    ("keep", "max_tokens", "kept"), [(3, 16, 3), (-1, 16, 48), (-1, None, 63), (-1, 64, 63)]
)
def test_truncation_keeps_the_last_tokens(model, keep, max_tokens, kept):
    params = SamplingParams(truncate_prompt_tokens=keep, max_tokens=max_tokens)
    assert prepare(model[0], range(100), params).prompt_ids == list(range(100 - kept, 100))


def test_a_truncated_text_keeps_its_start_token(tmp_path):
    preprocessor, tokenizer = open_preprocessor(write_sentencepiece(tmp_path))
    text = "the fox " * 5000 + "lazy dog"
    assert prepare(
        preprocessor, text, SamplingParams(truncate_prompt_tokens=3)
    ).prompt_ids == tokenizer.encode("lazy dog")
    assert (
        prepare(preprocessor, text, SamplingParams(truncate_prompt_tokens=1)).prompt_ids
        == tokenizer.encode("dog")[1:]
    )
    assert prepare(preprocessor, "", PLAIN).prompt_ids == [1]


def test_parameters_are_checked_against_the_model(model):
    preprocessor, tokenizer = model
    rows = tokenizer.size + 8
    prepare(
        preprocessor,
        "a",
        SamplingParams(logprobs=20, logit_bias={rows - 1: 1}, allowed_token_ids=[tokenizer.size - 1]),
    )
    wrong = {"logprobs": 21, "prompt_logprobs": 21, "logit_bias": {rows: 1}, "stop_token_ids": [rows]}
    for key, value in (wrong | {"allowed_token_ids": [tokenizer.size]}).items():
        with pytest.raises(InvalidArgument, match=f": {key} "):
            prepare(preprocessor, "a", SamplingParams(**{key: value}))
    with pytest.raises(InvalidArgument, match="only stop tokens"):
        prepare(preprocessor, "a", SamplingParams(allowed_token_ids=[0], min_tokens=1))


def test_end_tokens_are_the_tokenizers_and_those_of_the_generation_config(tmp_path):
    write_json(write_byte_level(tmp_path) / "config.json", {"eos_token_id": 5})
    assert prepare(open_preprocessor(tmp_path)[0], "a", PLAIN).stop_ids == {0, 5}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [6, 7, 10**6]})
    preprocessor = open_preprocessor(tmp_path)[0]
    assert prepare(preprocessor, "a", SamplingParams(stop_token_ids=[9])).stop_ids == {0, 6, 7, 9}
    assert prepare(preprocessor, "a", SamplingParams(stop_token_ids=[9], ignore_eos=True)).stop_ids == {9}
    write_json(tmp_path / "generation_config.json", {"eos_token_id": "</s>"})
    with pytest.raises(InvalidArgument, match=r"eos_token_id in .*generation_config\.json"):
        open_preprocessor(tmp_path)


def test_a_model_with_no_tokenizer_takes_ids_and_nothing_that_needs_text(tmp_path):
    preprocessor = InputPreprocessor(Settings(model="m"), tmp_path, None, 100, 64)
    assert prepare(preprocessor, [1, 2], PLAIN).prompt_ids == [1, 2]
    for prompt, params in [("a", {}), ([1], {"stop": "a"}), ([1], {"bad_words": ["a"]})]:
        with pytest.raises(Unsupported, match="needs a tokenizer"):
            prepare(preprocessor, prompt, SamplingParams(**params))
