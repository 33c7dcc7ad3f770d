"""Many streams, full queues and clients that go away."""

import asyncio
import http.client
import json
import os
import random
import socket

from bulkhead.client import AsyncClient, Request
from bulkhead.errors import BulkheadError
from tests.servers import wait_until

ENDLESS = {"max_tokens": 60_000, "ignore_eos": True}


def send_all(triton, requests):
    """Each one's answer or error."""

    async def send():
        async with AsyncClient(triton.grpc_address, timeout_s=240) as client:
            return await asyncio.gather(*map(client.generate, requests), return_exceptions=True)

    return asyncio.run(send())


def finished(triton, reason, model="llm"):
    return triton.metric("bulkhead_requests_finished_total", model, reason=reason)


def test_two_thousand_at_once_are_all_answered_with_a_quiet_log(triton):
    async def burst():
        async with AsyncClient(triton.grpc_address, timeout_s=240) as client:
            sampling = {"max_tokens": 8, "ignore_eos": True}
            with triton.paused():
                calls = asyncio.gather(*(client.generate(Request(f"No. {i}", sampling)) for i in range(2000)))
                gauges = ("vllm:num_requests_waiting", "vllm:num_requests_running")
                await asyncio.to_thread(wait_until, lambda: sum(map(triton.metric, gauges)) >= 2000)
            return await calls

    lines = triton.log.count("\n")
    assert [answer.num_tokens for answer in asyncio.run(burst())] == [8] * 2000
    assert triton.log.count("\n") - lines < 20


def test_requests_past_the_queues_bound_are_refused_at_once(triton):
    with triton.paused("small"):
        calls = [triton.submit("Hello", model="small", max_tokens=2) for _ in range(70)]
        wait_until(lambda: sum(call.done for call in calls) >= 70 - 40 - 8)
        assert {call.error.code for call in calls if call.done} == {"UNAVAILABLE"}
    assert 40 <= sum(call.wait() is None for call in calls) <= 48


def test_tiny_cache_preempts_and_everything_finishes_the_same(triton):
    def run(model):
        requests = [
            Request(f"No. {i}", {"seed": i, "max_tokens": 55, "ignore_eos": True}, model=model)
            for i in range(32)
        ]
        return [answer.text for answer in send_all(triton, requests)]

    before = triton.metric("bulkhead_preemptions_total", "small")
    assert run("small") == run("llm")
    wait_until(lambda: triton.metric("bulkhead_preemptions_total", "small") > before)


def test_random_cancellations_stop_the_work_and_spare_the_rest(triton):
    draw = random.Random(1)
    kept = {"seed": 1, "max_tokens": 50, "ignore_eos": True}
    expected = triton.generate("Stay", **kept).token_ids
    before = finished(triton, "cancelled")
    with triton.paused():
        # More than run at once, so that some are cancelled in the queue.
        doomed = [triton.submit("Go", stream=draw.random() < 0.5, **ENDLESS) for _ in range(300)]
        spared = [triton.submit("Stay", **kept) for _ in range(10)]
        gauges = ("bulkhead_requests_waiting", "bulkhead_requests_running")
        wait_until(lambda: sum(map(triton.metric, gauges)) == 310)
    wait_until(lambda: any(call.answer.num_tokens for call in doomed))
    for call in draw.sample(doomed, len(doomed)):
        call.cancel()
    assert [call.result().token_ids for call in spared] == [expected] * 10
    wait_until(lambda: finished(triton, "cancelled") == before + 300)


def test_client_that_stops_reading_delays_nobody_and_is_cancelled_when_it_goes(triton):
    before = finished(triton, "cancelled")
    generated = triton.metric("vllm:generation_tokens_total")
    stuck = http.client.HTTPConnection(triton.http_address)
    stuck.connect()
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    body = {"text_input": "Hi", "stream": True, "return_logprobs": True, "logprobs": 20, "n": 8, **ENDLESS}
    stuck.request("POST", "/v2/models/llm/generate_stream", json.dumps(body))
    # Some 7 MB, which is more than the sockets between the two can hold.
    wait_until(lambda: triton.metric("vllm:generation_tokens_total") > generated + 5000)
    assert triton.generate("Hello", max_tokens=30, ignore_eos=True).num_tokens == 30
    stuck.close()
    wait_until(lambda: finished(triton, "cancelled") == before + 1)


def test_memory_and_shared_memory_stay_flat_over_thousands_of_streams(triton):
    stub = triton.stub()
    (region,) = {m.path for m in stub.memory_maps() if m.path.startswith("/dev/shm/")}

    def wave():
        good = Request("Hello " * 20, {"max_tokens": 3, "ignore_eos": True})
        bad = [Request("Hello " * 2000, {"top_k": 0.5}), Request([10**6] * 500)]
        for _ in range(4):
            results = send_all(triton, [good, good, *bad] * 64)
            assert sum(isinstance(result, BulkheadError) for result in results) == 128
        triton.wait_until_idle()
        return stub.memory_info().rss, os.stat(region).st_size, stub.num_fds()

    memory, shared, descriptors = wave()
    for _ in range(3):
        after = wave()
    assert after[0] - memory < 3 << 20
    assert after[1:] == (shared, descriptors)


def test_chunks_joined_equal_the_whole_text_when_characters_span_tokens(triton):
    spelled = {"structured_outputs": {"regex": "(é|語|🙂| a){40}"}, "seed": 2, "max_tokens": 200}
    whole = triton.generate("Hello", stream=False, **spelled)
    assert whole.num_tokens > len(whole.text) and "\ufffd" not in whole.text
    assert triton.generate("Hello", **spelled).text == whole.text


def test_no_part_of_a_stop_string_is_sent(triton):
    forced = {"structured_outputs": {"choice": ["one ST two STOP three"]}, "max_tokens": 50}
    answer = triton.generate("Hello", stop="STOP", **forced)
    assert (answer.text, answer.finish_reason) == ("one ST two ", "stop")
