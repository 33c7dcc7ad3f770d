"""The messages between the supervisor and its Ray driver, and between it and its nodes.

A frame is a 4-byte length and then MessagePack, decoded into these types and no others.
"""

import asyncio
from typing import Any, Literal, TypeVar

from msgspec import DecodeError, Struct, msgpack

from bulkhead.ipc.framing import HEADER
from bulkhead.ipc.messages import RankInfo
from bulkhead.ipc.progress_board import Progress
from bulkhead.supervisor.hosts.base import Condition

MAX_FRAME_BYTES = 1 << 20
_MAX_UNSENT_BYTES = 16 * MAX_FRAME_BYTES
Message = TypeVar("Message")
Resource = Literal["CPU", "GPU"]


class ErrorReply(Struct, tag=True):
    reason: str


class JoinCluster(Struct):
    """The first frame to the driver."""

    address: str | None
    """None for a private cluster."""
    stages: int
    tp_size: int
    """The number of ranks in one stage."""
    resource: Resource | None
    """None: GPUs if the cluster has any."""
    threads: int
    secret: bytes

    def __repr__(self) -> str:
        return f"JoinCluster({self.address!r})"


class Reserve(Struct):
    """Release the nodes reserved so far, and reserve a full set."""

    wait_s: float
    """How long to wait for free resources."""
    start_timeout_s: float
    """How long the actors may then take to start."""
    tp_sizes: list[int]
    """The largest first. A later one is taken only once `wait_s` is over."""
    num_retired: dict[str, int]
    """By node, how many devices must not be used. Ray may grant just those, so as many more are reserved."""


class Joined(Struct, tag=True):
    pass


class Waiting(Struct, tag=True):
    reason: str


class Reserved(Struct, tag=True):
    pass


class NodeAddress(Struct):
    """A node that listens for the supervisor."""

    address: str
    port: int
    ranks: list[int]
    gpus: list[str] = []
    """Those that Ray has granted."""


class Placed(Struct, tag=True):
    nodes: list[NodeAddress]


class DriverEvent(Struct):
    """From the driver."""

    item: Joined | Waiting | Reserved | Placed | ErrorReply


class Poll(Struct, tag=True):
    """Asks for nothing but the report."""


class Start(Struct, tag=True):
    """`number` identifies the rank's process and its channel, and is never used again."""

    number: int
    rank_info: RankInfo
    worker_cls: str | None


class RetainMemory(Struct, tag=True):
    number: int


class ShareMemory(Struct, tag=True):
    number: int


class Dump(Struct, tag=True):
    number: int
    timeout_s: float


class Kill(Struct, tag=True):
    number: int
    timeout_s: float


class Release(Struct, tag=True):
    pass


NodeCommand = Poll | Start | RetainMemory | ShareMemory | Dump | Kill | Release


class NodeCall(Struct, array_like=True):
    """Any call renews the node's lease. One with no command does nothing else."""

    call_id: int = 0
    command: NodeCommand | None = None


class Started(Struct, tag=True):
    pid: int


class Dumped(Struct, tag=True):
    stack: str | None
    collectives: list[dict[str, Any]]
    device_failed: bool | None
    aborted: bool


Result = Started | Dumped | ErrorReply | None


class RankStatus(Struct, array_like=True, frozen=True):
    condition: Condition
    exit_reason: str | None
    progress: Progress


class NodeReport(Struct, array_like=True):
    """The status of a node's ranks, by number. It is a heartbeat, or the reply to the call with `call_id`."""

    states: dict[int, RankStatus]
    call_id: int = 0
    result: Result = None


def frame(message: Struct) -> bytes:
    body = msgpack.encode(message)
    return HEADER.pack(len(body)) + body


def body_size(header: bytes) -> int:
    size: int = HEADER.unpack(header)[0]
    if size > MAX_FRAME_BYTES:
        raise ConnectionError(f"it sent a frame of {size:,} bytes, and the limit is {MAX_FRAME_BYTES:,}")
    return size


def send(writer: asyncio.StreamWriter, message: Struct) -> None:
    """Never blocks. A peer that does not read is cut off, which the reader then finds."""
    if writer.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
        writer.transport.abort()
    if not writer.is_closing():
        writer.write(frame(message))


async def receive(reader: asyncio.StreamReader, kind: type[Message]) -> Message:
    """Raises `OSError`."""
    try:
        body = await reader.readexactly(body_size(await reader.readexactly(HEADER.size)))
        return msgpack.decode(body, type=kind)
    except asyncio.IncompleteReadError:
        raise ConnectionError("it closed the connection") from None
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConnectionError(f"it sent a frame that cannot be read: {error}") from None
