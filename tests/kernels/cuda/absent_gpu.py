"""Takes kernels down Triton's real launch path, compiler and assembler included, for a GPU that is not here.

Triton is either interpreted or compiled for the life of a process, so this runs in one of its own.
"""

import re
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bulkhead_kernels.cuda import CudaKernels
from bulkhead_kernels.cuda.chip import Chip
from tests.kernels.cuda import sass

# Shared memory per thread block, from the CUDA programming guide's table of compute capabilities.
CHIPS = {
    80: Chip(80, 108, 163 * 1024),
    89: Chip(89, 58, 99 * 1024),
    90: Chip(90, 132, 227 * 1024),
    100: Chip(100, 148, 227 * 1024),
    120: Chip(120, 170, 99 * 1024),
}


@dataclass(frozen=True)
class Variant:
    name: str
    constants: dict
    shared_bytes: int
    registers: int
    stack_bytes: int
    ptx: str
    ir: str
    hazards: list
    """Instructions that race with one of Hopper's asynchronous matrix instructions."""
    main_loop: Counter
    """The opcodes of the loop around those."""


class Driver:
    def __init__(self, chip):
        self.chip = chip
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": chip.shared_bytes},
            load_binary=lambda *arguments: (object(), object(), 0, 0, 1024),
        )

    def get_current_device(self):
        return self.chip.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip.capability, 32)

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def kernels_for(capability, dtype=torch.bfloat16):
    triton.runtime.driver.set_active(Driver(CHIPS[capability]))
    return CudaKernels(torch.device("cpu"), dtype, CHIPS[capability])


def _without_cublas():
    """Nothing reads its products, and a processor with no bfloat16 takes seconds for each."""
    return mock.patch.multiple(torch, mm=lambda *_, out: out, addmm=lambda *_, out: out)


def describe(compiled, code):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    constants = {
        compiled.src.fn.arg_names[index]: value for (index,), value in compiled.src.constants.items()
    }
    return Variant(
        compiled.name, constants, compiled.metadata.shared, registers, stack, compiled.asm["ptx"],
        compiled.asm["ttir"], sass.hazards(code) if code else [], sass.main_loop(code),
    )  # fmt: skip


def compile_variants(capability, work, dtype=torch.bfloat16):
    """The variants that `work(kernels)` is the first to launch."""
    found = []

    def note(*, fn, key, **_):
        found.append(fn.jit_function.device_caches[capability][0][key])

    with triton.knobs.runtime.scope(), _without_cublas():
        triton.knobs.runtime.jit_post_compile_hook = note
        work(kernels_for(capability, dtype))
    asynchronous = [compiled for compiled in found if "wgmma" in compiled.asm["ptx"]]
    listings = sass.disassemble(
        triton.knobs.nvidia.nvdisasm.path, [each.asm["cubin"] for each in asynchronous]
    )
    code = dict(zip(asynchronous, listings, strict=True))
    return [describe(compiled, code.get(compiled, [])) for compiled in found]


@contextmanager
def variant_keys():
    """Collects a key for each variant that would be compiled, and compiles none."""
    keys = set()

    def note(*, fn, key, **_):
        keys.add((fn.name, key))
        return True

    with triton.knobs.runtime.scope(), _without_cublas():
        triton.knobs.runtime.jit_cache_hook = note
        yield keys
