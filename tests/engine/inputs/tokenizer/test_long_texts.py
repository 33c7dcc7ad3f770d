"""A text that is far too long is never tokenized in full, and what is kept of it has the same tokens."""

import random
from contextlib import closing

import pytest

from bulkhead import SamplingParams, limits
from bulkhead.engine.inputs.pooled_inputs import prepare_pooled
from bulkhead.errors import InvalidArgument
from bulkhead.ipc.pooling import PoolingSpec
from bulkhead.prompts import Chat
from tests.vocabularies import open_preprocessor, prepare, random_text, write_byte_level, write_sentencepiece

LENGTH = 131_072
TEMPLATE = "{{ messages[0].content }}"
# As in real vocabularies, one token is so long that a text's length alone rules nothing out.
LONG = {"added_tokens_decoder": {"400": {"content": "-" * 80}}, "chat_template": TEMPLATE}
_DRAWS = random.Random(0)
TEXTS = {
    "words": "".join(random_text(_DRAWS) for _ in range(12_000)),
    "no spaces": "".join(random_text(_DRAWS) for _ in range(14_000)).replace(" ", ""),
    "one run": "l" * 400_001,
    "blanks": "the fox" + " " * 200_001 + "dog " * 9000,
}


@pytest.fixture(scope="module", params=[write_byte_level, write_sentencepiece])
def model(request, tmp_path_factory):
    preprocessor, tokenizer = open_preprocessor(
        request.param(tmp_path_factory.mktemp("model"), **LONG), LENGTH
    )
    assert tokenizer.longest_token == 80
    with closing(preprocessor):
        yield preprocessor, tokenizer


@pytest.fixture
def tokenized(model, monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, encode_each = [], model[1].encode_each

    def counting(texts, add_special_tokens):
        lengths.extend(map(len, texts))
        return encode_each(texts, add_special_tokens)

    monkeypatch.setattr(model[1], "encode_each", counting)
    return lengths


HUGE = "the quick brown fox " * 395_000


@pytest.mark.parametrize("prompt", [HUGE, Chat([{"role": "user", "content": HUGE}])], ids=["text", "chat"])
def test_8_mb_are_refused_or_truncated_after_a_look_at_a_small_part(model, tokenized, prompt):
    with pytest.raises(InvalidArgument, match="over 131,071 tokens and this model takes 131,072"):
        prepare(model[0], prompt, SamplingParams())
    assert sum(tokenized) < len(HUGE) / 8 and max(tokenized) <= 32_768
    tokenized.clear()
    assert len(prepare(model[0], prompt, SamplingParams(truncate_prompt_tokens=1000)).prompt_ids) == 1000
    assert sum(tokenized) < len(HUGE) / 50


def test_nor_does_an_embedding_tokenize_it_all(model, tokenized, monkeypatch):
    with pytest.raises(InvalidArgument, match="over 131,072 tokens"):
        prepare_pooled(model[0], HUGE)
    monkeypatch.setattr(model[0], "pooling", PoolingSpec(max_tokens=32_768))
    assert len(prepare_pooled(model[0], HUGE).prompt_ids) == 32_768
    assert sum(tokenized) < len(HUGE) / 4


@pytest.mark.parametrize("kind", TEXTS)
def test_what_is_kept_has_the_tokens_of_the_whole_text(model, monkeypatch, kind):
    (preprocessor, tokenizer), text = model, TEXTS[kind]
    whole, start = tokenizer.encode(text), tokenizer.start_tokens
    for keep in (5, 30_000):
        kept = prepare(preprocessor, text, SamplingParams(truncate_prompt_tokens=keep)).prompt_ids
        assert kept == whole[:start] + whole[start - keep :]
    monkeypatch.setattr(preprocessor, "pooling", PoolingSpec(max_tokens=20_000))
    assert prepare_pooled(preprocessor, text).prompt_ids == whole[:20_000]
    monkeypatch.setattr(tokenizer, "truncates_left", True)
    assert prepare_pooled(preprocessor, text).prompt_ids == whole[:start] + whole[start - 20_000 :]


def test_a_long_text_that_just_fits_is_served(model):
    preprocessor, tokenizer = model
    text = tokenizer.decode(tokenizer.encode(HUGE[:900_000], False)[: LENGTH - 1 - tokenizer.start_tokens])
    assert len(prepare(preprocessor, text, SamplingParams()).prompt_ids) == LENGTH - 1


def test_few_tokens_that_stand_for_megabytes_are_refused_by_a_stated_limit(model, tokenized):
    most = limits.TEXT_CHARS_PER_TOKEN * LENGTH
    with pytest.raises(InvalidArgument, match=f"over {most:,} characters"):
        prepare(model[0], "-" * 8_000_000, SamplingParams())
    assert sum(tokenized) <= most
