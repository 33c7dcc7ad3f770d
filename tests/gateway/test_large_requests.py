"""What a large request costs the gateway. Its app runs here, in front of the real server."""

import asyncio
import json
import threading

import pytest

from bulkhead import limits
from bulkhead.client import AsyncClient, Request
from bulkhead.gateway.app import make_app
from bulkhead.gateway.catalog import Catalog
from bulkhead.gateway.middleware import Middleware
from bulkhead.gateway.openai import logprobs
from tests.gateway.helpers import HELLO
from tests.gateway.test_middleware import Caller

SMALL = {"model": "llm", "messages": HELLO, "max_tokens": 1}
LONG = "a" * (2 << 20)
LARGE_CHAT = SMALL | {"messages": [{"role": "user", "content": LONG}], "truncate_prompt_tokens": 8}
SCORED = SMALL | {"max_tokens": 60, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


def post(app, route, body):
    return Caller(app, json.dumps(body).encode(), path=f"/v1/{route}")


def with_gateway(server, work):
    async def run():
        async with AsyncClient(server.serve.grpc_address) as client:
            return await work(Middleware(make_app(client, Catalog(client, ["llm"])), None))

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("owner", "step", "route", "body"),
    [
        (limits, "parse_json", "chat/completions", LARGE_CHAT),
        (Request, "message", "chat/completions", LARGE_CHAT),
        (Request, "message", "completions", {"model": "llm", "prompt": LONG, "truncate_prompt_tokens": 8}),
        (Request, "message", "embeddings", {"model": "llm", "input": ["a" * 500] * 80}),
        (logprobs, "for_chat", "chat/completions", SCORED),
    ],
    ids=["parsing", "chat", "completion", "embeddings", "logprobs"],
)
def test_small_chat_is_answered_while_a_large_request_is_worked_on(
    server, monkeypatch, owner, step, route, body
):
    """The large one is held inside the step until the small one has its answer."""
    real, entered, answered = getattr(owner, step), threading.Event(), threading.Event()

    def held(*arguments, **options):
        if not entered.is_set():
            entered.set()
            assert threading.current_thread() is not threading.main_thread() and answered.wait(60)
        return real(*arguments, **options)

    async def work(app):
        large = post(app, route, body)
        assert await asyncio.to_thread(entered.wait, 60)
        small = post(app, "chat/completions", SMALL)
        await small.task
        answered.set()
        await large.task
        return small.sent[0]["status"], large.sent[0]["status"]

    monkeypatch.setattr(owner, step, held)
    assert with_gateway(server, work) == (200, 200)


@pytest.mark.parametrize(
    "ask",
    [
        {"prompt": ["a"] * 20, "max_tokens": 20, "logprobs": 5, "ignore_eos": True},
        {"prompt": "a" * 100, "echo": True, "logprobs": 5, "n": 8},
        {"prompt": "a" * 100, "echo": True, "logprobs": 5, "n": 8, "stream": True},
        {"prompt": "a" * 20_000, "echo": True, "truncate_prompt_tokens": 8, "n": 8, "stream": True},
    ],
    ids=["prompts", "echoed logprobs", "streamed logprobs", "echoed text"],
)
def test_limit_on_an_answer_counts_every_prompt_and_every_echo(server, monkeypatch, ask):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 100_000)

    async def work(app):
        caller = post(app, "completions", {"model": "llm", "max_tokens": 1} | ask)
        await caller.task
        assert caller.sent[0]["status"] == 400
        return await caller.error()

    assert "the answer is over the limit of 100,000 bytes" in with_gateway(server, work)[1]


def test_answer_that_is_sent_in_pieces_arrives_whole(client):
    answer = client.completions.create(
        model="llm", prompt=LONG, echo=True, max_tokens=0, extra_body={"truncate_prompt_tokens": 8}
    )
    assert answer.choices[0].text == LONG
