"""A rank's process. Nothing heavy is imported until it is sure to die with its host."""

import ctypes
import faulthandler
import importlib
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import msgspec

from bulkhead.board import TICKS, Board
from bulkhead.messages import Birth

_PR_SET_PDEATHSIG = 1
_IMPORT_NICENESS = 5


def _die_with(parent: int) -> None:
    # The kernel sends this SIGKILL, so it also ends a rank that is stopped or stuck in native code.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot tie the rank's life to its host's")
    if os.getppid() != parent:
        os._exit(1)


def _import(gently: bool) -> None:
    # Niceness belongs to a thread and cannot be taken back without privileges. So a thread of its
    # own does the second or two of importing, during which other ranks may be serving.
    if gently:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), max(os.nice(0), _IMPORT_NICENESS))
    importlib.import_module("bulkhead.worker.serving")


def _worker_class(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py"):
        return runpy.run_path(place)[attribute]
    return getattr(importlib.import_module(place), attribute)


def main() -> None:
    birth = msgspec.json.decode(sys.argv[1], type=Birth)
    _die_with(birth.parent)
    # A terminal or a service manager signals the whole group, and open streams still need their ranks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    faulthandler.enable(birth.stacks)
    faulthandler.register(signal.SIGUSR1, birth.stacks)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    board = Board(birth.board)
    with ThreadPoolExecutor(1) as importer:
        importing = importer.submit(_import, birth.gently)
        # Importing from a slow disk is progress too.
        while not wait([importing], 0.2).done:
            board.cells[TICKS] = len(sys.modules)
        importing.result()

    from bulkhead.worker.serving import Channel, serve
    from bulkhead.worker.witness import start_witness

    worker_class = _worker_class(birth.worker_cls or "bulkhead.worker.worker:Worker")
    worker = worker_class(birth.place, board, socket.socket(fileno=birth.lifeline))
    start_witness(socket.socket(fileno=birth.witness), worker.recent_collectives)
    serve(worker, Channel(socket.socket(fileno=birth.channel)), board)


if __name__ == "__main__":
    # No interpreter shutdown: tearing down a process group can hang.
    try:
        main()
    except (EOFError, ConnectionError):
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
