"""Token ids in and out of the gateway, and sampling defaults."""

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from tests.gateway.helpers import HELLO, standalone_gateway
from tests.gateway.strict import validated
from tests.servers import http_call


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def test_tokenize_and_detokenize_are_those_of_transformers(server, tokenizer):
    text = "Grüße<|end|>"
    ids = tokenizer.encode(text)
    assert server.post("/tokenize", {"model": "llm", "prompt": text, "return_token_strs": True})[1] == {
        "count": len(ids),
        "max_model_len": 65_536,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert server.post("/detokenize", {"model": "llm", "tokens": ids})[1] == {"prompt": tokenizer.decode(ids)}
    chat = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.post("/tokenize", {"model": "llm", "messages": HELLO})[1]["tokens"] == chat


def test_only_model_need_not_be_named(server):
    with standalone_gateway(server.serve.grpc_address, "--model=llm") as (_, address):
        assert http_call(address, "POST", "/detokenize", {"tokens": [64]}) == (200, '{"prompt":"a"}')
    assert server.post("/detokenize", {"tokens": [64]})[0] == 400


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": [1]}, "prompt must be a string"),
        ("/tokenize", {"prompt": "a", "tools": []}, "tools goes with messages"),
        ("/detokenize", {"tokens": [1.5]}, "tokens must be"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_wrong_request_is_400(server, route, body, words):
    status, answer = server.post(route, {"model": "llm"} | body)
    assert status == 400 and words in answer["error"]["message"]


def test_returned_ids_are_the_prompts_and_the_answers_streamed_or_not(server, client, tokenizer):
    extra = {"return_token_ids": True, "ignore_eos": True, "skip_special_tokens": False}
    ask = {"model": "llm", "seed": 1, "max_tokens": 30}
    names = ("prompt_token_ids", "token_ids")
    chat = validated(
        ChatCompletion, server.post("/v1/chat/completions", ask | extra | {"messages": HELLO})[1], *names
    )
    prompt, new = chat.prompt_token_ids, chat.choices[0].token_ids
    assert prompt == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(new) == chat.choices[0].message.content
    (whole,) = validated(
        Completion, server.post("/v1/completions", ask | extra | {"prompt": prompt})[1], *names
    ).choices
    assert (whole.prompt_token_ids, whole.token_ids) == (prompt, new)

    chat_chunks = list(client.chat.completions.create(**ask, messages=HELLO, stream=True, extra_body=extra))
    chunks = list(client.completions.create(**ask, prompt=prompt, stream=True, extra_body=extra))
    assert chat_chunks[0].prompt_token_ids == chunks[0].choices[0].prompt_token_ids == prompt
    for each in (chat_chunks, chunks):
        assert [token for chunk in each for token in chunk.choices[0].token_ids] == new


def test_usage_counts_the_cached_tokens_of_the_same_salt(client):
    def cached(salt, **stream):
        ask = {"model": "llm", "prompt": "q" * 40, "max_tokens": 1, "extra_body": {"cache_salt": salt}}
        answer = client.completions.create(**ask, **stream)
        return (list(answer)[-1] if stream else answer).usage.prompt_tokens_details.cached_tokens

    stream = {"stream": True, "stream_options": {"include_usage": True}}
    assert [cached("ann"), cached("bob"), cached("ann"), cached("bob", **stream)] == [0, 0, 32, 32]


def test_generation_config_gives_defaults_that_a_request_can_change_up_to_the_limit(server):
    """`thinker` has `llm`'s weights. Its file has top_k 1, and its override a max_new_tokens of 200."""

    def tokens(model, route="/v1/completions", **ask):
        ask |= {"model": model, "seed": 1, "ignore_eos": True, "return_token_ids": True}
        ask |= {"messages": HELLO} if "chat" in route else {"prompt": "Hello"}
        return server.post(route, ask)[1]["choices"][0]["token_ids"]

    assert tokens("thinker") == tokens("llm", top_k=1) != tokens("llm") == tokens("thinker", top_k=0)
    lengths = [len(tokens("thinker", "/v1/chat/completions", max_tokens=most)) for most in (None, 9, 999)]
    assert lengths == [200, 9, 200]
