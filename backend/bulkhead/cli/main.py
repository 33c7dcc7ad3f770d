"""Choosing the subcommand, and turning its errors into one line."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from bulkhead.cli.terminal import say
from bulkhead.errors import BulkheadError
from bulkhead.libraries import blame_library
from bulkhead.values import unknown

COMMANDS = {
    "serve": "serve a model, or a model repository, with Triton",
    "gateway": "serve an OpenAI-style API in front of a running server",
    "generate": "continue a prompt, with no server",
    "chat": "chat with a running server",
    "status": "show a running server's models, ranks, queue and speed",
    "probe": "fail if a model has unloaded or its stub has died: a liveness probe",
    "load": "load a model of a running server's repository",
    "unload": "unload a model of a running server",
    "reload": "replace a model of a running server with a new copy",
    "inspect": "say whether a model is served, and how much memory it needs",
    "doctor": "check that this machine can serve",
    "bench": "measure the throughput and latency of a running server",
    "drill": "freeze and kill parts of a server of its own, and show what clients saw",
    "incidents": "list the incident reports, or show one",
    "init": "write a model into a model repository",
    "install-backend": "install Bulkhead into Triton's backend directory",
    "tritonserver": "run tritonserver itself, with your own flags",
}
"""Each is the module of that name, with `_` for `-`, imported only when it runs."""

_EXTRAS = {"grpc": "client", "prometheus_client": "client", "tritonclient": "client"}
_EXTRAS |= {"aiohttp": "bench", "matplotlib": "bench"}
_EXTRAS |= dict.fromkeys(("fastapi", "starlette", "uvicorn", "uvloop"), "openai")


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if name == "--version":
        print("bulkhead", metadata.version("triton-bulkhead"))
        return 0
    if name not in COMMANDS:
        say(f"bulkhead: {unknown('command', name, COMMANDS).reason}")
        return 2
    try:
        return import_module(f"bulkhead.cli.{name.replace('-', '_')}").main(rest) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Else the interpreter complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if (cause := _describe(blame_library(error) or error)) is None:
            raise
    say(f"bulkhead {name}: {' '.join(cause.splitlines())}")
    return 1


def _describe(error: Exception) -> str | None:
    """None for an error that nobody foresaw, which keeps its traceback."""
    if isinstance(error, BulkheadError):
        return error.reason
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if isinstance(error, ModuleNotFoundError) and (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
        return f"this command needs {error.name}; run: pip install 'triton-bulkhead[{extra}]'"
    return None


def _usage() -> str:
    lines = [f"  {name:<17}{summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: bulkhead COMMAND ...", "", *lines, "", "bulkhead COMMAND --help tells more."])
