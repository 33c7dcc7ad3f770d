"""Real servers go down under the official client's streams, and under `bulkhead.client`'s.

The three servers start together and each ends in a test, so the tests run in this order.
"""

import asyncio
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import Mock

import openai
import psutil
import pytest

from bulkhead.client import AsyncClient, Client, Request, fetch_metrics
from bulkhead.client.cards import ModelCard
from bulkhead.client.replicas import ReplicaTable
from bulkhead.client.wire import Connection
from bulkhead.errors import Cancelled, NotFound
from bulkhead.launch import write_model
from tests.checkpoints import write_checkpoint
from tests.gateway.helpers import HELLO, LIGHT_SETTINGS, connect, health, openai_address, standalone_gateway
from tests.servers import Serve, http_call, wait_until

TOKENS = 200
ADMIN = {"admin-key": "sesame"}
DETAILED = Request(
    "Hello",
    {"n": 2, "seed": 1, "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 1, "prompt_logprobs": 0},
    returns=["logprobs", "prompt_logprobs", "input_token_ids"],
)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Each has `llm`. The first also has `second`, and a gateway of its own."""
    root = tmp_path_factory.mktemp("replicas")
    settings = LIGHT_SETTINGS | {"model": write_checkpoint(root / "tiny"), "num_kv_blocks": 400}
    for repository, name in (("both", "llm"), ("both", "second"), ("one", "llm")):
        write_model(root / repository, name, settings)
    env = os.environ | {"BULKHEAD_ADMIN_KEY": ADMIN["admin-key"]}
    started = [Serve(root / "both", "--openai-port=0", "--heal-backoff-s=0", env=env)]
    started += [Serve(root / "one"), Serve(root / "one")]
    with ExitStack() as stack:
        for serve in started:
            stack.push(serve)
        yield [serve.__enter__() for serve in started]


def chat(client, number, text, model="llm"):
    """The text and the usage of a stream, whose pieces go to `text` as they come."""
    ask = {"model": model, "messages": HELLO, "seed": number, "max_tokens": TOKENS}
    ask |= {"extra_body": {"ignore_eos": True}, "stream_options": {"include_usage": True}}
    usages = []
    for chunk in client.chat.completions.create(**ask, stream=True):
        text.extend(filter(None, (choice.delta.content for choice in chunk.choices)))
        usages += [(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)] if chunk.usage else []
    return "".join(text), usages


@pytest.fixture(scope="module")
def undisturbed(servers):
    with connect(openai_address(servers[0].output)) as client, ThreadPoolExecutor(8) as pool:
        chats = list(pool.map(lambda number: chat(client, number, []), range(8)))
    assert len({text for text, _ in chats}) == 8 and all(usage[0][1] == TOKENS for _, usage in chats)
    return chats, servers[0].client.generate(DETAILED)


def rank_of(serve, model="llm"):
    return psutil.Process(wait_until(lambda: fetch_metrics(serve.metrics_address).rank_pids(model))[0])


def send(processes, signum):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def whole(serve):
    """The launcher first, so that it heals nothing."""
    return [psutil.Process(serve.process.pid), *serve.processes()]


def open_requests(serve, model="llm"):
    page = fetch_metrics(serve.metrics_address)
    return sum(page.total(f"bulkhead_requests_{kind}", model=model) for kind in ("running", "waiting"))


@contextmanager
def paused(ranks):
    """Gives a function that lets them run for an instant at a time until a condition holds."""

    def step(condition):
        send(ranks, signal.SIGCONT)
        time.sleep(0.003)
        send(ranks, signal.SIGSTOP)
        return condition()

    send(ranks, signal.SIGSTOP)
    try:
        yield lambda condition: wait_until(lambda: step(condition))
    finally:
        send(ranks, signal.SIGCONT)


@contextmanager
def streams_under_way(gateway, replicas, undisturbed):
    """Inside, all streams are begun and held. After it, they must end as if nothing had happened.

    The first replica is the one to break, and its rank stays paused until the end.
    """
    chats, detailed = undisturbed
    texts = [[] for _ in chats]
    ranks = [rank_of(serve) for serve in replicas]

    def wait_for_open(total):
        """Returns how many of them the first replica has."""
        wait_until(lambda: sum(map(open_requests, replicas)) == total)
        return open_requests(replicas[0])

    wait_for_open(0)
    with (
        connect(gateway) as client,
        Client([serve.grpc_address for serve in replicas], timeout_s=120, silence_timeout_s=3) as direct,
        ThreadPoolExecutor(8) as pool,
        paused(ranks) as run_until,
    ):
        answers = [pool.submit(chat, client, *numbered) for numbered in enumerate(texts)]
        calls, share = [], wait_for_open(len(answers))
        assert share >= 2
        while wait_for_open(len(answers) + len(calls)) == share:
            calls.append(direct.submit(DETAILED))
        run_until(lambda: all(texts) and all(call.answer.num_tokens for call in calls))
        assert not any(answer.done() for answer in answers) and not any(call.done for call in calls)
        yield
        send(ranks[1:], signal.SIGCONT)
        assert [answer.result(120) for answer in answers] == chats
        for call in calls:
            answer = call.result()
            assert answer.samples == detailed.samples and answer.prompt_logprobs == detailed.prompt_logprobs
            assert not any(chunk.prompt_logprobs or chunk.input_token_ids for chunk in answer.chunks[1:])
        assert calls[-1].answer.moves


@contextmanager
def gateway_to(first, second):
    flags = (f"--server={second.grpc_address}", "--model=llm", "--silence-timeout-s=3")
    with standalone_gateway(first.grpc_address, *flags) as (_, address):
        wait_until(lambda: set(replica_states(address).values()) == {"ready"})
        yield address


def replica_states(gateway):
    status, text = http_call(gateway, "GET", "/health")
    return {
        address: models["llm"] for address, models in json.loads(text)["replicas"].items() if status == 200
    }


def test_streams_outlive_their_stub_and_a_second_model_is_undisturbed(servers, undisturbed):
    serve, text = servers[0], []
    gateway, stub, bystander = openai_address(serve.output), serve.stub(), rank_of(serve, "second")
    with connect(gateway) as client, ThreadPoolExecutor(1) as pool:
        with paused([bystander]) as run_until:
            answer = pool.submit(chat, client, 0, text, "second")
            run_until(lambda: text)
            with streams_under_way(gateway, [serve], undisturbed):
                # Triton can crash if a stub is killed in the middle of a send, so let those in hand end.
                time.sleep(0.3)
                stub.kill()
        assert answer.result(120) == undisturbed[0][0]
    crashed = re.search("tritonserver was killed by SIG(ABRT|SEGV)", serve.output)
    assert crashed or rank_of(serve, "second") == bystander, serve.output
    assert serve.output.count("A request goes on at") >= 8


def test_streams_and_other_requests_outlive_tritonserver(servers, undisturbed):
    serve = servers[0]
    triton, gateway = serve.stub().parent(), openai_address(serve.output)
    embedding = Request("Hello", model="second", task="embed")
    unstreamed = Request("Hello", {"seed": 1, "max_tokens": 5}, stream=False, model="second")
    expected = [serve.client.generate(request).text for request in (embedding, unstreamed)]
    with Client(serve.grpc_address, timeout_s=120) as client, paused([rank_of(serve, "second")]):
        calls = [client.submit(request) for request in (embedding, unstreamed, unstreamed)]
        wait_until(lambda: open_requests(serve, "second") == 3)
        with streams_under_way(gateway, [serve], undisturbed):
            triton.kill()
            calls[2].cancel()
            assert isinstance(calls[2].wait(), Cancelled)
        assert [(call.result().text, call.answer.moves) for call in calls[:2]] == [
            (each, 1) for each in expected
        ]


def test_planned_unload_leaves_health_good(servers):
    serve = servers[0]
    gateway = openai_address(serve.output)
    assert http_call(gateway, "DELETE", "/v1/models/second")[0] == 403
    assert http_call(gateway, "DELETE", "/v1/models/third", headers=ADMIN)[0] == 404
    assert http_call(gateway, "DELETE", "/v1/models/second", headers=ADMIN)[0] == 200
    assert health(gateway) == (200, {"llm": "ready", "second": "ready"})
    assert http_call(serve.http_address, "POST", "/v2/repository/models/second/unload")[0] == 200
    wait_until(lambda: health(gateway, "/health/second") == (503, {"second": "unloaded"}))
    assert health(gateway) == (200, {"llm": "ready"})


def test_name_is_resolved_and_a_model_that_no_replica_has_is_not_found(servers, monkeypatch):
    addresses = [serve.grpc_address for serve in servers]
    monkeypatch.setattr("bulkhead.client.aio.resolve", lambda name: addresses)
    monkeypatch.setattr("bulkhead.client.sync.resolve", lambda name: addresses)

    async def ask(model):
        async with AsyncClient("pods.invalid:8001", model) as client:
            return await client.embed(["a", "b"])

    with Client("pods.invalid:8001") as client:
        assert client.embed(["a", "b"]) == asyncio.run(ask("llm"))
    with pytest.raises(NotFound, match="unknown model"):
        asyncio.run(ask("third"))


def test_a_probe_of_a_known_copy_does_not_ask_for_its_tensors(servers, monkeypatch):
    report, metadata = Mock(wraps=ReplicaTable.report), Mock(wraps=Connection.metadata)
    monkeypatch.setattr(ReplicaTable, "report", lambda *arguments: report(*arguments))
    monkeypatch.setattr(Connection, "metadata", lambda *arguments: metadata(*arguments))

    async def ask_until_spared(calls):
        async with AsyncClient(servers[1].grpc_address) as client:
            while report.call_count - metadata.call_count < calls:
                await client.embed(["a"])

    with Client(servers[1].grpc_address) as client:
        wait_until(lambda: client.embed(["a"]) and report.call_count > metadata.call_count)
    asyncio.run(asyncio.wait_for(ask_until_spared(report.call_count + 1), 60))
    cards = [call.args[2] for call in report.call_args_list if isinstance(call.args[2], ModelCard)]
    assert cards and all(card.can_resume for card in cards)


def test_streams_leave_a_replica_that_is_frozen_and_one_that_is_stopped(servers, undisturbed):
    first, second = replicas = servers[:2]
    with gateway_to(*replicas) as gateway:
        processes = whole(second)
        try:
            with streams_under_way(gateway, [second, first], undisturbed):
                send(processes, signal.SIGSTOP)
            assert replica_states(gateway) == {
                first.grpc_address: "ready",
                second.grpc_address: "unresponsive",
            }
        finally:
            send(processes[::-1], signal.SIGCONT)
        wait_until(lambda: set(replica_states(gateway).values()) == {"ready"})
        with streams_under_way(gateway, replicas, undisturbed):
            before = open_requests(first)
            held = first.client.submit(Request("Hello", {"max_tokens": 1}, stream=False))
            wait_until(lambda: open_requests(first) > before)
            first.process.terminate()
            # By then Triton has hidden its models, and they must not count as unloaded.
            probe = Request("Hello", tokenize={})
            wait_until(lambda: "unknown model" in str(first.client.submit(probe).wait()))
            wait_until(lambda: replica_states(gateway)[first.grpc_address] == "unavailable")
        assert held.result().finish_reason
    assert first.wait(20) == 0


def test_streams_leave_a_replica_that_is_killed_and_end_when_the_last_is_interrupted(servers, undisturbed):
    first, last = replicas = servers[1:]
    with gateway_to(*replicas) as gateway, connect(gateway) as client:
        with streams_under_way(gateway, replicas, undisturbed):
            send(whole(first), signal.SIGKILL)
        assert replica_states(gateway) == {first.grpc_address: "unreachable", last.grpc_address: "ready"}
        with Client(last.grpc_address, timeout_s=30) as direct, paused([rank_of(last)]) as run_until:
            call = direct.submit(DETAILED)
            run_until(lambda: call.answer.num_tokens)
            last.process.send_signal(signal.SIGINT)
            assert call.wait().code == "UNAVAILABLE"
        with pytest.raises(openai.InternalServerError, match="503"):
            chat(client, 0, [])
