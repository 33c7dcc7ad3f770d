"""Restricts Triton's control API to clients with the admin key. Its load call can upload code."""

import ipaddress
import os
import re
import secrets
from collections.abc import Sequence

from bulkhead.errors import InvalidArgument

KEY_VARIABLE = "BULKHEAD_ADMIN_KEY"
KEY_HEADER = "admin-key"
RESTRICTED = "model-repository,shared-memory,logging,trace"
HTTP_RESTRICTION, GRPC_RESTRICTION = "--http-restricted-api", "--grpc-restricted-protocol"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def restriction_flags() -> list[str]:
    """With no key in the environment a random one is used, so that nobody has access."""
    key = os.environ.get(KEY_VARIABLE) or secrets.token_hex(16)
    if not re.fullmatch(r"[\w.~+/-]+", key, re.ASCII):
        raise InvalidArgument(f"{KEY_VARIABLE} may hold only letters, digits and the signs _ . ~ + / -")
    rule = f"{RESTRICTED}:{KEY_HEADER}={key}"
    return [f"{HTTP_RESTRICTION}={rule}", f"{GRPC_RESTRICTION}={rule}"]


def admin_headers() -> dict[str, str]:
    """What a client of the control API sends."""
    key = os.environ.get(KEY_VARIABLE)
    return {KEY_HEADER: key} if key else {}


def headers_for(flags: Sequence[str], restriction: str) -> dict[str, str]:
    """The headers that open the calls which these flags of a tritonserver restrict with that one."""
    rules = re.findall(rf"{restriction}[=\n][^:\n]*:([^=\n]+)=(.*)", "\n".join(flags))
    return dict(rules)
