import socket
from collections import Counter

import pytest

from bulkhead import Chat
from bulkhead.client import Request
from bulkhead.client.addresses import resolve
from bulkhead.client.routing import conversation_key
from tests.client.simulated_replicas import World


def conversation(number, turns):
    messages = [{"role": "system", "content": "Be brief. " * 1000}]
    messages.append({"role": "user", "content": [{"type": "text", "text": f"Question {number}"}]})
    return Chat(
        messages + [{"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}] * turns
    )


def homes(world, turns):
    streams = []
    for number in range(90):
        streams.append(world.submit(conversation(number, turns), max_tokens=1))
        world.run(0.2)
    return [stream.visited[-1] for stream in streams]


def test_conversations_with_one_system_prompt_spread_and_stay_whichever_client_sends_them():
    first = homes(World("abc"), turns=0)
    assert min(Counter(first).values()) >= 20 and homes(World("cba"), turns=3) == first
    fewer = homes(World("ab"), turns=1)
    assert all(old in (new, "c") for old, new in zip(first, fewer, strict=True))


def test_busy_replica_passes_a_conversation_on():
    world = World("abc")
    streams = [world.submit(conversation(0, 0)) for _ in range(60)]
    world.run(0.5)
    assert len({stream.visited[0] for stream in streams[:5]}) == 1
    loads = [len(server.calls) for server in world.servers.values()]
    assert sum(loads) == 60 and max(loads) <= 1.25 * min(loads) + 5


def test_request_goes_where_its_adapter_is_and_avoids_a_recovery():
    world = World("abc")
    world["b"].adapters, world["c"].adapters, world["c"].state = ["poet"], ["poet"], "recovering"
    streams = [world.submit(f"No. {number}", lora_name="poet") for number in range(12)]
    world.run(0.5)
    assert {address for stream in streams for address in stream.visited} == {"b"}


@pytest.mark.parametrize(
    "prompt", [Chat("Hello"), Chat([None, {"content": 5}]), "\ud800", {"prompt": "a"}, []]
)
def test_odd_prompt_is_left_for_the_server_to_refuse(prompt):
    assert conversation_key(Request(prompt, {"lora_name": 5})) != conversation_key(Request("other"))


@pytest.mark.parametrize(
    ("target", "hosts", "servers"),
    [
        ("pods:1", ["10.0.0.2", "10.0.0.1"], ["10.0.0.1:1", "10.0.0.2:1"]),
        ("pods:1", ["10.0.0.1", "10.0.0.2", "fd00::1", "fd00::2"], ["10.0.0.1:1", "10.0.0.2:1"]),
        ("pods:1", ["fd00::1"], ["[fd00::1]:1"]),
        ("dual:1", ["10.0.0.1", "fd00::1"], ["dual:1"]),
        *((each, ["10.0.0.1"], [each]) for each in ("localhost:1", "[::1]:1", "127.0.0.1:1", "unix:/a")),
    ],
)
def test_each_server_behind_a_name_counts_once(monkeypatch, target, hosts, servers):
    found = [(socket.AF_INET6 if ":" in host else socket.AF_INET, 0, 0, "", (host, 0)) for host in hosts]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert resolve(target) == servers
