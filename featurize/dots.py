"""The instructions that add two or four products of narrow numbers to each 32-bit lane of a vector.

Variants write kernels with them, and estimates price them. A new instruction is a new row.
"""

import re
from collections.abc import Container
from typing import NamedTuple

_TERMS = {"int8": 4, "uint8": 4, "int16": 2, "bfloat16": 2}
# The least and the greatest operand. Two products of a uint8 and an "int7" have a sum that fits 16 bits.
RANGES = {
    "int7": (-64, 64),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
}


class Dot(NamedTuple):
    feature: str  # LLVM's name for what a CPU must have.
    intrinsic: str
    data: str
    weight: str
    total: str
    lanes: int
    accumulates: bool = True  # Whether it takes the sums. Otherwise an addition follows it.
    rate: float = 1.0  # How many a core does in the time of one multiply-add of as many lanes.
    cpus: str = ""  # If not all that have the feature, those whose `mcpu` starts with a match of this.
    widener: str = ""  # If it gives sums of two in 16 bits, the instruction that adds those in pairs.

    @property
    def terms(self) -> int:
        return _TERMS[self.data]


_BF16_512 = "llvm.x86.avx512bf16.dpbf16ps.512"
_WORDS_512, _WORDS_256 = "llvm.x86.avx512.pmaddw.d.512", "llvm.x86.avx2.pmadd.wd"
_BYTES_512, _BYTES_256 = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx2.pmadd.ub.sw"
# Estimates take the rate of the first row for a type of sum. Those of Arm, and of bfloat16 on Intel, are estimates.
DOTS = (
    Dot("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", "uint8", "int8", "int32", 16),
    Dot("avxvnni", "llvm.x86.avx512.vpdpbusd.256", "uint8", "int8", "int32", 8),
    Dot("avx512bw", _WORDS_512, "int16", "int16", "int32", 16, accumulates=False),
    Dot("avx2", _WORDS_256, "int16", "int16", "int32", 8, accumulates=False),
    Dot(
        "avx512bw",
        _BYTES_512,
        "uint8",
        "int7",
        "int32",
        16,
        accumulates=False,
        rate=2 / 3,
        widener=_WORDS_512,
    ),
    Dot("avx2", _BYTES_256, "uint8", "int7", "int32", 8, accumulates=False, rate=2 / 3, widener=_WORDS_256),
    Dot("i8mm", "llvm.aarch64.neon.usdot", "uint8", "int8", "int32", 4),
    Dot("dotprod", "llvm.aarch64.neon.sdot", "int8", "int8", "int32", 4),
    Dot("dotprod", "llvm.aarch64.neon.udot", "uint8", "uint8", "int32", 4),
    Dot("avx512bf16", _BF16_512, "bfloat16", "bfloat16", "float32", 16, cpus="znver"),
    Dot("avx512bf16", _BF16_512, "bfloat16", "bfloat16", "float32", 16, rate=1 / 3),
    Dot("bf16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16", "bfloat16", "bfloat16", "float32", 4),
)


def dots_of(features: Container[str], mcpu: str) -> tuple[Dot, ...]:
    return tuple(each for each in DOTS if each.feature in features and re.match(each.cpus, mcpu))
