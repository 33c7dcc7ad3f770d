"""What the gateway's tests share: models, the official client, and a way to pause a model."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager

import anthropic
import openai

from bulkhead.client import AsyncClient, Request, fetch_metrics
from bulkhead.gateway.app import make_app
from bulkhead.gateway.catalog import Catalog
from bulkhead.gateway.middleware import Middleware
from tests.gateway.test_middleware import Caller
from tests.servers import BULKHEAD, http_call, wait_until

API_KEY, ADMIN_KEY = "sk-open-sesame", "admin-sesame"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "extra_body": {"ignore_eos": True}}
ENDLESS = {"max_tokens": 60_000, **GREEDY}
MARKERS = {"<tool_call>": 259, "</tool_call>": 260, "<|python_tag|>": 261}
"""Special tokens of the models `hermes` and `llama`."""
FAILS_AFTER_A_TOKEN = {"structured_outputs": {"choice": ["ab"]}, "allowed_token_ids": [ord("a") - 33]}
LIGHT_SETTINGS = {"dtype": "float32", "standby": False, "threads": 1, "hang_timeout_s": 300}


def forced(text):
    return {"structured_outputs": {"choice": [text]}}


def hermes_call(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def connect_anthropic(address, **key):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=f"http://{address}", **key, max_retries=0, timeout=120, http_client=direct
    )


def connect(address, key=API_KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"http://{address}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct
    )


def openai_address(output):
    return re.search(r"^  OpenAI +http://(\S+)/v1$", output, re.MULTILINE)[1]


def health(address, path="/health"):
    status, text = http_call(address, "GET", path)
    return status, json.loads(text).get("models")


def text_of(chunks):
    return "".join(choice.text for chunk in chunks for choice in chunk.choices)


def raw_request(address, body=b"", path="/v1/completions", headers=None):
    """An open socket on which a request, or the start of one, has been sent."""
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=60)
    headers = f"Content-Length: {len(body)}" if headers is None else headers
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {API_KEY}\r\n{headers}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def status_on(connection):
    return int(connection.recv(12, socket.MSG_WAITALL).split()[1])


@contextmanager
def standalone_gateway(grpc_address, *flags):
    """`bulkhead gateway` with no key, as its process and its address."""
    command = [*BULKHEAD, "gateway", f"--server={grpc_address}", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, openai_address(process.stdout.readline() + process.stdout.readline())
        finally:
            process.kill()


class GatewayServer:
    """A running `bulkhead serve --openai-port`."""

    def __init__(self, serve):
        self.serve = serve
        self.address = openai_address(serve.output)
        self.client = connect(self.address)
        self.anthropic = connect_anthropic(self.address, api_key=API_KEY)

    def post(self, path, body):
        status, text = http_call(self.address, "POST", path, body, {"Authorization": f"Bearer {API_KEY}"})
        return status, text if text.startswith(("data: ", "event: ")) else json.loads(text)

    def prompt_of(self, path, body):
        """The text that the model is given for this request, seen from a gateway in this process."""
        prompts = []

        class Watching(AsyncClient):
            def stream(self, request):
                prompts.append(request.prompt)
                return super().stream(request)

        async def post():
            async with Watching(self.serve.grpc_address) as client:
                app = Middleware(make_app(client, Catalog(client, [body["model"]])), None)
                caller = Caller(
                    app,
                    json.dumps(body | {"max_output_tokens" if "input" in body else "max_tokens": 1}).encode(),
                    path=path,
                )
                await caller.task
                assert caller.sent[0]["status"] == 200, caller.sent

        def tokenize(prompt):
            return self.serve.client.generate(Request(prompt, model=body["model"], tokenize={}))

        asyncio.run(post())
        return tokenize(tokenize(prompts[0]).token_ids).text

    def metric(self, name, model="llm", **labels):
        return fetch_metrics(self.serve.metrics_address).total(name, model=model, **labels)

    def open_requests(self, model="llm"):
        page = fetch_metrics(self.serve.metrics_address)
        return sum(page.total(f"bulkhead_requests_{kind}", model=model) for kind in ("running", "waiting"))

    def rank(self, model="llm"):
        return wait_until(lambda: fetch_metrics(self.serve.metrics_address).rank_pids(model))[0]

    @contextmanager
    def paused(self, model="llm"):
        rank = self.rank(model)
        os.kill(rank, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(rank, signal.SIGCONT)

    def control(self, verb, model):
        path = f"/v2/repository/models/{model}/{verb}"
        assert http_call(self.serve.http_address, "POST", path, headers={"admin-key": ADMIN_KEY})[0] == 200
