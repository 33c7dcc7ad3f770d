"""The response sender alone, with a connection that records what it is given."""

import threading
import time

import pytest

from bulkhead import RequestOutput, SampleOutput, limits
from bulkhead.errors import Cancelled, Unavailable
from bulkhead.server.cancellation import POLLS_PER_SWEEP, SWEEP_S
from bulkhead.server.response_sender import LARGE_BYTES, ResponseSender
from bulkhead.server.stream import Stream
from tests.servers import wait_until


class RecordingConnection:
    held_bytes = 0

    def __init__(self, response_sender, waits_for_text=True):
        self.response_sender, self.waits_for_text = response_sender, waits_for_text
        self.sent, self.polls, self.gone = [], 0, False
        self.stream = Stream(self)
        response_sender.add(self.stream)

    def post(self, text, finished=False):
        self.response_sender.post(
            self.stream, RequestOutput("r", [1], [SampleOutput(0, text, [7])], finished)
        )

    def echo_bytes(self, output):
        return 0

    def send(self, output):
        self.sent.append((output.outputs[0].text, len(output.outputs[0].token_ids)))

    def fail(self, error):
        self.sent.append(error.code)

    def is_cancelled(self):
        assert not self.stream.closed
        self.polls += 1
        return self.gone

    def abort(self):
        self.response_sender.post(self.stream, Cancelled())


@pytest.fixture
def response_sender():
    response_sender = ResponseSender(sends_per_s=100, max_running=4)
    yield response_sender
    response_sender.close(0)


LARGE = "x" * (LARGE_BYTES + 1)


def hold(response_sender, text="x"):
    """Keep a thread inside a send until the event is set."""
    entered, release = threading.Event(), threading.Event()
    connection = RecordingConnection(response_sender)
    connection.send = lambda output: (entered.set(), release.wait(60))
    connection.post(text, finished=True)
    assert entered.wait(60)
    return release


def test_outputs_that_wait_are_merged_and_come_before_the_error(response_sender):
    connection = RecordingConnection(response_sender)
    connection.post("a")
    wait_until(lambda: connection.sent)
    release = hold(response_sender)
    for text in "bcd":
        connection.post(text)
    response_sender.post(connection.stream, Unavailable("gone"))
    connection.post("late")
    release.set()
    assert response_sender.flush(60)
    assert connection.sent == [("a", 1), ("bcd", 3), "UNAVAILABLE"]


def test_a_lone_stream_gets_a_third_of_the_sends():
    response_sender = ResponseSender(sends_per_s=20, max_running=4)
    connection, started = RecordingConnection(response_sender), time.monotonic()
    for count in range(1, 5):
        connection.post("a")
        wait_until(lambda count=count: len(connection.sent) == count)
    response_sender.close(0)
    # The first goes at once, and the second in the first round.
    assert time.monotonic() - started >= 2 * 3 / 20


def test_first_output_passes_those_of_streams_under_way(response_sender):
    old, new = [RecordingConnection(response_sender) for _ in range(5)], RecordingConnection(response_sender)
    for connection in old:
        connection.post("a")
    wait_until(lambda: all(connection.sent for connection in old))
    order = new.sent
    release = hold(response_sender)
    for connection in old:
        connection.sent = order
        connection.post("old")
    new.post("new")
    release.set()
    wait_until(lambda: len(order) == 6)
    assert order[0] == ("new", 1)


@pytest.mark.parametrize(("waits", "expected"), [(True, [("é", 2)]), (False, [("", 1), ("é", 1)])])
def test_first_response_waits_for_text_unless_the_client_reads_tokens(response_sender, waits, expected):
    connection = RecordingConnection(response_sender, waits)
    connection.post("")
    hold(response_sender).set()
    connection.post("é", finished=True)
    assert response_sender.flush(60)
    assert connection.sent == expected


def test_small_outputs_pass_large_ones_and_each_stream_keeps_its_order(response_sender):
    release = hold(response_sender, LARGE)
    large, small = RecordingConnection(response_sender), RecordingConnection(response_sender)
    large.post(LARGE)
    small.post("a", finished=True)
    wait_until(lambda: small.sent)
    large.post("b")
    response_sender.post(large.stream, Unavailable("gone"))
    assert not large.sent
    release.set()
    assert response_sender.flush(60)
    assert large.sent == [(LARGE + "b", 2), "UNAVAILABLE"]


def test_what_comes_during_a_large_send_follows_it(response_sender):
    connection = RecordingConnection(response_sender)

    def send(output):
        RecordingConnection.send(connection, output)
        connection.post("last", finished=True)

    connection.send = send
    connection.post(LARGE)
    assert response_sender.flush(60)
    assert connection.sent == [(LARGE, 1), ("last", 1)]


def test_a_large_output_is_not_encoded_for_a_client_that_has_gone(response_sender):
    connection = RecordingConnection(response_sender)
    connection.gone = True
    connection.post(LARGE, finished=True)
    assert response_sender.flush(60)
    assert connection.sent == ["CANCELLED"]


def test_a_stream_that_piles_up_past_the_limit_is_ended(response_sender, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ANSWER_BYTES", 3 * LARGE_BYTES)
    release = hold(response_sender, LARGE)
    connection, aborted = RecordingConnection(response_sender), threading.Event()
    connection.abort = aborted.set
    for _ in range(3):
        connection.post(LARGE)
    assert aborted.wait(60)
    release.set()
    assert response_sender.flush(60)
    assert connection.sent == ["UNAVAILABLE"]


def test_the_largest_is_dropped_when_too_much_waits_in_all(response_sender, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_ANSWER_BYTES", 4 * LARGE_BYTES)
    release = hold(response_sender, LARGE)
    connections = [RecordingConnection(response_sender) for _ in range(3)]
    for connection, times in zip(connections, (1, 2, 1), strict=True):
        connection.post(LARGE * times, finished=True)
    release.set()
    assert response_sender.flush(60)
    assert [connection.sent for connection in connections] == [[(LARGE, 1)], ["UNAVAILABLE"], [(LARGE, 1)]]


def test_prompts_that_are_kept_for_an_echo_count_too(response_sender, monkeypatch):
    monkeypatch.setattr(RecordingConnection, "held_bytes", limits.MAX_HELD_ANSWER_BYTES // 2)
    connections = [RecordingConnection(response_sender) for _ in range(3)]
    wait_until(lambda: connections[2].sent)
    assert [connection.sent for connection in connections] == [[], [], ["UNAVAILABLE"]]


def test_failed_send_ends_that_stream_alone(response_sender):
    broken, healthy = RecordingConnection(response_sender), RecordingConnection(response_sender)
    broken.send = lambda output: 1 / 0
    broken.post("a")
    healthy.post("b", finished=True)
    assert response_sender.flush(60)
    assert (broken.sent, healthy.sent) == (["INTERNAL"], [("b", 1)])


def test_long_queue_is_polled_sparingly_and_its_front_every_time(response_sender):
    release = hold(response_sender)
    connections = [RecordingConnection(response_sender) for _ in range(10_000)]
    release.set()
    wait_until(lambda: connections[0].polls >= 3)
    polled = sum(connection.polls for connection in connections)
    assert polled <= connections[0].polls * 2 * POLLS_PER_SWEEP


def test_ten_thousand_vanished_clients_are_found_without_waiting_for_their_sweeps(response_sender):
    connections = [RecordingConnection(response_sender) for _ in range(10_000)]
    for connection in connections:
        connection.gone = True
    assert response_sender.flush(len(connections) / POLLS_PER_SWEEP * SWEEP_S / 2)
    assert all(connection.sent == ["CANCELLED"] for connection in connections)
