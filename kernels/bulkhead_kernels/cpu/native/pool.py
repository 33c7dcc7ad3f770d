"""Threads that run launches, one launch after another.

Each thread is dealt a run of adjacent tasks and claims them from the front, so that it streams through
memory. One that runs out takes from the back of the others', and the last to finish starts the next launch.
A thread that is asleep or descheduled thus delays the rest only by the task it holds. A wait spins, then
yields, then sleeps on a futex.
"""

import threading
import weakref
from collections.abc import Callable

import torch
from llvmlite import ir
from torch import Tensor

from bulkhead_kernels.cpu.native.compiler import Routine
from bulkhead_kernels.cpu.native.flow import as_long_as, loop, when
from bulkhead_kernels.cpu.native.launch import CODE, LENGTH
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.target import Target
from bulkhead_kernels.cpu.native.values import (
    I32,
    I64,
    VOID,
    Operand,
    Value,
    Variable,
    builder,
    call,
    select,
    target,
    value,
)

# The shared state, in 64-bit words. Words that different threads write are two cache lines apart. A
# signal is a futex word followed by the number of threads that sleep on it.
_APART = 16
_THREADS, _STOPPING = 0, 1
_STARTED, _RECORD, _TOKENS, _END, _RUNNING = _APART, *range(_APART + 2, _APART + 6)
_UNFINISHED = 2 * _APART
_RUNS = 3 * _APART

_SPIN_NS = 20_000
_YIELD_NS = 300_000
_FUTEX_WAIT, _FUTEX_WAKE = 128, 129
_CLOCK_MONOTONIC = 1
_JOIN_S = 5.0


class Pool:
    """The calling thread is thread 0; the others end when the pool is collected."""

    def __init__(self, threads: int, machine: Target) -> None:
        self._state = torch.zeros(_RUNS + threads * _APART, dtype=torch.int64, device="cpu")
        self._state[_THREADS] = threads
        self._address = self._state.data_ptr()
        self._run = Routine("run", "", 4, _run, machine).function()
        self._turn = threading.Lock()
        if threads > 1:
            serve = Routine("serve", "", 2, _serve, machine).function()
            stop = Routine("stop", "", 1, _stop, machine).function()
            workers = [
                threading.Thread(target=_work, args=(serve, self._state, n), name=f"kernels-{n}", daemon=True)
                for n in range(1, threads)
            ]
            weakref.finalize(self, _end, stop, self._state, workers)
            for worker in workers:
                worker.start()

    def run(self, records: int, words: int, tokens: int) -> None:
        """Run the launches that fill `words` words from the address `records`."""
        with self._turn:
            self._run(self._address, records, words, tokens)


def _work(serve: Callable[..., int], state: Tensor, thread: int) -> None:
    serve(state.data_ptr(), thread)


def _end(stop: Callable[..., int], state: Tensor, workers: list[threading.Thread]) -> None:
    stop(state.data_ptr())
    for worker in workers:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(_JOIN_S)


def _run(address: Value, records: Value, words: Value, tokens: Value) -> None:
    state = Pointer.at(address, "int64")
    state[_TOKENS], state[_END], state[_RUNNING] = tokens, records + 8 * words, 1
    _advance(state, records, value(0))
    _help(state, value(0), lambda: (state + _RUNNING).atomic_load().differs(0))


def _serve(address: Value, thread: Value) -> None:
    state = Pointer.at(address, "int64")
    _help(state, thread, lambda: (state + _STOPPING).atomic_load().equals(0))


def _help(state: Pointer, thread: Value, needed: Callable[[], Value]) -> None:
    seen = Variable((state + _STARTED).atomic_load())
    with as_long_as(needed):
        _drain(state, thread)
        with when(needed()):
            _wait(state + _STARTED, lambda started: started.equals(seen))
        seen.set((state + _STARTED).atomic_load())


def _advance(state: Pointer, address: Value, thread: Value) -> None:
    """Run launches from `address` on, until one is worth sharing out or none is left."""
    threads, tokens, end = state[_THREADS], state[_TOKENS], state[_END]
    at, tasks = Variable(address), Variable(0)
    with as_long_as(lambda: (at < end) & tasks.equals(0)):
        record = Pointer.at(at, "int64")
        tasks.set(_enter(record, tokens, -1, thread))
        with when((tasks <= 1) | threads.equals(1)):
            for task in loop(0, tasks):
                _enter(record, tokens, task, thread)
            at.add(8 * record[LENGTH])
            tasks.set(0)
    with when(tasks.equals(0)):
        (state + _RUNNING).atomic("xchg", 0)
    with when(tasks > 0):
        state[_RECORD], state[_UNFINISHED] = at, tasks
        for owner in loop(0, threads):
            front, back = tasks * owner // threads, tasks * (owner + 1) // threads
            (state + _RUNS + owner * _APART).atomic("xchg", front | (back << 32))
    with when((tasks > 0) | (thread > 0)):
        (state + _STARTED).atomic("add", 1)
        _wake(state + _STARTED)


def _stop(address: Value) -> None:
    state = Pointer.at(address, "int64")
    (state + _STOPPING).atomic("xchg", 1)
    (state + _STARTED).atomic("add", 1)
    _wake(state + _STARTED)


def _enter(record: Pointer, tokens: Value, task: Operand, thread: Operand) -> Value:
    code = builder().inttoptr(record[CODE].ir, ir.FunctionType(I64, [I64] * 4).as_pointer())
    return Value(builder().call(code, [value(each).ir for each in (record.address, tokens, task, thread)]))


def _drain(state: Pointer, thread: Value) -> None:
    threads, finished = state[_THREADS], Variable(0)
    for offset in loop(0, threads):
        finished.add(_claim_all(state, (thread + offset) % threads, thread))
    with when(finished > 0), when((state + _UNFINISHED).atomic("add", -finished).equals(finished)):
        record = Pointer.at(state[_RECORD], "int64")
        _advance(state, (record + record[LENGTH]).address, thread)


def _claim_all(state: Pointer, owner: Value, thread: Value) -> Value:
    """Run what is left of `owner`'s tasks, and count them. A run's word is its front and its back."""
    cell, own = state + _RUNS + owner * _APART, owner.equals(thread)
    run, finished = Variable(cell.atomic_load()), Variable(0)
    with as_long_as(lambda: (run & 0xFFFFFFFF) < (run >> 32)):
        with when(cell.compare_and_swap(run, select(own, run + 1, run - (1 << 32)))):
            # Read only now: the launch cannot change while one of its tasks is claimed.
            record = Pointer.at(state[_RECORD], "int64")
            _enter(record, state[_TOKENS], select(own, run & 0xFFFFFFFF, (run >> 32) - 1), thread)
            finished.add(1)
        run.set(cell.atomic_load())
    return finished


def _wait(signal: Pointer, waiting: Callable[[Value], Value]) -> None:
    seen = Variable(signal.atomic_load())
    with when(waiting(seen)):
        since = _now()
        with as_long_as(lambda: waiting(seen)):
            waited = _now() - since
            with when(waited < _SPIN_NS):
                _pause()
            with when((waited >= _SPIN_NS) & (waited < _YIELD_NS)):
                call("sched_yield", I32)
            with when(waited >= _YIELD_NS):
                # Linux sleeps only if the word is still `seen`, so a wake that missed the count is safe.
                (signal + 1).atomic("add", 1)
                _futex(signal, _FUTEX_WAIT, seen & 0xFFFFFFFF)
                (signal + 1).atomic("add", -1)
            seen.set(signal.atomic_load())


def _wake(signal: Pointer) -> None:
    with when((signal + 1).atomic_load() > 0):
        _futex(signal, _FUTEX_WAKE, 2**31 - 1)


def _futex(word: Pointer, operation: int, operand: Operand) -> None:
    number = 202 if target().is_x86 else 98
    call("syscall", I64, I64(number), word.ir, I64(operation), value(operand).ir, I64(0), fixed=1)


def _now() -> Value:
    time = local(1, 2, "int64")
    call("clock_gettime", I32, I32(_CLOCK_MONOTONIC), time.ir)
    return time[0] * 10**9 + time[1]


def _pause() -> None:
    if target().is_x86:
        call("llvm.x86.sse2.pause", VOID)
    else:
        call("llvm.aarch64.hint", VOID, I32(1))
