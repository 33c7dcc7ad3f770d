from dataclasses import replace

import pytest

from bulkhead_kernels.cpu import CpuKernels
from bulkhead_kernels.cpu.native.target import describe, host


@pytest.fixture(scope="module")
def kernels():
    return CpuKernels(3)


@pytest.fixture(scope="module")
def one_thread():
    return CpuKernels(1)


def _other_targets():
    """LLVM splits or narrows vectors to suit the host, so the other widths' tiles and layouts run here."""
    shapes = {"neon-shaped": (4, 32), "avx2-shaped": (8, 16), "avx512-shaped": (16, 32)}
    targets = {name: replace(host(), lanes=n, registers=r) for name, (n, r) in shapes.items()}
    return {name: target for name, target in targets.items() if target != host()}


@pytest.fixture(scope="module", params=_other_targets())
def other_width(request):
    return CpuKernels(2, _other_targets()[request.param])


@pytest.fixture(scope="module")
def baseline():
    """The architecture with no extension: on x86-64, no fused multiply-add and no float16 conversion."""
    return CpuKernels(1, describe(host().triple, "x86-64" if host().is_x86 else "generic", ""))
