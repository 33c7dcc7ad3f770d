"""Turns a tracing function into machine code in this process."""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from bulkhead_kernels.cpu.native import object_cache
from bulkhead_kernels.cpu.native.target import CpuTarget, host
from bulkhead_kernels.cpu.native.values import I64, Value, builder, tracing

_C_FUNCTIONS = {
    "libc.so.6": ("clock_gettime", "memcpy", "memmove", "memset", "sched_yield", "syscall"),
    "libm.so.6": ("log1pf", "logf"),
}

_lock = threading.Lock()
_addresses: dict[str, int] = {}


@dataclass(frozen=True)
class Routine:
    """A function of `arity` 64-bit integers that returns one."""

    name: str
    variant: str
    """Everything that the trace depends on, apart from this package's source and the target."""
    arity: int
    trace: Callable[..., None]
    target: CpuTarget

    def address(self) -> int:
        """Compile the routine, or load it from the cache. Its code stays for the life of the process."""
        identity = repr((_source_digest(), llvm.llvm_version_info, self.target, self.variant))
        symbol = f"{self.name}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        with _lock:
            if symbol not in _addresses:
                code = object_cache.read(symbol)
                if code is None:
                    code = _machine(self.target).emit_object(self._optimized(symbol))
                    object_cache.write(symbol, code)
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
                _addresses[symbol] = _engine().get_function_address(symbol)
            return _addresses[symbol]

    def function(self) -> Callable[..., int]:
        """The routine as a Python function, which releases the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * self.arity)(self.address())

    def _optimized(self, symbol: str) -> Any:
        machine = _machine(self.target)
        source = ir.Module()
        source.triple, source.data_layout = self.target.triple, str(machine.target_data)
        function = ir.Function(source, ir.FunctionType(I64, [I64] * self.arity), symbol)
        function.attributes.add("nounwind")
        with tracing(function, self.target):
            self.trace(*map(Value, function.args))
            builder().ret(I64(0))
        module = llvm.parse_assembly(str(source))
        module.verify()
        # The kernels are vectorized and unrolled as written; more of either only slows the compiler.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module


@cache
def _source_digest() -> str:
    # The kernels also take constants from the modules beside their package.
    package = Path(__file__).parent.parent
    files = sorted([*package.rglob("*.py"), *package.parent.glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _new_machine(target: CpuTarget) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    family = llvm.Target.from_triple(target.triple)
    # For Intel, LLVM would split vpdpwssd in two to shorten a chain. A tile has enough chains without that.
    features = target.features + ",+fast-dpwssd" * (target.has("avxvnni") or target.has("avx512vnni"))
    return family.create_target_machine(cpu=target.cpu, features=features, opt=2, jit=True)


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    for library, names in _C_FUNCTIONS.items():
        for name in names:
            llvm.add_symbol(name, ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(host()))
    # Never freed: a thread may still be inside this code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
