"""The inputs and outputs that tell of a prompt's tokens."""

import json

import pytest
import tokenizers

from bulkhead.client import Request
from bulkhead.errors import InvalidArgument
from bulkhead.prompts import Chat


def tokenize(triton, prompt, **options):
    return triton.client.generate(Request(prompt, model="small", tokenize=options))


def test_text_longer_than_the_model_is_tokenized_and_comes_back(triton, deployment):
    reference = tokenizers.Tokenizer.from_file(str(deployment.checkpoint / "tokenizer.json"))
    for text in ("Grüße <|end|> " * 20, ""):
        for special in (False, True):
            answer = tokenize(triton, text, add_special_tokens=special, token_names=True)
            expected = reference.encode(text, add_special_tokens=special)
            assert (answer.token_ids, json.loads(answer.text)) == (expected.ids, expected.tokens)
    assert tokenize(triton, reference.encode("é<|end|>", add_special_tokens=False).ids).text == "é<|end|>"


def test_chat_has_the_tokens_that_a_generation_reads(triton):
    chat = Chat([{"role": "user", "content": "Hi"}])
    answer = triton.generate(chat, returns=["input_token_ids"], max_tokens=300, ignore_eos=True)
    assert tokenize(triton, chat).token_ids == answer.input_token_ids
    assert len(answer.input_token_ids) == answer.num_input_tokens
    assert all(chunk.input_token_ids is None for chunk in answer.chunks[1:])


@pytest.mark.parametrize(
    ("prompt", "words"),
    [([99_999], "outside the vocabulary"), ("a" * (2 << 20), "split it")],
    ids=["id", "size"],
)
def test_wrong_tokenization_is_refused(triton, prompt, words):
    with pytest.raises(InvalidArgument, match=words):
        tokenize(triton, prompt)


def test_only_requests_with_the_same_salt_share_a_prefix(triton):
    def cached(**salt):
        return triton.generate([7] * 70, returns=["num_cached_tokens"], n=2, **salt).num_cached_tokens

    salts = [{}, {"cache_salt": "a"}, {"cache_salt": "none"}]
    assert [cached(**salt) for salt in salts * 2] == [0, 0, 0, 64, 64, 64]


@pytest.mark.parametrize("stream", [False, True])
def test_stop_reason_names_the_string_that_ended_the_sample(triton, stream):
    ask = {"returns": ["stop_reason"], "stream": stream, "structured_outputs": {"choice": ["one two three"]}}
    (stopped,) = triton.generate("a", stop=["three", "wo"], **ask).samples
    (ended,) = triton.generate("a", stop=["four"], **ask).samples
    assert (stopped.text, stopped.stop_reason, ended.stop_reason) == ("one t", "wo", None)
