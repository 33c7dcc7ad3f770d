"""From a name to the servers behind it."""

import ipaddress
import socket


def is_name(target: str) -> bool:
    """Whether `target` may stand for several servers. gRPC's other forms, such as `unix:`, do not."""
    host, _, port = target.rpartition(":")
    if not (host and port.isdecimal()) or host == "localhost" or ":" in host:
        return False
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def resolve(target: str) -> list[str]:
    """One address for each server, or none if the name is not known now. It blocks."""
    if not is_name(target):
        return [target]
    host, _, port = target.rpartition(":")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    v4 = sorted({f"{address[0]}:{port}" for family, *_, address in found if family == socket.AF_INET})
    v6 = sorted({f"[{address[0]}]:{port}" for family, *_, address in found if family == socket.AF_INET6})
    # One of each is one server, and gRPC finds out on which of them it listens.
    return [target] if len(v4) == len(v6) == 1 else v4 or v6
