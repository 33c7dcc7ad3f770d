"""Spans reach a collector that the test runs on loopback."""

import signal
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bulkhead.errors import InvalidArgument
from bulkhead.launch.traces import check_endpoint
from tests.gateway.helpers import health, standalone_gateway
from tests.servers import http_call

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = "the-prompts-own-words"


@contextmanager
def collector():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if self.path == "/v1/traces":
                bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_spans_continue_the_clients_trace_and_hold_no_prompt(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    ask = {"model": "llm", "input": SECRET, "max_output_tokens": 5, "ignore_eos": True, "stream": True}
    with (
        collector() as (url, bodies),
        standalone_gateway(server.serve.grpc_address, f"--otlp-traces-endpoint={url}") as (process, address),
    ):
        for flags in ("01", "00"):
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
            assert http_call(address, "POST", "/v1/responses", ask, headers)[0] == 200
        status, text = http_call(
            address, "POST", "/v1/responses", ask | {"top_k": SECRET}, {"traceparent": "?"}
        )
        assert status == 400 and SECRET in text
        assert http_call(address, "GET", f"/{SECRET}")[0] == 404 and health(address)[0] == 200
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    assert SECRET.encode() not in b"".join(bodies)
    exports = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for body in bodies]
    call, request, failed_call, failed, lost = [
        span for each in exports for span in each.scope_spans[0].spans
    ]
    assert (request.name, request.trace_id.hex(), request.parent_span_id.hex()) == (
        "POST /v1/responses",
        TRACE,
        PARENT,
    )
    assert (call.name, call.trace_id.hex(), call.parent_span_id) == ("chat llm", TRACE, request.span_id)
    assert attributes(call)["gen_ai.usage.output_tokens"] == 5
    assert failed.trace_id.hex() != TRACE and attributes(failed)["http.response.status_code"] == 400
    assert attributes(failed_call)["error.type"] == "INVALID_ARG"
    assert (lost.name, attributes(lost)["http.response.status_code"]) == ("GET", 404)


@pytest.mark.parametrize("url", ["", "127.0.0.1:4318", "grpc://127.0.0.1:4317", "http://127.0.0.1:port"])
def test_endpoint_must_be_an_http_url(url):
    with pytest.raises(InvalidArgument, match="OTLP/HTTP"):
        check_endpoint(url)
