"""What our CUDA rules hand out with no trial: the time to choose it, and what nvcc makes of it.

It needs no GPU, and times no kernel. It needs nvcc and nvdisasm (`pip install nvidia-cuda-nvdisasm`), and exits with
status 1 if a kernel spills, or lacks an instruction that its rule meant.
"""

import argparse
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpu_kit import workloads

import costmodel
from featurize.machines import machine
from tircost import kernels, targets
from tircost.bundle.devices import NVCC_FLAGS
from tircost.bundle.runner.nvcc import find_nvcc, resources
from tircost.ir.tir import program_key
from tircost.space.space import Space
from tircost.space.variants import forms
from tircost.tuning.task import Task
from tircost.tuning.tuner import favourites
from tircost.verify.cuda import launch_plan

# Each instruction by the pattern of its name in SASS.
INSTRUCTIONS = {
    "mma": r"HG?MMA\..*F32.*",
    "ldmatrix": r"LDSM.*|HGMMA.*",  # wgmma reads shared memory by itself.
    "shared vector": r"LDS\.(U\.)?128.*",
    "cp.async": r"LDGSTS.*\.128.*",
    "vector load": r"LDG\..*128.*",
    "shuffle": r"SHFL.*",
}
ON_TENSOR_CORES = ("mma", "ldmatrix", "cp.async")
KERNELS = {
    "matmul:4096x4096x4096,dtype=bfloat16": ON_TENSOR_CORES,
    "matmul:1576x3072x768,dtype=float16,layout=nt,then=bias+gelu+half": ON_TENSOR_CORES,
    "matmul:1031x1499x1259,dtype=float16,layout=tn": ON_TENSOR_CORES,
    "matmul:16x1024x8192,dtype=float16": ON_TENSOR_CORES,
    "conv2d:8x56x56x64x64,dtype=float16,then=bias+relu+half": ON_TENSOR_CORES,
    "conv2d:8x28x28x128x128,dtype=float16,layout=nchw": ON_TENSOR_CORES,
    "matmul:2048x2048x2048": ("shared vector", "cp.async"),
    "conv2d:8x28x28x128x128,layout=nchw": ("shared vector", "cp.async"),
    "attention:64x1024x64": ON_TENSOR_CORES,
    "attention:16x2048x128": ON_TENSOR_CORES,
    "softmax:4096x1024": ("vector load", "shuffle"),
    "rms_norm:512x4096,dtype=bfloat16": ("vector load", "shuffle"),
    "matmul:1x4096x4096,dtype=float16,layout=nt": ("vector load", "shuffle"),
    "matmul:1x4096x4096,dtype=float16": ("vector load",),
}


def find_nvdisasm() -> str:
    installed = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    return shutil.which("nvdisasm") or str(next(installed, "")) or sys.exit("nvdisasm was not found.")


def compiled(source: str, arch: str) -> tuple[list[dict[str, int]], Counter[str]]:
    """Each launch's resources, and how often each of the instructions stands in the code."""
    with tempfile.TemporaryDirectory() as folder:
        code, cubin = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
        code.write_text(source)
        flags = ["--cubin", f"-arch={arch}", *NVCC_FLAGS, "-Xptxas=-v"]
        report = subprocess.run([find_nvcc(), *flags, code, "-o", cubin], capture_output=True, text=True)
        if report.returncode:
            sys.exit(report.stderr)
        sass = subprocess.run(
            [find_nvdisasm(), "-c", cubin], capture_output=True, text=True, check=True
        ).stdout
    opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*)", sass)
    counts = Counter(
        name for each in opcodes for name, pattern in INSTRUCTIONS.items() if re.fullmatch(pattern, each)
    )
    return list(resources(report.stderr).values()), counts


def row(spec: str, card: str, ranker: costmodel.Ranker) -> bool:
    """Print one kernel's facts, and say whether they are as meant."""
    target = targets.resolve(card)
    kernel, gpu = workloads.load(spec, target), machine(target).gpu
    start = time.process_time()
    ((program, variant),) = favourites([Task(spec, kernel)], target, ranker)
    seconds = time.process_time() - start
    form = next(each for each in forms(kernel, target) if each.variant == variant)
    is_guess = Space(form.mod, target).first()[0].key == program_key(program)
    source, plan = launch_plan.lower(program, target, {})
    used, counts = compiled(source, str(target.attrs["arch"]))
    meant = [each if each != "cp.async" or gpu.has(each) else "vector load" for each in KERNELS[spec]]
    missing = [each for each in meant if not counts[each]]
    spilled = sum(max(each["spill_store_bytes"], each["local_bytes"]) for each in used)
    shared = max(each["shared_bytes"] for each in (*used, *plan["launches"])) / 1024
    cells = [
        card,
        f"`{spec}`",
        f"{seconds:.1f}",
        (variant or "") + ("" if is_guess else " not the guess"),
        len(used),
        max(each["registers"] for each in used),
        spilled,
        f"{shared:.0f}",
        *(counts[each] for each in INSTRUCTIONS),
    ]
    print("|", " | ".join(map(str, cells)), "|", *(f"NO {each}" for each in missing), flush=True)
    return not missing and not spilled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", default=["t4", "a100", "l4", "h200", "rtx5090"])
    parser.add_argument("--only", default="", help="a pattern for the kernels to take")
    options = parser.parse_args()
    ranker = costmodel.Ranker.pretrained(targets.resolve("a100"))
    favourites(
        [Task("warm-up", kernels.load("matmul:64x64x64,dtype=float16"))], targets.resolve("a100"), ranker
    )
    names = [
        "Card",
        "Kernel",
        "CPU s",
        "Pick",
        "Launches",
        "Registers",
        "Spilled bytes",
        "Shared KiB",
        *INSTRUCTIONS,
    ]
    print("|", " | ".join(names), "|\n" + "|---" * len(names) + "|")
    fine = [
        row(spec, card, ranker)
        for card in options.cards
        for spec in KERNELS
        if re.search(options.only, spec)
        and ("bfloat16" not in spec or machine(targets.resolve(card)).gpu.has_tensor_cores("bfloat16"))
    ]
    sys.exit(0 if all(fine) else 1)


if __name__ == "__main__":
    main()
