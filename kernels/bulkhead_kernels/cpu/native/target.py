"""The processor to compile for."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 values in a vector: 4, 8 or 16."""
    registers: int
    vnni: bool = False
    """Products of bytes are summed in 32 bits, by one instruction."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has("f16c")

    @property
    def multiplies_pairs(self) -> bool:
        """Whether integers of 16 and of 8 bits multiply faster than floats do."""
        return self.has("avx2")

    def fits(self, lanes: int) -> bool:
        """Whether the processor has a register of so many 32-bit lanes."""
        return lanes <= describe(self.triple, self.cpu, self.features).lanes

    def tile_vectors(self, rows: int, spare: int) -> int:
        """How wide a tile of sums can be and still leave `spare` registers for its operands."""
        return 4 if rows * 4 + spare <= self.registers else 2


def describe(triple: str, cpu: str, features: str) -> CpuTarget:
    present = features.split(",")
    if triple.startswith("aarch64"):
        return CpuTarget(triple, cpu, features, lanes=4, registers=32)
    if not triple.startswith("x86_64"):
        raise RuntimeError(f"the CPU kernels run on x86-64 and AArch64, and this machine is {triple}")
    if "+avx512f" in present:
        return CpuTarget(triple, cpu, features, lanes=16, registers=32, vnni="+avx512vnni" in present)
    lanes = 8 if "+avx2" in present else 4
    return CpuTarget(triple, cpu, features, lanes, registers=16, vnni="+avxvnni" in present)


@cache
def host() -> CpuTarget:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        return describe(llvm.get_process_triple(), "generic", "")
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
