"""When a request moves, waits and is given up. A stream of 100 tokens takes 5 virtual seconds."""

import pytest

from bulkhead.client.cards import ModelCard
from bulkhead.client.failure_history import MAX_CRASHES
from bulkhead.client.replicas import ReplicaTable
from bulkhead.errors import BulkheadError, InvalidArgument, Unavailable
from bulkhead.gateway.api_errors import api_error_for
from tests.client.simulated_replicas import (
    BROKEN,
    DEAD,
    FULL,
    REFUSED,
    SHUT_DOWN,
    STOPPING,
    UNLOADED,
    Server,
    World,
)


def other(world, server):
    return next(each for each in world.servers.values() if each is not server)


def freeze(server):
    server.frozen = True


def stop(server):
    server.error = STOPPING


def unload(server):
    server.error = UNLOADED


@pytest.mark.parametrize(
    ("fault", "pause_s"),
    [(Server.kill, 0.3), (Server.kill_stub, 0.5), (freeze, 5.7), (stop, 0.3), (unload, 0.3)],
)
def test_stream_goes_on_elsewhere_as_one_stream(fault, pause_s, caplog):
    world = World("ab")
    stream, server = world.under_way(prompt="a secret")
    fault(server)
    world.run(15)
    answer = stream.answer
    assert stream.is_whole and sorted(stream.visited) == ["a", "b"] and answer.moves == 1
    assert answer.longest_pause_s <= pause_s and not server.calls and answer.token_ids == []
    assert sum(bool(chunk.input_token_ids or chunk.num_cached_tokens) for chunk in answer.chunks) == 1
    assert len(caplog.messages) == 1 and "secret" not in caplog.text


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("seen_as", [REFUSED, UNLOADED, "dead"])
def test_request_waits_for_its_only_server_and_a_new_one_does_not(seen_as, stream):
    world = World()
    accepted, server = world.under_way(stream=stream)
    server.kill() if seen_as is REFUSED else server.kill_stub()
    server.error = server.error if seen_as == "dead" else seen_as
    world.run(100)
    new = world.submit()
    world.run(0.1)
    assert str(new.error) == str(server.error) and not accepted.done
    server.restart(world.now)
    world.run(6)
    assert accepted.is_whole and server.received == 2


@pytest.mark.parametrize("fault", [Server.kill, Server.kill_stub, freeze])
@pytest.mark.parametrize(
    ("limit", "code"), [({}, "UNAVAILABLE"), ({"timeout_s": 30}, "DEADLINE"), ({"timeout": 30}, "DEADLINE")]
)
def test_waiting_has_a_deadline(fault, limit, code):
    world = World(resume_timeout_s=40 if limit else 29)
    stream, server = world.under_way(**limit)
    fault(server)
    world.run(28)
    assert not stream.done
    world.run(4)
    assert stream.error.code.startswith(code) and not world.table.open["llm"]


@pytest.mark.parametrize(
    "trouble",
    [{"computes": False}, {"computes": False, "state": "recovering"}, {"answers_probes": False}],
    ids=["a long queue", "a replay", "too busy for probes"],
)
def test_slow_replica_keeps_its_stream(trouble):
    world = World("ab")
    stream, server = world.under_way(max_tokens=1000)
    vars(server).update(trouble)
    world.run(40)
    server.computes = True
    world.run(50)
    assert stream.is_whole and len(stream.visited) == 1


def test_pause_of_the_client_is_no_silence():
    world = World("ab")
    stream, server = world.under_way()
    server.frozen = True
    world.run(0.4)
    world.now += 60
    world.table.tick(world.now)
    world.run(0.4)
    server.frozen = False
    world.run(5)
    assert stream.is_whole and len(stream.visited) == 1


@pytest.mark.parametrize("fault", [freeze, stop, unload, "replaced"])
@pytest.mark.parametrize("neighbour", [{"fingerprint": "new"}, {"adapters": []}, {"resumes": False}, None])
def test_stream_stays_if_nobody_can_take_it(fault, neighbour):
    world = World("ab" if neighbour else "a")
    world["a"].adapters = ["poet"]
    stream, server = world.under_way(lora_name="poet")
    if neighbour:
        vars(world["b"]).update({"adapters": ["poet"]} | neighbour)
    if fault == "replaced":
        server.started, server.fingerprint = world.now, "newer"
    else:
        fault(server)
    server.computes = False
    world.run(60)
    server.frozen, server.computes = False, True
    world.run(5)
    assert stream.is_whole and stream.visited == ["a"]


def test_reload_leaves_alone_a_stream_that_flows_and_stopping_an_answer_that_is_not_streamed():
    world = World("ab")
    flowing, server = world.under_way()
    server.restart(world.now)
    world.run(5)
    whole, server = world.under_way(stream=False)
    stop(server)
    world.run(5)
    assert all(each.is_whole and len(each.visited) == 1 for each in (flowing, whole))


@pytest.mark.parametrize(
    ("error", "after"),
    [(SHUT_DOWN, REFUSED), (SHUT_DOWN, UNLOADED), (Unavailable("the model has failed: a crash"), UNLOADED)],
    ids=["interrupted", "unloaded", "failed for good"],
)
def test_stream_does_not_wait_for_a_model_that_is_gone(error, after):
    world = World()
    stream, server = world.under_way()
    server.end_calls(error)
    server.error = after
    world.run(0.2)
    assert stream.error is error


def test_stream_that_outlasts_the_exit_timeout_waits_for_the_next_server():
    world = World()
    stream, server = world.under_way(max_tokens=1000)
    stop(server)
    world.run(30)
    server.end_calls(SHUT_DOWN)
    server.error = REFUSED
    world.run(30)
    server.restart(world.now)
    world.run(30)
    assert stream.is_whole


def test_server_that_comes_back_with_other_weights_ends_the_stream():
    world = World()
    stream, server = world.under_way()
    server.kill()
    world.run(1)
    server.restart(world.now)
    server.fingerprint = "new"
    world.run(1)
    assert stream.error.code == "UNAVAILABLE" and "the weights differ" in stream.error.reason


def test_convicted_request_is_not_passed_on():
    world = World("abc")
    stream, server = world.under_way()
    server.end_calls(verdict := BulkheadError("this request brought the model's ranks down"))
    world.run(1)
    assert stream.error is verdict and len(stream.visited) == 1


@pytest.mark.parametrize("fault", [Server.kill, Server.kill_stub, freeze])
def test_request_that_brings_its_servers_down_reaches_only_two(fault):
    world = World("abcde", resume_timeout_s=60)
    stream = world.submit(stream=False)
    for step in range(1, 3000):
        world.run(0.05)
        for server in world.servers.values():
            if server.calls:
                fault(server)
            if step % 400 == 0 and server.error:
                server.restart(world.now)
    assert stream.error.code == "UNAVAILABLE" and len(set(stream.visited)) == 2 and len(stream.visited) <= 3


def test_crashes_are_bounded_even_with_tokens_in_between():
    world = World()
    stream, server = world.under_way(max_tokens=10_000)
    for _ in range(MAX_CRASHES):
        assert not stream.done
        server.end_calls(BROKEN)
        world.run(1)
    assert "8 times with this request on board" in stream.error.reason
    assert api_error_for(stream.error).response().headers["x-should-retry"] == "false"
    assert "x-should-retry" not in api_error_for(BROKEN).response().headers


def test_replicas_that_die_together_count_once():
    world = World("abcdefg")
    stream, server = world.under_way()
    survivor = other(world, server)
    for each in world.servers.values():
        if each is not survivor:
            each.kill()
    world.run(5)
    assert stream.is_whole and len(stream.visited) == 2


def test_full_queue_sends_a_new_request_on_and_makes_a_moved_one_wait():
    world = World("ab")
    stream, server = world.under_way()
    server.refusal = FULL
    second = world.submit(max_tokens=2)
    world.run(0.5)
    assert second.is_whole and len(second.visited) == 2 and second.answer.moves == 0
    other(world, server).refusal = FULL
    third = world.submit()
    world.run(0.5)
    assert third.error is FULL and sorted(third.visited) == ["a", "b"]
    server.kill()
    world.run(20)
    assert not stream.done and len(stream.visited) < 25
    other(world, server).refusal = None
    world.run(6)
    assert stream.is_whole


@pytest.mark.parametrize("how", ["an older server", "turned off"])
@pytest.mark.parametrize("fault", [Server.kill, Server.kill_stub])
def test_stream_that_cannot_be_resumed_ends_with_an_error(how, fault):
    world = World("ab", resume=how != "turned off")
    world["a"].resumes = world["b"].resumes = how == "turned off"
    stream, server = world.under_way()
    fault(server)
    world.run(0.5)
    assert stream.error.code == "UNAVAILABLE" and len(stream.visited) == 1


@pytest.mark.parametrize(
    "error",
    [
        InvalidArgument("unexpected inference input 'describe' for model 'llm'"),
        Unavailable("the call to x:1 failed: This protocol is restricted, expecting header 'key'"),
    ],
)
def test_server_that_allows_no_probe_still_serves(error):
    world = World()
    world["a"].probe_error = error
    stream = world.submit()
    world.run(6)
    assert stream.is_whole


@pytest.mark.parametrize("error", [DEAD, REFUSED, UNLOADED, STOPPING])
def test_idle_clients_new_request_is_refused_by_a_server_that_went_down_meanwhile(error):
    world = World()
    _, server = world.under_way(max_tokens=1)
    server.error = error
    stream = world.submit()
    world.run(0.3)
    assert stream.error is error


def test_idle_client_sends_no_probe_and_copes_with_a_rollback():
    world = World()
    _, server = world.under_way()
    world.run(5)
    probes, server.resumes = server.probes, False
    world.run(60)
    assert 20 <= probes == server.probes <= 30
    stream = world.submit()
    world.run(6)
    assert stream.is_whole


def test_replica_that_leaves_its_name_finishes_its_stream_and_gets_no_other():
    world = World("ab", targets="pods:8001")
    world.dns["pods:8001"] = "a"
    first, _ = world.under_way(max_tokens=200)
    world.dns["pods:8001"] = "b"
    world.run(4)
    world.dns["pods:8001"] = ""
    world.run(4)
    second = world.submit()
    world.run(6)
    assert (first.visited, second.visited) == (["a"], ["b"]) and first.is_whole and second.is_whole
    assert world.table.addresses_in_use == {"unix:b"}


@pytest.mark.parametrize("open_at_the_kill", [True, False])
def test_request_finds_the_pod_that_replaces_its_own(open_at_the_kill):
    world = World("ab", targets="pods:8001")
    world.dns["pods:8001"], world["b"].error = "a", REFUSED
    stream, server = world.under_way(max_tokens=100 if open_at_the_kill else 1)
    server.kill()
    for found in ("", "b"):
        world.dns["pods:8001"] = found
        world.run(30)
    world["b"].restart(world.now)
    stream = stream if open_at_the_kill else world.submit()
    world.run(6)
    assert stream.is_whole and stream.visited[-1] == "b"


@pytest.mark.parametrize(
    ("uptime_s", "is_known"), [(60.1, True), (3.0, False), (500.0, False), (None, False)]
)
def test_tensors_are_known_only_of_the_copy_that_gave_them(uptime_s, is_known):
    table, card = ReplicaTable("a:1"), ModelCard("ready", uptime_s=uptime_s)
    (replica,) = table.replicas("llm")
    assert replica.with_known_tensors(card, 100) is None
    table.is_known_since(replica, 100)
    table.start_probes(100)
    table.report(replica, ModelCard("ready", uptime_s=10, inputs=frozenset({"resume"})), 100)
    known = replica.with_known_tensors(card, 150)
    assert (known and known.inputs) == ({"resume"} if is_known else None)
