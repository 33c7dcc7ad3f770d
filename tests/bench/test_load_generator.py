import asyncio
import json
import random
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from bulkhead.bench.http_targets import LlamaTarget, OpenAiTarget
from bulkhead.bench.load_generator import LoadGenerator
from bulkhead.bench.target import BenchRequest, Reply
from bulkhead.errors import Unavailable

REQUEST = BenchRequest([5, 6, 7], 9)


def events(*bodies):
    return b"".join(b"data: %s\r\n\r\n" % json.dumps(body).encode() for body in bodies)


def openai_answer(tokens=9, prompt_tokens=3):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
    return (
        events({"choices": [{"text": "many words"}]}, {"choices": [], "usage": usage}) + b"data: [DONE]\n\n"
    )


@asynccontextmanager
async def served(handler, **options):
    application = web.Application()
    application.router.add_post("/v1/completions", handler)
    runner = web.AppRunner(application, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    target = OpenAiTarget(f"http://127.0.0.1:{runner.addresses[0][1]}/v1/", "m", "secret")
    try:
        async with target.connect():
            yield LoadGenerator(target, **options)
    finally:
        await runner.cleanup()


def drive(handler, requests=1, streams=1, **options):
    async def run():
        async with served(handler, **options) as generator:
            return await generator.run_concurrent([REQUEST] * requests, streams)

    return asyncio.run(run())


def test_llama_servers_running_count_is_read_across_split_lines():
    data = events(*({"tokens_predicted": count, "tokens_evaluated": 3} for count in (2, 9, 9)))
    reply = LlamaTarget("http://unused").decode([(1.0, data[:20]), (2.0, data[20:70]), (3.0, data[70:])])
    assert reply == Reply([2.0, 3.0], first_tokens=2, prompt_tokens=3, answer_tokens=9)


def test_llama_server_is_asked_for_the_same_sampling_rules_in_the_same_order():
    sampled = BenchRequest([5], 9, temperature=0.7, top_p=0.9)
    llama, openai = (
        json.loads(kind("http://unused").encode(sampled)) for kind in (LlamaTarget, OpenAiTarget)
    )
    assert [(body["temperature"], body["top_p"]) for body in (llama, openai)] == [(0.7, 0.9)] * 2
    assert llama["samplers"] == ["temperature", "top_p"] and "top_k" not in llama


def test_an_openai_event_without_text_is_no_first_token_but_may_be_the_last():
    empty, text = events({"choices": [{"text": ""}]}), events({"choices": [{"text": "a"}]})
    usage = events({"usage": {"prompt_tokens": 3, "completion_tokens": 9}})
    reply = OpenAiTarget("http://unused").decode([(1.0, empty), (2.0, text), (3.0, empty), (4.0, usage)])
    assert (reply.times, reply.answer_tokens) == ([2.0, 3.0], 9)


def test_exactly_the_stated_number_of_streams_is_open():
    open_now, most, seen, full = 0, 0, [], asyncio.Barrier(3)

    async def handler(request):
        nonlocal open_now, most
        open_now += 1
        most = max(most, open_now)
        seen.append((request.headers["Authorization"], await request.json()))
        await full.wait()
        open_now -= 1
        return web.Response(body=openai_answer())

    result = drive(handler, requests=9, streams=3, timeout_s=30)
    assert (most, result.answered, result.tokens) == (3, 9, 81)
    key, body = seen[0]
    assert (key, body["prompt"], body["max_tokens"], body["ignore_eos"]) == (
        "Bearer secret",
        [5, 6, 7],
        9,
        True,
    )


def test_arrivals_at_a_rate_wait_for_their_time_but_not_for_answers():
    everyone = asyncio.Barrier(20)

    async def handler(request):
        await everyone.wait()
        return web.Response(body=openai_answer())

    async def run():
        async with served(handler, timeout_s=30) as generator:
            return await generator.run_at_rate([REQUEST] * 20, 100, random.Random(1))

    result, rng = asyncio.run(run()), random.Random(1)
    assert result.answered == 20
    assert result.first_token_ms.most >= 1000 * sum(rng.expovariate(100) for _ in range(19))


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, openai_answer(tokens=8), "3 tokens in and 8 out"),
        (200, openai_answer(prompt_tokens=4), "4 tokens in and 9 out"),
        (200, events({"choices": [{"text": "a"}]}), "no usage"),
        (200, events({"error": {"message": "out of memory"}}), "out of memory"),
        (200, b"data: [1]\n", "does not speak"),
        (200, b"data: {\xff\n", "does not speak"),
        (429, b"slow down", "429: slow down"),
    ],
)
def test_an_answer_that_is_not_the_one_asked_for_adds_no_tokens(status, body, cause):
    async def handler(request):
        return web.Response(status=status, body=body)

    result = drive(handler)
    assert (result.failed, result.tokens, result.first_token_ms) == (1, 0, None)
    assert cause in result.first_error


def test_a_silent_server_fails_the_request_at_its_deadline():
    async def handler(request):
        await asyncio.Event().wait()

    assert "DEADLINE_EXCEEDED" in drive(handler, timeout_s=0.05).first_error


def test_the_warm_up_raises_what_went_wrong():
    async def handler(request):
        return web.Response(status=404, text="no such model")

    async def run():
        async with served(handler) as generator:
            await generator.warm_up(REQUEST)

    with pytest.raises(Unavailable, match="no such model"):
        asyncio.run(run())
