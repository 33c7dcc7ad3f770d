"""The fork server: a process that imports torch once, and forks a rank whenever its host asks for one.

A rank then starts in milliseconds, and shares the libraries' memory. The fork server touches no device
and runs no thread, so it is safe to fork. It dies with its host, and its ranks die with it.
"""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import runpy
import selectors
import signal
import socket
import sys
import traceback
from typing import Any, NoReturn

import msgspec

from bulkhead.ipc.messages import RankDescriptors, SpawnRequest
from bulkhead.ipc.progress_board import ProgressBoard

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_libc = ctypes.CDLL(None, use_errno=True)


def _set_up_process(name: str, parent: int) -> None:
    _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
    # The kernel sends this SIGKILL, so it also ends a process that is stopped or stuck in native code.
    if _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot tie this process's life to its parent's")
    if os.getppid() != parent:
        os._exit(1)


def _worker_class(name: str) -> Any:
    module, _, attribute = name.rpartition(":")
    if module.endswith(".py"):
        return runpy.run_path(module)[attribute]
    return getattr(importlib.import_module(module), attribute)


def _run_rank(spawn_request: SpawnRequest, files: RankDescriptors, parent: int) -> NoReturn:
    from bulkhead.worker.command_loop import Channel, serve
    from bulkhead.worker.distributed.flight_recorder import start_flight_recorder_reader

    status = 1
    try:
        _set_up_process(f"bulkhead-rank{spawn_request.rank_info.rank}", parent)
        if gpus := spawn_request.rank_info.gpus:
            # CUDA starts up on every GPU that it sees, and a wedged one can hang that.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        faulthandler.enable(files.stacks)
        faulthandler.register(signal.SIGUSR1, files.stacks)
        board = ProgressBoard(files.board)
        worker_class = _worker_class(spawn_request.worker_cls or "bulkhead.worker.worker:Worker")
        worker = worker_class(spawn_request.rank_info, board, socket.socket(fileno=files.memory_channel))
        start_flight_recorder_reader(
            socket.socket(fileno=files.flight_recorder),
            worker.recent_collectives,
            # An error that says nothing leaves only the device's own state to judge by.
            lambda: worker.spoils_memory(Exception()),
        )
        serve(worker, Channel(socket.socket(fileno=files.channel)), board)
    except (EOFError, ConnectionError):
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        # No interpreter shutdown: tearing down a process group can hang.
        os._exit(status)


def _tell(descriptor: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(descriptor, b"%d" % number)


def _serve_spawn_requests(requests: socket.socket) -> None:
    status_channels: dict[int, int] = {}
    woken, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    watched = selectors.PollSelector()
    for source in (requests, woken):
        watched.register(source, selectors.EVENT_READ)
    while True:
        # This wait ends with the host.
        ready = [key.fileobj for key, _ in watched.select()]
        if woken in ready:
            os.read(woken, 4096)
        while status_channels and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            _tell(status_channels[ended[0]], os.waitstatus_to_exitcode(ended[1]))
            os.close(status_channels.pop(ended[0]))
        if requests not in ready:
            continue
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, len(RankDescriptors._fields))
        if not request:
            return
        files, fork_server = RankDescriptors(*descriptors), os.getpid()
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            inherited = (requests.detach(), woken, waker, files.status_channel, *status_channels.values())
            for descriptor in inherited:
                os.close(descriptor)
            _run_rank(msgspec.json.decode(request, type=SpawnRequest), files, fork_server)
        status_channels[pid] = files.status_channel
        _tell(files.status_channel, pid)
        for descriptor in set(files) - {files.status_channel}:
            os.close(descriptor)


def main(parent: int, requests: int) -> None:
    _set_up_process("bulkhead-fork", parent)
    # A terminal or a service manager signals the whole group, and open streams still need their ranks.
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(ignored, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # Frozen objects are never scanned, so the ranks leave their pages shared and pause for less.
    gc.disable()
    for module in ("command_loop", "distributed.flight_recorder"):
        importlib.import_module(f"bulkhead.worker.{module}")
    gc.freeze()
    gc.enable()
    # The host may have left with requests unanswered.
    with contextlib.suppress(ConnectionError):
        _serve_spawn_requests(socket.socket(fileno=requests))
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
