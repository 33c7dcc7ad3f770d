import itertools
import re
from dataclasses import replace

import pytest
import torch

from bulkhead_kernels.checks import CASES
from bulkhead_kernels.checks.trial import Trial
from bulkhead_kernels.cpu import CpuKernels
from bulkhead_kernels.cpu.native import compiler, pool
from bulkhead_kernels.cpu.native.compiler import Routine
from bulkhead_kernels.cpu.native.flow import leave, when
from bulkhead_kernels.cpu.native.launch import encode, routine
from bulkhead_kernels.cpu.native.target import describe, host
from bulkhead_kernels.operands import WeightSpec

AVX2 = describe("x86_64-unknown-linux-gnu", "haswell", "+avx2,+f16c")
AVX512 = describe("x86_64-unknown-linux-gnu", "icelake-server", "+avx2,+f16c,+avx512f")
NEON = describe("aarch64-unknown-linux-gnu", "neoverse-n1", "")

_serial = itertools.count()


class Doubler:
    """Each call is like a new process's first: only the disk remembers."""

    def __init__(self, monkeypatch):
        self.traces, self._monkeypatch, self._variant = 0, monkeypatch, str(next(_serial))

    def __call__(self, number, target=None):
        self._monkeypatch.setattr(compiler, "_addresses", {})
        compiler._engine.cache_clear()
        return Routine("double", self._variant, 1, self._trace, target or host()).function()(number)

    def _trace(self, number):
        self.traces += 1
        with when(number > 0):
            leave(number * 2)


@pytest.fixture
def double(monkeypatch, tmp_path):
    monkeypatch.setenv("BULKHEAD_CACHE_DIR", str(tmp_path))
    return Doubler(monkeypatch)


def test_cached_code_is_reused_until_the_source_or_the_processor_changes(double, monkeypatch):
    assert (double(2), double(3), double.traces) == (4, 6, 1)
    assert (double(4, replace(host(), features="")), double.traces) == (8, 2)
    monkeypatch.setattr(compiler, "_source_digest", lambda: "edited")
    assert (double(5), double.traces) == (10, 3)


@pytest.mark.parametrize(
    "spoil", [lambda code: b"", lambda code: code[:200], lambda code: code[:99] + code[:98:-1]]
)
def test_spoilt_cache_entry_is_compiled_again_and_replaced(double, tmp_path, spoil):
    double(1)
    (entry,) = (tmp_path / "cpu-kernels").iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert (double(2), double(3), double.traces) == (4, 6, 2)


def test_cache_that_cannot_be_written_only_costs_time(double, tmp_path):
    (tmp_path / "cpu-kernels").write_text("not a folder")
    assert (double(2), double(3), double.traces) == (4, 6, 2)


def assembly(routine):
    return str(compiler._machine(routine.target).emit_assembly(routine._optimized(routine.name)))


def assembly_of_last_launch(drive, target):
    """Drive the kernels with their launches noted instead of run, and compile the last for `target`."""
    kernels, launches = CpuKernels(1), []
    kernels._launch = lambda kernel, tokens, *given, **constants: launches.append((kernel, given, constants))
    drive(kernels)
    kernel, given, constants = launches[-1]
    return assembly(routine(kernel, encode(given)[0], constants, target))


def counts_in_largest_tile(code, *patterns):
    blocks = re.findall(r"(?ms)^\.LBB\w+:((?:(?!^\.LBB).)*?)\s\.LBB\w+$", code)
    tiles = [body for body in blocks if re.search("prefetch|prfm", body)]
    return max(tuple(len(re.findall(pattern, tile)) for pattern in patterns) for tile in tiles)


@pytest.mark.parametrize("case", ["linear-plain", "attention-mixed"])
@pytest.mark.parametrize(
    ("target", "multiply_add", "spill"),
    [
        (AVX2, r"vfmadd\w+ps.*%ymm", r"%ymm\d+, -?\d*\(%rsp\)"),
        (AVX512, r"vfmadd\w+ps.*%zmm", r"%zmm\d+, -?\d*\(%rsp\)"),
        (NEON, r"fmla\s+v\d+\.4s", r"st[rp]\s+q.*\[sp"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_largest_tile_uses_full_vectors_and_keeps_its_sums_in_registers(case, target, multiply_add, spill):
    storage = torch.bfloat16 if case == "linear-plain" else torch.float16
    code = assembly_of_last_launch(lambda kernels: CASES[case](Trial(kernels, storage)), target)
    products, spills = counts_in_largest_tile(code, multiply_add, spill)
    assert products >= 24
    assert spills <= products // 12


@pytest.mark.skipif(not host().multiplies_pairs, reason="this processor has no AVX2")
@pytest.mark.parametrize(
    ("encoding", "cpu", "features", "product"),
    [
        ("int8", "skylake-avx512", "+avx512f,+avx512bw", r"vpmaddubsw.*%zmm"),
        ("int8", "znver4", "+avx512f,+avx512vnni", r"vpdpbusd.*%zmm"),
        ("int4", "alderlake", "+avxvnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("int16", "sapphirerapids", "+avx512f,+avx512vnni", r"vpdpwssd.*%zmm"),
    ],
)
def test_an_integer_tile_has_one_instruction_for_each_product(encoding, cpu, features, product):
    def drive(kernels):
        matrix = kernels.matrix(
            WeightSpec(8, 8, encoding, rounds_inputs=True), Trial(kernels, torch.float32).allocate
        )
        kernels.linear(torch.zeros(2, 8), torch.zeros(2, 8), matrix)

    code = assembly_of_last_launch(drive, describe(AVX2.triple, cpu, f"{AVX2.features},{features}"))
    products, others = counts_in_largest_tile(code, product, "vpmull")
    assert products >= 96 and not others


def test_pool_compiles_for_arm():
    assert "yield" in assembly(Routine("serve", "", 2, pool._serve, NEON))
