"""What `serve` prints: the summary, and the lines of Triton's log that are worth reading."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from urllib.parse import quote

from bulkhead.cli.terminal import printable, say
from bulkhead.launch import Server, access
from bulkhead.launch.api_key import key_notice
from bulkhead.launch.gateway import Gateway
from bulkhead.server.launcher_channel import LOG_MARK, LoadReport
from bulkhead.tasks import Task

_LOG_LINE = re.compile(r"([IWE])\d{4} (\d\d:\d\d:\d\d)\.\d+ \d+ \S+\] (.*)")
_FIRST_REQUESTS: dict[Task, dict[str, object]] = {
    "generate": {"text_input": "The capital of France is", "max_tokens": 20, "temperature": 0},
    "embed": {"embedding_request": json.dumps({"input": "Paris is the capital of France."})},
    "score": {"score_request": json.dumps({"query": "Where is Paris?", "document": "Paris is in France."})},
    "classify": {"classification_request": json.dumps({"input": "I loved Paris."})},
}
_RED_PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAEUlEQVR42mP8z4AdMDEMKQkAzUEBD7t4NqoAAAAASUVORK5CYII="
)
_IMAGE_PARTS = [{"type": "image"}, {"type": "text", "text": "What colour is this?"}]
_IMAGE_REQUEST = {
    "messages": json.dumps([{"role": "user", "content": _IMAGE_PARTS}]),
    "image": _RED_PNG,
    "exclude_input_in_output": True,
    "max_tokens": 20,
    "temperature": 0,
}


class LogFilter:
    """Passes our own lines and tracebacks; once serving, also Triton's errors and what models print."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._shows_plain_lines = False
        self._serving = False

    def show(self, line: str) -> None:
        line = line.rstrip("\n")
        if self._verbose:
            say(line)
        elif entry := _LOG_LINE.fullmatch(line):
            level, clock, message = entry.groups()
            # Triton quotes its messages as JSON. One that is not quoted opens a table.
            self._shows_plain_lines = self._serving and message.startswith('"')
            with contextlib.suppress(ValueError):
                message = str(json.loads(message))
            if message.startswith(LOG_MARK):
                say(f"{clock}{message.removeprefix(LOG_MARK)}")
            elif level == "E" and self._serving:
                say(f"{clock} Triton: {message}")
        else:
            self._shows_plain_lines |= line.startswith("Traceback (")
            if self._shows_plain_lines and line and not line.startswith("Signal ("):
                say(line)

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = self._shows_plain_lines = serving


def summarize(server: Server, gateway: Gateway | None, restricted: bool) -> None:
    models = server.loaded()
    lines = [f"Ready: {_describe(model)}" for model in models] or ["Ready, with no Bulkhead model loaded"]
    lines += [
        f"  HTTP     http://{server.http_address}",
        f"  gRPC     {server.grpc_address}",
        f"  metrics  http://{server.metrics_address}/metrics",
    ]
    if gateway:
        lines += [f"  OpenAI   http://{gateway.address}/v1", *key_notice(server.host, gateway.port)]
    if not access.is_loopback(server.host):
        ports = ", ".join(map(str, server.ports.values()))
        lines.append(f"Ports {ports} on {server.host} are open without a key, for inference and metrics.")
        if not restricted:
            lines.append("So is Triton's load call, with which a caller can run any code on this machine.")
    if restricted:
        keyed = os.environ.get(access.KEY_VARIABLE)
        way = (
            f"need the header {access.KEY_HEADER}"
            if keyed
            else f"are shut; set {access.KEY_VARIABLE} to use them"
        )
        lines.append(f"Model control, shared memory, logging and tracing {way}.")
    if models:
        lines += ["Try:", *_curl_lines(server.http_address, models)]
    print(printable("\n".join(lines)), flush=True)


def _curl_lines(address: str, models: list[LoadReport]) -> Iterator[str]:
    """One for each kind of request, to the first model that takes it."""
    names: dict[str, str] = {}
    for model in models:
        task: Task = next(iter(model.info.tasks), "generate")
        names.setdefault(json.dumps(_FIRST_REQUESTS[task]), model.name)
        if task == "generate" and model.info.max_images:
            names.setdefault(json.dumps(_IMAGE_REQUEST), model.name)
    # Without -g, curl takes the brackets of an IPv6 address for a range.
    curl = ["curl", "-g"] if "[" in address else ["curl"]
    for body, name in names.items():
        yield "  " + shlex.join([*curl, f"http://{address}/v2/models/{quote(name)}/generate", "-d", body])


def _describe(model: LoadReport) -> str:
    info = model.info
    ranks = "1 rank" if info.ranks == 1 else f"{info.ranks} ranks"
    if model.standby:
        ranks += " with standby"
    cache = f", KV cache {info.kv_tokens:,} tokens" if info.kv_tokens else ""
    images = ", takes images" if info.max_images and "generate" in info.tasks else ""
    cut = tasks = ""
    if info.tasks[:1] != ("generate",):
        tasks = f", tasks: {', '.join(info.tasks)}"
        cut = f" (texts are cut to {model.max_pooled_tokens:,})" if model.max_pooled_tokens else ""
    return (
        f"{model.name} on {info.device}, {ranks}, {info.weight_bytes / 2**20:,.0f} MiB of weights, "
        f"context {info.max_model_len:,} tokens{cut}{cache}{images}{tasks}"
    )
