"""`bulkhead probe`: the liveness probe. It sends no request, so a full queue cannot fail it.

When a stub dies, Triton goes on showing its last metrics, and before release 26.01 calls its model ready.
The process table tells at once, so the probe runs beside the server.
"""

import contextlib
import http.client
import re
import time
from pathlib import PurePath

import psutil

from bulkhead.cli.addresses import add_address, metrics_addresses, port
from bulkhead.cli.arguments import Parser
from bulkhead.cli.terminal import one_line, show
from bulkhead.errors import InvalidArgument, Unavailable
from bulkhead.launch.healing_mark import HealingMark

_TIMEOUT_S = 10.0
_STALE_S = 30.0
_ALIVE = ("ready", "recovering")
_HALTED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD, psutil.STATUS_STOPPED)


def main(arguments: list[str]) -> None:
    parser = Parser("probe", epilog="Run it in the server's container, or on its host as the same user.")
    parser.add_argument("models", metavar="NAME", nargs="*", help="default: each one that was ever loaded")
    parser.add_argument("--name", action="append", default=[], help="the same as NAME")
    parser.add_argument(
        "--allow-healing", action="store_true", help="pass while serve reloads a model or restarts the server"
    )
    add_address(parser)
    options = parser.parse(arguments)
    where, *others = metrics_addresses(options).values()
    if others:
        raise InvalidArgument("a probe runs beside one server; give one --server")
    metrics_port = port(options, "metrics")
    try:
        _check(_fetch(where), options.models + options.name, metrics_port)
    except Unavailable:
        if not (options.allow_healing and HealingMark(metrics_port).is_set()):
            raise
        show("bulkhead serve is healing")


def _check(page: str, named: list[str], metrics_port: int) -> None:
    # Counters outlast an unload, and gauges do not.
    models = named or sorted({labels["model"] for labels, _ in _series(page, "bulkhead_steps_total")})
    if not models:
        raise Unavailable("the server has loaded no Bulkhead model")
    stubs = working_stubs(metrics_port)
    for model in models:
        states = [
            labels["state"]
            for labels, value in _series(page, "bulkhead_state")
            if labels["model"] == model and value == "1"
        ]
        if not states:
            raise Unavailable(f"model {model} is not loaded; if it was, bulkhead incidents tells why")
        # Each version and each instance of a model has a state and a stub.
        if sum(serves(stub, model) for stub in stubs) < len(states):
            raise Unavailable(f"the stub of model {model} has died or is stopped")
        if unhealthy := next((state for state in states if state not in _ALIVE), None):
            raise Unavailable(f"model {model} is in the state {unhealthy}; bulkhead incidents may tell why")
        for labels, value in _series(page, "bulkhead_heartbeat_timestamp_seconds"):
            # A new series reads 0 for an instant.
            if labels["model"] == model and float(value) and time.time() - float(value) > _STALE_S:
                raise Unavailable(f"the stub of model {model} has been stuck for over {_STALE_S:g} s")
        show(one_line(f"{model} is {states[0]}"))


def _fetch(where: str) -> str:
    # Not by bulkhead.client, whose imports take longer than all the rest.
    try:
        with contextlib.closing(http.client.HTTPConnection(where, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            if response.status != 200:
                raise ValueError(f"status {response.status}; check --metrics-port")
            return response.read().decode(errors="replace")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(f"cannot read the metrics at {where}: {error}") from None


def _series(page: str, name: str) -> list[tuple[dict[str, str], str]]:
    return [
        (dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', labels)), value)
        for labels, value in re.findall(rf"^{name}{{(.*)}} (\S+)$", page, re.MULTILINE)
    ]


def working_stubs(metrics_port: int) -> list[list[str]]:
    """The command lines of the working stubs of the server that listens there."""
    stubs = []
    for child in _server(metrics_port).children():
        with contextlib.suppress(psutil.Error):
            if child.name().startswith("triton_python_b") and child.status() not in _HALTED:
                stubs.append(child.cmdline())
    return stubs


def _server(metrics_port: int) -> psutil.Process:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.name() == "tritonserver" and any(
                held.status == psutil.CONN_LISTEN and held.laddr.port == metrics_port
                for held in process.net_connections("tcp")
            ):
                return process
    raise Unavailable(
        f"no tritonserver in sight listens on port {metrics_port}; run the probe beside it, as the same user"
    )


def serves(stub: list[str], model: str) -> bool:
    """By the path of its model.py; or, since a cloud repository's is a temporary one, by its instance."""
    return any(PurePath(word).parent.parent.name == model for word in stub[1:2]) or any(
        re.fullmatch(rf"{re.escape(model)}_\d+_\d+", word) for word in stub
    )
