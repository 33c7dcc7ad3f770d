"""Waiting in native code. A signal is a 64-bit word followed by the number of threads that sleep on it."""

from collections.abc import Callable

from bulkhead_kernels.cpu.native.flow import as_long_as, when
from bulkhead_kernels.cpu.native.memory import Pointer, local
from bulkhead_kernels.cpu.native.values import I32, I64, VOID, Operand, Value, Variable, call, target, value

_SPIN_NS = 20_000
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK_MONOTONIC = 1


def wait(
    signal: Pointer, waiting: Callable[[Value], Value], awake_ns: int, sleep: Callable[[Value], None]
) -> None:
    """Spin, then yield until `awake_ns` have passed, then `sleep` on the signal's last value."""
    seen = Variable(signal.atomic_load())
    with when(waiting(seen)):
        since = _now()
        with as_long_as(lambda: waiting(seen)):
            waited = _now() - since
            with when(waited < _SPIN_NS):
                _pause()
            with when((waited >= _SPIN_NS) & (waited < awake_ns)):
                call("sched_yield", I32)
            with when(waited >= awake_ns):
                sleep(seen)
            seen.set(signal.atomic_load())


def sleep_on(signal: Pointer, seen: Value, longest_ns: Value | None = None) -> None:
    """Linux sleeps only if the word is still `seen`, so a wake that missed the count is safe."""
    timeout = value(0)
    if longest_ns is not None:
        time = local(1, 2, "int64")
        time[0], time[1], timeout = longest_ns // 10**9, longest_ns % 10**9, time.address
    (signal + 1).atomic("add", 1)
    _futex(signal, _FUTEX_WAIT, seen & 0xFFFFFFFF, timeout)
    (signal + 1).atomic("add", -1)


def raise_signal(signal: Pointer) -> None:
    """Add one, and wake whoever sleeps on it."""
    signal.atomic("add", 1)
    with when((signal + 1).atomic_load() > 0):
        _futex(signal, _FUTEX_WAKE, 2**31 - 1, value(0))


def _futex(word: Pointer, operation: int, operand: Operand, timeout: Value) -> None:
    number = 202 if target().is_x86 else 98
    call("syscall", I64, I64(number), word.ir, I64(operation), value(operand).ir, timeout.ir, fixed=1)


def _now() -> Value:
    time = local(1, 2, "int64")
    call("clock_gettime", I32, I32(_CLOCK_MONOTONIC), time.ir)
    return time[0] * 10**9 + time[1]


def _pause() -> None:
    if target().is_x86:
        call("llvm.x86.sse2.pause", VOID)
    else:
        call("llvm.aarch64.hint", VOID, I32(1))
