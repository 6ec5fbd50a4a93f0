"""Which build of genbench's own kernels this CPU can run."""

from collections.abc import Collection
from typing import NamedTuple


class InstructionSet(NamedTuple):
    name: str
    # 32-bit values in a vector.
    lanes: int
    # As /proc/cpuinfo names them.
    features: tuple[str, ...]

    @property
    def compiler_flags(self) -> list[str]:
        return [f"-m{feature.replace('_', '')}" for feature in self.features]


AVX2 = InstructionSet("AVX2", 8, ("avx2", "fma", "f16c"))
VNNI = InstructionSet(
    "AVX-512 VNNI", 16, (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
)
BF16 = InstructionSet("AVX-512 VNNI BF16", 16, (*VNNI.features, "avx512_bf16"))
# By torch's own level, which ATEN_CPU_CAPABILITY can lower. The best is first.
_ALLOWED = {"AVX512": (BF16, VNNI, AVX2), "AVX2": (AVX2,)}


def best_instruction_set(torch_capability: str, features: Collection[str]) -> InstructionSet | None:
    allowed = _ALLOWED.get(torch_capability, ())
    return next((each for each in allowed if all(feature in features for feature in each.features)), None)
