"""One killed rank, under a streamed and a whole request to each chat API."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from tests.gateway.helpers import HELLO
from tests.servers import wait_until

MODEL, TOKENS = "hermes", 800


def test_official_clients_get_the_undisturbed_answer_through_a_killed_rank(server, client):
    ask = {"model": MODEL, "extra_body": {"seed": 7, "ignore_eos": True}}
    chat, response = (
        ask | {"messages": HELLO, "max_tokens": TOKENS},
        ask | {"input": HELLO, "max_output_tokens": TOKENS},
    )
    messages = server.anthropic.messages
    streams = [
        lambda: (
            chunk.choices[0].delta.content for chunk in client.chat.completions.create(**chat, stream=True)
        ),
        lambda: (getattr(event, "delta", "") for event in client.responses.create(**response, stream=True)),
        lambda: (
            event.delta.text
            for event in messages.create(**chat, stream=True)
            if event.type == "content_block_delta"
        ),
    ]
    wholes = [
        lambda: client.chat.completions.create(**chat).choices[0].message.content,
        lambda: client.responses.create(**response).output_text,
        lambda: messages.create(**chat).content[0].text,
    ]
    texts = [[] for _ in streams]

    def read(stream, text):
        text.extend(filter(None, stream()))
        return "".join(text)

    def each_stream_has_begun():
        """The rank runs only for an instant at a time, so that no answer is finished."""
        os.kill(rank, signal.SIGCONT)
        server.open_requests(MODEL)
        os.kill(rank, signal.SIGSTOP)
        return all(texts)

    rank = server.rank(MODEL)
    os.kill(rank, signal.SIGSTOP)
    with ThreadPoolExecutor(6) as pool:
        try:
            answers = [
                *map(pool.submit, wholes),
                *(pool.submit(read, *each) for each in zip(streams, texts, strict=True)),
            ]
            wait_until(lambda: server.open_requests(MODEL) == 6)
            wait_until(each_stream_has_begun)
            assert not any(answer.done() for answer in answers)
        finally:
            os.kill(rank, signal.SIGKILL)
        counted = messages.count_tokens(model=MODEL, messages=HELLO).input_tokens
        tokens = server.post("/tokenize", {"model": MODEL, "messages": HELLO})[1]["tokens"]
        assert "Hello" in server.post("/detokenize", {"model": MODEL, "tokens": tokens})[1]["prompt"]
    assert {answer.result() for answer in answers} == {wholes[0]()} and counted == len(tokens)
    assert server.rank(MODEL) != rank
