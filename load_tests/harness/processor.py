"""The processor that a run was measured on."""

import os
import re
from pathlib import Path

from bulkhead_kernels.cpu.native.target import host

_EXTENSIONS = ("avx2", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "amx-int8", "neon")


def num_cores() -> int:
    return len(os.sched_getaffinity(0))


def describe_processor() -> str:
    """A virtual machine may hide the model, so LLVM's name for the core is given too."""
    model, target = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M), host()
    extensions = ", ".join(name for name in _EXTENSIONS if f"+{name}" in target.features.split(","))
    return (
        f"{num_cores()} cores of {model[1] if model else 'an unnamed processor'} ({target.cpu}: {extensions})"
    )
