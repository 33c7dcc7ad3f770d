"""The flags that say where a server and its model are. They are spelled as `serve` spells them.

Every command that talks to a server takes all of them, so that one line of flags suits each.
"""

import argparse
import re
from typing import Any

from bulkhead.errors import InvalidArgument
from bulkhead.launch.ports import reachable
from bulkhead.values import integer, show

HOST = "127.0.0.1"
PORTS = {"http": 8000, "grpc": 8001, "metrics": 8002}
GRPC_ADDRESS = f"{HOST}:{PORTS['grpc']}"
MODEL_NAME = "llm"
MODEL_NAME_HELP = f"the model's name under Triton (default: {MODEL_NAME})"


def add_address(parser: argparse.ArgumentParser, host_help: str = "the server's address") -> None:
    group = parser.add_argument_group("address", "Every command takes these, and uses those that it needs.")
    group.add_argument("--host", default=HOST, help=f"{host_help} (default: %(default)s)")
    for name, usual in PORTS.items():
        group.add_argument(f"--{name}-port", default=usual, metavar="PORT", help="default: %(default)s")
    group.add_argument("--openai-port", metavar="PORT", help="the gateway's")
    line = "a replica's gRPC address, in place of --host and --grpc-port; may be repeated"
    group.add_argument("--server", action=_AddServer, default=GRPC_ADDRESS, metavar="HOST:PORT", help=line)
    parser.set_defaults(servers=[])


class _AddServer(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        namespace.servers = [*namespace.servers, value]


def port(options: argparse.Namespace, name: str) -> int:
    return integer(1, 65535)(f"--{name}-port", getattr(options, f"{name}_port"))


def host(options: argparse.Namespace) -> str:
    given: str = options.host.strip("[]")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*", given, re.ASCII):
        raise InvalidArgument(f"--host takes a name or an address with no scheme or port, not {given!r}")
    return given


def address(options: argparse.Namespace, name: str) -> str:
    """That port of `--host`."""
    return reachable(host(options), port(options, name))


def servers(options: argparse.Namespace) -> list[str]:
    """The gRPC address of each replica."""
    for server in options.servers:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", server, re.ASCII)
        if not found or not 1 <= int(found[1]) <= 65535:
            raise InvalidArgument(f"--server must be the HOST:PORT of Triton's gRPC, not {show(server)}")
    return list(dict.fromkeys(options.servers)) or [address(options, "grpc")]


def metrics_addresses(options: argparse.Namespace) -> dict[str, str]:
    """The address of each replica's metrics, by its gRPC address."""
    found = {each: f"{each.rpartition(':')[0]}:{port(options, 'metrics')}" for each in servers(options)}
    if len(set(found.values())) < len(found):
        raise InvalidArgument("replicas on one host differ in --metrics-port; name one of them at a time")
    return found
