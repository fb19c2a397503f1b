"""The instruction sets, from the oldest to the best. setup.py reads this file too."""

from typing import NamedTuple


class InstructionSet(NamedTuple):
    vector_bytes: int  # simd/simd.hpp refuses a width that it has no code for
    features: tuple[str, ...]  # of x86-64, as compilers name them; system.h asks the CPU for each


INSTRUCTION_SETS = {
    "baseline": InstructionSet(16, ()),
    "avx2": InstructionSet(32, ("avx2", "fma", "f16c")),
    "avx512": InstructionSet(64, ("avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq")),
}
