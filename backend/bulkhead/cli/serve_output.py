"""What `serve` prints: the summary, and the lines of Triton's log that are worth reading."""

import contextlib
import json
import os
import re
import shlex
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

    def start_serving(self) -> None:
        self._serving = self._shows_plain_lines = True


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
        url = f"http://{server.http_address}/v2/models/{quote(models[0].name)}/generate"
        body = json.dumps(_FIRST_REQUESTS[next(iter(models[0].info.tasks), "generate")])
        # Without -g, curl takes the brackets of an IPv6 address for a range.
        curl = ["curl", "-g"] if "[" in url else ["curl"]
        lines += ["Try:", "  " + shlex.join([*curl, url, "-d", body])]
    print(printable("\n".join(lines)), flush=True)


def _describe(model: LoadReport) -> str:
    info = model.info
    ranks = "1 rank" if info.ranks == 1 else f"{info.ranks} ranks"
    if model.standby:
        ranks += " with standby"
    cache = f", KV cache {info.kv_tokens:,} tokens" if info.kv_tokens else ""
    tasks = "" if info.tasks[:1] == ("generate",) else f", tasks: {', '.join(info.tasks)}"
    return (
        f"{model.name} on {info.device}, {ranks}, {info.weight_bytes / 2**20:,.0f} MiB of weights, "
        f"context {info.max_model_len:,} tokens{cache}{tasks}"
    )
