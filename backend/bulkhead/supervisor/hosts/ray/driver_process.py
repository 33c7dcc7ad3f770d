"""The driver's process: it joins a cluster or starts one, and places actors when the stub asks."""

import logging
import os
import secrets
import socket
from typing import TypeVar

from msgspec import msgpack

from bulkhead.errors import Unavailable
from bulkhead.ipc.framing import HEADER
from bulkhead.supervisor.hosts.ray import wire

Message = TypeVar("Message")
_OBJECT_STORE_BYTES = 80 << 20
"""About the least that Ray takes. Nothing is put there."""
_PRIVATE_CLUSTER_ENV = {
    # Despite its name, this is what keeps Ray on loopback on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Ranks inherit their actor's niceness.
    "RAY_worker_niceness": "0",
    # The ranks size their memory themselves, and Ray would kill the actor of a host that is nearly full.
    "RAY_memory_monitor_refresh_ms": "0",
    # Otherwise every user of this machine could run code through its ports.
    "RAY_AUTH_MODE": "token",
}


def disable_dashboard() -> None:
    """Keep a head node that this process starts from making outside connections.

    With the dashboard and usage reporting both off, Ray still starts the dashboard's process, which
    asks three cloud metadata addresses where it is. No option stops that.
    """
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server"):
        raise RuntimeError(
            "this version of Ray cannot be kept on loopback; use ray start, and set RAY_ADDRESS"
        )
    Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]


def _join(join: wire.JoinCluster, folder: str) -> None:
    # Ray reads its environment as it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not join.address:
        os.environ.update(_PRIVATE_CLUSTER_ENV, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    if join.address:
        ray.init(join.address, logging_level=logging.ERROR)
        return
    disable_dashboard()
    ray.init(
        "local",
        logging_level=logging.ERROR,
        include_dashboard=False,
        num_cpus=join.stages * join.tp_size * join.threads,
        num_gpus=0 if join.resource == "CPU" else None,
        # Ray asks Google's metadata address about any TPU that it finds.
        resources={"TPU": 0},
        object_store_memory=_OBJECT_STORE_BYTES,
        _temp_dir=folder,
    )


def run(folder: str) -> None:
    """`folder` is for a private cluster's files."""
    sock = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    stream = sock.makefile("rb")

    def receive(kind: type[Message]) -> Message:
        if not (header := stream.read(HEADER.size)):
            os._exit(0)
        return msgpack.decode(stream.read(wire.body_size(header)), type=kind)

    def send(item: wire.Joined | wire.Waiting | wire.Reserved | wire.Placed | wire.ErrorReply) -> None:
        sock.sendall(wire.frame(wire.DriverEvent(item)))

    join = receive(wire.JoinCluster)
    try:
        _join(join, folder)
    except Exception as error:
        verb = "joined" if join.address else "started"
        return send(wire.ErrorReply(f"cannot be {verb}: {' '.join(str(error).split())[:500]}"))
    from bulkhead.supervisor.hosts.ray.node_placement import NodePlacement

    placement = NodePlacement(join)
    send(wire.Joined())
    while True:
        command = receive(wire.Reserve)
        try:
            placement.reserve(command, lambda reason: send(wire.Waiting(reason)))
            send(wire.Reserved())
            send(wire.Placed(placement.start_actors(command.start_timeout_s)))
        except Unavailable as error:
            send(wire.ErrorReply(error.reason))
