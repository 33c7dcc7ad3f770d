from dataclasses import replace

import pytest

from bulkhead_kernels.cpu import CpuKernels
from bulkhead_kernels.cpu.native.target import describe, host
from tests.sampled import sample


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


def _integer_units():
    """Each x86 vector unit that this processor has. One that it lacks runs as its twin in plain IR."""
    avx2, avx512 = ["avx2", "fma", "f16c"], ["avx2", "fma", "f16c", "avx512f", "avx512bw"]
    units = {
        "avx2": avx2,
        "avx-vnni": [*avx2, "avxvnni"],
        "avx512": avx512,
        "avx512-vnni": [*avx512, "avx512vnni"],
    }
    targets = {}
    for name, features in units.items() if host().multiplies_pairs else ():
        unit = describe(host().triple, "x86-64-v3", ",".join(f"+{each}" for each in features))
        if all(map(host().has, features)):
            targets[name] = host() if (unit.lanes, unit.vnni) == (host().lanes, host().vnni) else unit
        else:
            targets[f"{name}-twin"] = replace(unit, features=targets["avx2"].features)
    return targets


# A twin takes seconds to compile, so by default only the commonest unit's does.
_SAMPLED_UNITS = ["avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-vnni-twin"]


@pytest.fixture(scope="module", params=sample(_integer_units(), _SAMPLED_UNITS))
def integer_unit(request):
    return CpuKernels(2, _integer_units()[request.param])
