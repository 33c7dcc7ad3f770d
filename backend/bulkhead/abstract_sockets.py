"""Names in the abstract socket namespace, by which processes announce themselves.

Such a name needs no file, belongs to one network namespace, and vanishes when its process ends.
"""

import re
import socket
from pathlib import Path


def bind(name: str) -> socket.socket:
    """The name is held until the socket is closed. Raises OSError if it is taken."""
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0{name}")
    except OSError:
        holder.close()
        raise
    return holder


def bound_names(pattern: str) -> list[re.Match[str]]:
    """The names of all processes that match as a whole. There are none where /proc does not show them."""
    try:
        return list(re.finditer(rf" @{pattern}\n", Path("/proc/net/unix").read_text("latin-1")))
    except OSError:
        return []
