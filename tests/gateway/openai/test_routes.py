"""The official client on every route, against transformers where that has an answer."""

import base64
import json
import struct

import openai
import pydantic
import pytest
import torch
import transformers

from tests.checkpoints import EOS, reference_greedy, reference_model
from tests.gateway.helpers import GREEDY, HELLO, text_of

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def continued(checkpoint, tokenizer):
    def continued(prompt, count, adapter=None):
        (ids,) = reference_greedy(checkpoint, [tokenizer.encode(prompt)], count, adapter)
        return tokenizer.decode(ids, skip_special_tokens=True)

    return continued


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_models_are_bulkheads_with_their_adapters(client):
    listed = {model.id: model for model in client.models.list()}
    assert list(listed) == ["hermes", "llama", "llm", "llm:poet", "thinker"]
    assert (listed["llm:poet"].parent, listed["llama"].max_model_len) == ("llm", 2048)
    assert client.models.retrieve("llm:poet") == listed["llm:poet"]


def test_completion_is_that_of_transformers_and_16_tokens_by_default(client, continued):
    answer = client.completions.create(model="llm", prompt=PROMPT, **GREEDY)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (continued(PROMPT, 16), "length")
    assert (answer.object, answer.model, counts(answer.usage)) == ("text_completion", "llm", (16, 16, 32))


def test_adapter_is_a_model(client, continued, adapter):
    answer = client.completions.create(model="llm:poet", prompt=PROMPT, **GREEDY)
    assert answer.choices[0].text == continued(PROMPT, 16, adapter) != continued(PROMPT, 16)
    assert answer.model == "llm:poet"


def test_chat_is_that_of_transformers_streamed_or_not(client, tokenizer, continued):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    messages[0] = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}
    ask = {"model": "llm", "messages": messages, "max_completion_tokens": 30, **GREEDY}
    whole = client.chat.completions.create(**ask)
    assert whole.choices[0].message.content == continued(prompt, 30)
    assert counts(whole.usage)[:2] == (len(tokenizer.encode(prompt)), 30)

    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
    assert deltas[0].content and [delta.role for delta in deltas] == ["assistant"] + [None] * len(deltas[1:])
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * len(chunks[1:]) + ["length"]
    assert (last.choices, counts(last.usage), last.object) == (
        [],
        counts(whole.usage),
        "chat.completion.chunk",
    )
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}


def test_chat_with_no_limit_runs_to_the_models_length(client):
    messages = [{"role": "user", "content": "a" * 1980}]
    answer = client.chat.completions.create(model="llama", messages=messages, **GREEDY)
    assert answer.usage.total_tokens == 2048 and answer.usage.completion_tokens > 16


def test_stop_string_and_end_token_finish_with_stop(client, continued):
    text = continued(PROMPT, 16)
    stop = next(char for char in text[3:] if char.isascii())
    (choice,) = client.completions.create(model="llm", prompt=PROMPT, stop=[stop], **GREEDY).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    (ended,) = client.chat.completions.create(model="llm", messages=HELLO, logit_bias={EOS: 100}).choices
    assert (ended.message.content, ended.finish_reason) == ("", "stop")


def test_each_sample_of_each_prompt_has_its_index_and_ends_once(client):
    ask = {"model": "llm", "n": 3, "seed": 5, "max_tokens": 40, "logit_bias": {EOS: 6}}
    whole = client.completions.create(prompt=["one", "three"], **ask)
    texts = [choice.text for choice in whole.choices]
    assert [choice.index for choice in whole.choices] == list(range(6)) and len(set(map(len, texts))) > 2
    assert texts[3:] == [choice.text for choice in client.completions.create(prompt="three", **ask).choices]
    assert whole.usage.prompt_tokens == 8

    options = {"continuous_usage_stats": True}
    chunks = list(
        client.completions.create(prompt=["one", "three"], stream=True, stream_options=options, **ask)
    )
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * len(parts[1:]) + [choice.finish_reason]
    assert chunks[-1].usage == whole.usage


def test_stream_is_server_sent_events_that_end_in_done(server):
    _, text = server.post("/v1/completions", {"model": "llm", "prompt": "a", "stream": True, "seed": 1})
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and events
    assert all("usage" not in json.loads(event.removeprefix("data: ")) for event in events)


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_with_no_new_tokens_scores_the_prompt(client, checkpoint, tokenizer, as_ids):
    ids = tokenizer.encode(PROMPT)
    with torch.no_grad():
        scores = reference_model(checkpoint)(torch.tensor([ids])).logits[0].log_softmax(-1)
    prompt = [ids] if as_ids else PROMPT
    answer = client.completions.create(model="llm", prompt=prompt, echo=True, logprobs=1, max_tokens=0)
    (choice,) = answer.choices
    found = choice.logprobs
    assert (choice.text, found.tokens, found.text_offset) == (PROMPT, list(PROMPT), list(range(16)))
    assert found.token_logprobs[0] is found.top_logprobs[0] is None and answer.usage.completion_tokens == 0
    assert found.token_logprobs[1:] == pytest.approx(scores[range(15), ids[1:]].tolist(), abs=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert best == pytest.approx(scores[:-1].amax(-1).tolist(), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("keep", "kept"), [(6, "a time"), (1, "e"), (99, PROMPT)])
def test_echo_of_a_truncated_text_scores_the_kept_tokens_where_they_stand(client, keep, kept, stream):
    ask = {"model": "llm", "echo": True, "logprobs": 0, "max_tokens": 0}
    (alone,) = client.completions.create(prompt=kept, **ask).choices
    cut = {"extra_body": {"truncate_prompt_tokens": keep}}
    answer = client.completions.create(prompt=PROMPT, stream=stream, **ask, **cut)
    ((choice,),) = [chunk.choices for chunk in (answer if stream else [answer])]
    found = choice.logprobs
    assert (choice.text, found.tokens) == (PROMPT, list(kept))
    assert found.text_offset == list(range(16 - len(kept), 16))
    assert found.token_logprobs == pytest.approx(alone.logprobs.token_logprobs, abs=1e-4)


@pytest.mark.parametrize("prompt", ["aé", "aaé"])
def test_echo_finds_the_first_token_before_a_character_of_several_tokens(client, prompt):
    answer = client.completions.create(model="llm", prompt=prompt, echo=True, logprobs=0, max_tokens=0)
    assert answer.choices[0].logprobs.tokens == [*prompt[:-1], "\ufffd", "\ufffd"]


def test_streamed_echo_and_logprobs_add_up_to_the_whole(client, continued):
    ask = {"model": "llm", "prompt": PROMPT, "echo": True, "logprobs": 0, **GREEDY}
    (whole,) = client.completions.create(**ask).choices
    chunks = list(client.completions.create(**ask, stream=True))
    assert text_of(chunks) == whole.text == PROMPT + continued(PROMPT, 16)
    offsets = [offset for chunk in chunks for offset in chunk.choices[0].logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset and len(offsets) == 32


@pytest.mark.parametrize("top", [0, 3])
def test_chat_logprobs_have_as_many_alternatives_as_asked(client, top):
    ask = {"model": "llm", "messages": HELLO, "logprobs": True, "top_logprobs": top, "max_tokens": 30}
    ask |= {"seed": 2, "extra_body": {"allowed_token_ids": list(range(90))}}
    (choice,) = client.chat.completions.create(**ask).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    for entry in entries:
        scores = [other.logprob for other in entry.top_logprobs]
        assert len(scores) == top and scores == sorted(scores, reverse=True)
        assert not top or entry.logprob in scores or entry.logprob < scores[-1]
    chunks = client.chat.completions.create(**ask, stream=True)
    streamed = [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == [entry.token for entry in entries]


def test_response_format_is_enforced(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool
        sure: bool

    ask = {"model": "llm", "messages": HELLO, "seed": 1, "max_tokens": 600}
    assert isinstance(
        client.chat.completions.parse(**ask, response_format=Verdict).choices[0].message.parsed, Verdict
    )
    closing = {ord("}") - 33: 100}
    (choice,) = client.chat.completions.create(
        **ask, response_format={"type": "json_object"}, logit_bias=closing
    ).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


def test_embeddings_are_those_of_transformers_in_both_encodings(client, checkpoint, tokenizer):
    texts = [f"text number {number}" for number in range(70)]
    model = reference_model(checkpoint).model
    answer = client.embeddings.create(model="llm", input=texts, encoding_format="float")
    assert [entry.index for entry in answer.data] == list(range(70))
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, texts))
    for index in (0, 69):
        with torch.no_grad():
            hidden = model(torch.tensor([tokenizer.encode(texts[index])])).last_hidden_state[0, -1]
        assert answer.data[index].embedding == pytest.approx((hidden / hidden.norm()).tolist(), abs=1e-4)

    ids = tokenizer.encode(texts[0])
    (packed,) = client.embeddings.create(model="llm", input=ids, encoding_format="base64").data
    assert struct.unpack("<72f", base64.b64decode(packed.embedding)) == pytest.approx(
        answer.data[0].embedding, abs=1e-5
    )
    assert len(client.embeddings.create(model="llm", input="a", dimensions=8).data[0].embedding) == 8
    with pytest.raises(openai.BadRequestError, match="an adapter gives no embeddings"):
        client.embeddings.create(model="llm:poet", input="a")
