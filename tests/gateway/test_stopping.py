import http.client
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from tests.gateway.helpers import (
    ENDLESS,
    GREEDY,
    LIGHT_SETTINGS,
    GatewayServer,
    connect,
    health,
    raw_request,
    standalone_gateway,
    status_on,
)
from tests.servers import Serve, Triton, run_bulkhead, wait_until, wait_until_gone

SHORT = {"max_tokens": 100, "stream_options": {"include_usage": True}, **GREEDY}


def test_sigterm_to_serve_finishes_streams_refuses_new_ones_and_waits_for_no_idle_connection(checkpoint):
    flags = [f"--{key}={value}" for key, value in LIGHT_SETTINGS.items()]
    with Serve(checkpoint, "--openai-port=0", *flags, "--", "--exit-timeout-secs=600") as serve:
        server = GatewayServer(serve)
        host, port = server.address.split(":")
        with (
            server.client as client,
            closing(http.client.HTTPConnection(server.address)) as kept_alive,
            socket.create_connection((host, int(port))),
            raw_request(server.address, b"{", headers="Content-Length: 99") as half_sent,
        ):
            kept_alive.request("GET", "/health")
            kept_alive.getresponse().read()
            processes = serve.processes()
            with ThreadPoolExecutor(1) as pool, server.paused():
                stream = pool.submit(client.completions.create, model="llm", prompt="a", stream=True, **SHORT)
                wait_until(server.open_requests)
                serve.process.terminate()
                assert status_on(half_sent) == 503 and health(server.address)[0] == 503
                with pytest.raises(openai.InternalServerError, match="shutting down"):
                    client.completions.create(model="llm", prompt="a", stream=True)
            assert list(stream.result())[-1].usage.completion_tokens == 100
            assert serve.wait(30) == 0
        wait_until_gone(processes, 1)


def test_sigterm_to_serve_does_not_wait_for_the_stream_of_a_stub_that_dies_meanwhile(checkpoint):
    flags = [f"--{key}={value}" for key, value in LIGHT_SETTINGS.items()]
    with (
        Serve(checkpoint, "--openai-port=0", *flags, "--", "--exit-timeout-secs=600") as serve,
        GatewayServer(serve).client as client,
        ThreadPoolExecutor(1) as pool,
    ):
        stub = serve.stub()
        reading = pool.submit(
            list, client.completions.create(model="llm", prompt="a", stream=True, **ENDLESS)
        )
        serve.process.terminate()
        try:
            wait_until(lambda: "Stopping: " in serve.output)
            stub.kill()
            status = serve.wait(15)
            # A stub that is killed while it writes to Triton's shared memory can make Triton crash.
            crashed = re.search("tritonserver ended with status .*SIG(ABRT|SEGV)", serve.output)
            assert status == (1 if crashed else 0), serve.output
        finally:
            serve.process.send_signal(signal.SIGINT)
        assert isinstance(reading.exception(30), openai.APIError)


def test_standalone_gateway_ends_with_an_error_the_streams_that_outlast_its_exit_timeout(server):
    flags = ("--model=llm", "--exit-timeout-s=0.2")
    with (
        standalone_gateway(server.serve.grpc_address, *flags) as (process, address),
        connect(address, "any") as client,
    ):
        assert [model.id for model in client.models.list()] == ["llm", "llm:poet"]
        stream = client.completions.create(model="llm", prompt="a", stream=True, **ENDLESS)
        process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert process.wait(30) == 0
    wait_until(lambda: not server.open_requests(), 20)


def test_standalone_gateway_reports_a_server_that_starts_late_and_whose_stub_dies(checkpoint):
    triton = Triton({"llm": {"model": checkpoint, **LIGHT_SETTINGS}})
    with (
        standalone_gateway(triton.grpc_address, "--no-resume") as (process, address),
        connect(address, "any") as client,
    ):
        assert health(address)[0] == 503
        with pytest.raises(openai.InternalServerError, match="503"):
            client.completions.create(model="llm", prompt="a")
        with triton:
            wait_until(lambda: health(address) == (200, {"llm": "ready"}))
            stream = client.completions.create(model="llm", prompt="a", stream=True, **ENDLESS)
            triton.stub().kill()
            wait_until(lambda: health(address)[0] == 503)
            with pytest.raises(openai.APIError, match="no longer answers"):
                list(stream)
            with pytest.raises(openai.InternalServerError, match="503"):
                client.completions.create(model="llm", prompt="a")
        wait_until(lambda: health(address) == (503, {"llm": "unreachable"}))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0


def test_wrong_flags_are_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flag, words in ((f"--port={port}", "already in use"), ("--server=http://x", "HOST:PORT")):
            done = run_bulkhead("gateway", flag)
            assert done.returncode == 1 and words in done.stderr and done.stderr.count("\n") == 1
