"""Collectives between the CPU ranks of one host, through shared memory.

Each rank writes its part to a slot of its own, signals the others, and reads theirs. Slots alternate
between two halves: a rank reuses one only after every peer has entered the collective in between,
and so has finished reading it. POSIX semaphores carry the signals, which orders the memory on any CPU.
"""

import ctypes
import mmap
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bulkhead.worker.collectives.rendezvous import Rendezvous
from bulkhead.worker.collectives.transport import CollectiveError, Transport

_SLOT_FLOATS = 1 << 19
_LINE = 128
"""Room for a semaphore or a tag, on a cache line that nothing else uses."""
_SPIN_S = 0.002
_NAP_S = 0.1

_libc = ctypes.CDLL(None)
# These two never block, so they skip the cost of giving up the GIL.
_post, _try_wait = ctypes.PyDLL(None).sem_post, ctypes.PyDLL(None).sem_trywait


def _size(ranks: int) -> int:
    return _LINE * (1 + ranks * ranks + 2 * ranks) + 2 * ranks * _SLOT_FLOATS * 4


def _open(path: str, token: str, size: int) -> mmap.mmap | None:
    try:
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), size) if file.read(len(token)) == token.encode() else None
    except OSError:
        return None


class SharedMemoryTransport(Transport):
    @classmethod
    def join(cls, rendezvous: Rendezvous, team: int, timeout_s: float) -> "SharedMemoryTransport | None":
        """None unless every rank can open the memory of the first rank of its stage."""
        index, offer = rendezvous.place.rank % team, None
        if index == 0:
            descriptor, token = os.memfd_create("bulkhead-collectives"), secrets.token_hex(16)
            os.write(descriptor, token.encode())
            os.ftruncate(descriptor, _size(team))
            offer = (f"/proc/{os.getpid()}/fd/{descriptor}", token)
        offer = rendezvous.gather(offer)[rendezvous.place.rank - index]
        memory = offer and _open(*offer, _size(team))
        transport = cls(memory, index, team, timeout_s) if memory else None
        return transport if all(rendezvous.gather(transport is not None)) else None

    def __init__(self, memory: mmap.mmap, rank: int, ranks: int, timeout_s: float) -> None:
        self._rank, self._timeout_s = rank, timeout_s
        self._peers = [peer for peer in range(ranks) if peer != rank]
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def semaphore(reader: int, writer: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(base + _LINE * (1 + reader * ranks + writer))

        self._outgoing = [semaphore(peer, rank) for peer in self._peers]
        self._incoming = [(peer, semaphore(rank, peer)) for peer in self._peers]
        for _, mine in self._incoming:
            _libc.sem_init(mine, 1, 0)
        tags = _LINE * (1 + ranks * ranks)
        slots = tags + _LINE * 2 * ranks
        cells = memoryview(memory)[tags:slots].cast("q")[:: _LINE // 8]
        floats = np.frombuffer(memory, np.float32, offset=slots).reshape(2, ranks, _SLOT_FLOATS)
        self._halves = [(cells[half * ranks :], list(floats[half])) for half in (0, 1)]
        self._half = 0

    def _exchange(self, mine: NDArray[Any], tag: int) -> list[NDArray[Any]]:
        """Every rank's slot, once it holds that rank's part. The tag tells collectives apart."""
        self._half ^= 1
        tags, slots = self._halves[self._half]
        slots[self._rank][: len(mine)] = mine
        tags[self._rank] = tag
        for semaphore in self._outgoing:
            _post(semaphore)
        for peer, semaphore in self._incoming:
            if _try_wait(semaphore):
                self._wait(semaphore)
            if tags[peer] != tag:
                raise CollectiveError("a peer is in another collective")
        return slots

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        until = time.perf_counter() + _SPIN_S
        while _try_wait(semaphore):
            os.sched_yield()
            if time.perf_counter() > until:
                break
        else:
            return
        # Naps are counted, not timed, so that a pause of the whole server uses up only one.
        nap = min(_NAP_S, self._timeout_s)
        for _ in range(round(self._timeout_s / nap)):
            deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(nap * 1e9), 10**9))
            if not _libc.sem_timedwait(semaphore, deadline):
                return
        raise CollectiveError(f"timed out after {self._timeout_s:g} s of waiting for a peer")

    def reducer(self, x: Tensor) -> Callable[[int], None]:
        width, flat = x.shape[1], x.view(-1).numpy()

        def reduce(tokens: int) -> None:
            size = tokens * width
            for start in range(0, size, _SLOT_FLOATS):
                part = flat[start : min(size, start + _SLOT_FLOATS)]
                count = len(part)
                first, second, *others = self._exchange(part, size)
                np.add(first[:count], second[:count], part)
                for other in others:
                    part += other[:count]

        return reduce

    def gather(self, out: Tensor, part: Tensor, widths: list[int]) -> None:
        targets = [columns.numpy() for columns in out.split(widths, 1)]
        rows = max(1, _SLOT_FLOATS // max(widths))
        for start in range(0, len(out), rows):
            slots = self._exchange(part[start : start + rows].numpy().ravel(), -len(out))
            for target, slot in zip(targets, slots, strict=True):
                piece = target[start : start + rows]
                piece[:] = slot[: piece.size].reshape(piece.shape)

    def set_timeout(self, seconds: float) -> None:
        self._timeout_s = seconds
