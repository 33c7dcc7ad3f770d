"""Choosing ports, and finding a busy one before a model is loaded for nothing."""

import errno
import socket
from collections.abc import Mapping
from contextlib import ExitStack

from bulkhead.errors import InvalidArgument, Unavailable


def claim_ports(host: str, wanted: Mapping[str, int]) -> dict[str, int]:
    """Check that each port, named as in `--NAME-port`, can be listened on. 0 asks for a free one."""
    ports = {}
    with ExitStack() as held:
        for name, port in wanted.items():
            if not 0 <= port <= 65535:
                raise InvalidArgument(f"--{name}-port must be between 0 and 65535, not {port}")
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                listener = held.enter_context(socket.create_server((host, port), family=family))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise Unavailable(
                        f"port {port} on {host} is in use; pick another with --{name}-port"
                    ) from None
                raise InvalidArgument(f"cannot listen on {host} port {port}: {error.strerror}") from None
            ports[name] = listener.getsockname()[1]
    return ports


def reachable(host: str, port: int) -> str:
    """The `host:port` at which this machine reaches a server that listens there."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
