"""The facts about a target's hardware that features are measured against."""

import json
import os
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from _tircost_base.gpus import Gpu, gpu_of
from _tircost_base.targets import parse
from featurize.cpus import Cpu, kind_number, typical
from featurize.dots import Dot, dots_of
from featurize.errors import FeatureError

_KIB = 1024
_GPU_KINDS = {"cuda", "nvptx", "rocm", "metal", "opencl", "vulkan", "webgpu"}
# SVE leaves its width to the processor. Those that are not listed have 16 bytes.
_SVE_BYTES = {"neoverse-v1": 32, "a64fx": 64}
_SPARE_ADDERS = {"znver5"}  # Zen 3 has too few registers to gain from its own. Zen 4 has not been timed.
_GAINS_FROM_STREAMS = {"znver3", "znver5"}  # No other has been timed.
_ANY_CPU = typical("")


@dataclass(frozen=True)
class Machine:
    """What is assumed of the hardware. A target names no cache sizes, so those are typical of its kind."""

    gpu: Gpu
    is_gpu: bool = False
    warp: int = 32
    cores: int = 1
    vector_bytes: int = 32
    vector_registers: int = 16
    l1_bytes: int = 32 * _KIB
    l2_bytes: int = 512 * _KIB
    l3_bytes: int = 16 * _KIB * _KIB
    # The released columns go by the facts above. The group `causes` goes by these.
    cpu: Cpu = _ANY_CPU
    cpu_kind: int = 0
    explicit_vector_bytes: int = 32  # What one instruction takes of a loop that the schedule vectorizes.
    compiler_vector_bytes: int = 32  # The same where LLVM vectorizes by itself.
    half_arithmetic: bool = False  # Whether it computes in float16 without converting.
    dots: tuple[Dot, ...] = ()
    has_spare_adders: bool = False  # Whether it adds vectors at full rate while its multipliers are busy.
    gains_from_streams: bool = False  # Whether it reads a few long streams from memory faster than one.

    def dot_rate(self, total: str) -> float:
        """That of its best instruction for sums of this type."""
        return next((each.rate for each in self.dots if each.total == total), 1.0)


def machine(target: Any = None) -> Machine:
    """The hardware facts for a Target, or for a dict, JSON text or tag. None is one AVX2 core."""
    if isinstance(target, dict):
        target = json.dumps(target, default=str)
    return _machine(None if target is None else str(target), os.environ.get("TIRCOST_GPUS"))


def _vector_widths(target: Any, features: set[str], register_bytes: int) -> tuple[int, int]:
    """The bytes of the vectors that LLVM makes of a schedule's, and of those that it chooses itself."""
    if str(target.attrs.get("mtriple", "")).startswith("riscv"):
        least = [int(each[3:-1]) // 8 for each in features if re.fullmatch(r"zvl\d+b", each)]
        width = max(least, default=4)  # One float32, without the vector extension.
        return width, width
    if "sve" in features:  # A vector of fixed length stays in Neon's registers.
        return register_bytes, _SVE_BYTES.get(str(target.attrs.get("mcpu")), register_bytes)
    preferred = [bits // 8 for bits in (128, 256) if f"prefer-{bits}-bit" in features]
    return register_bytes, min([register_bytes, *preferred])


@lru_cache(maxsize=64)
def _machine(text: str | None, users_table: str | None) -> Machine:
    """`users_table` is only a part of the cache's key."""
    if text is None:
        return Machine(gpu_of({}, FeatureError))
    target = parse(text, FeatureError)
    import tvm

    options = target.export()
    gpu = gpu_of(options, FeatureError)
    if target.kind.name in _GPU_KINDS or "gpu" in target.keys:
        # Targets that do not know their warp say 1.
        warp, shared = max(int(options.get("thread_warp_size", 32)), 32), gpu.l2_kib * _KIB
        return Machine(gpu, True, warp, gpu.multiprocessors, 16, 255, 128 * _KIB, shared, shared)

    cores, mcpu = max(int(options.get("num-cores", 1)), 1), str(options.get("mcpu") or "")
    found = Machine(gpu, cores=cores, vector_bytes=16, cpu=typical(mcpu), cpu_kind=kind_number(mcpu))
    if target.kind.name != "llvm":
        return replace(found, explicit_vector_bytes=16, compiler_vector_bytes=16)
    # TVM's own llvm_get_vector_width says 512 bits for every x86.
    has = tvm.target.codegen.target_has_features
    if str(options.get("mtriple", "")).startswith(("aarch64", "arm64", "riscv")):
        found = replace(found, vector_registers=32, l1_bytes=64 * _KIB)
    elif has("avx512f", target):
        found = replace(found, vector_bytes=64, vector_registers=32, l2_bytes=1024 * _KIB)
    elif has("avx", target):
        found = replace(found, vector_bytes=32)
    features = set(map(str, tvm.target.codegen.llvm_get_cpu_features(target)))
    explicit, compiler = _vector_widths(target, features, found.vector_bytes)
    half = bool(features & {"avx512fp16", "fullfp16", "zvfh"})
    return replace(
        found,
        explicit_vector_bytes=explicit,
        compiler_vector_bytes=compiler,
        half_arithmetic=half,
        dots=dots_of(features, mcpu),
        has_spare_adders=mcpu in _SPARE_ADDERS and "avx512f" in features,
        gains_from_streams=mcpu in _GAINS_FROM_STREAMS,
    )
