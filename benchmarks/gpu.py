"""CUDA candidates with no GPU: how fast valid ones are sampled, how small they export, and how many compile.

Sampling is compared in CPU time on one thread, beside stock's ReplayTrace. The last part needs nvcc.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from random import Random
from statistics import geometric_mean

import tvm
from tvm.s_tir import meta_schedule as ms

from tircost import kernels
from tircost.bundle import export_bundle
from tircost.space.rules.stock import Stock
from tircost.space.space import Space
from tuning_logs import intrinsics

TARGET = tvm.target.Target("nvidia/nvidia-h100")
KERNELS = (
    "matmul:1024x1024x1024",
    "dense:128x3072x768,then=bias+gelu",
    "batch_matmul:12x128x128x64",
    "conv2d:1x56x56x64x64,layout=nchw,then=bias+relu",
    "conv2d:1x14x14x1024x256,kernel=1",
    "depthwise:1x56x56x144",
    "matmul:1024x1024x1024,dtype=float16",
)


def stock(mod: tvm.IRModule, count: int) -> int:
    strategy = ms.search_strategy.ReplayTrace(max_fail_count=100_000)
    context = ms.TuneContext(
        mod,
        target=TARGET,
        space_generator="post-order-apply",
        search_strategy=strategy,
        rand_state=1,
        num_threads=1,
    )
    strategy.pre_tuning(count, count, context.generate_design_space())
    return len(strategy.generate_measure_candidates())


def ours(mod: tvm.IRModule, count: int) -> int:
    return len(list(islice(Space(mod, TARGET, [Stock()]).random(Random(1)), count)))


def sampling(count: int) -> None:
    intrinsics.load()
    print(f"{'CPU ms for each valid candidate':52}{'stock':>8}{'ours':>8}{'ratio':>8}")
    ratios = []
    for spec in KERNELS:
        mod, costs = kernels.load(spec), []
        for sample in (stock, ours):
            start = time.process_time()
            found = sample(mod, count)
            costs.append((time.process_time() - start) / found * 1e3)
        ratios.append(costs[0] / costs[1])
        print(f"{spec:52}{costs[0]:8.0f}{costs[1]:8.0f}{ratios[-1]:8.1f}", flush=True)
    print(f"geometric mean: {geometric_mean(ratios):.1f} times faster (target: 5)")


def bundle(count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        total = export_bundle(KERNELS, TARGET, scratch, candidates=count)["added"].sum()
        size = sum(path.stat().st_size for path in Path(scratch, "candidates").iterdir())
        print(f"{size / total / 100:.1f} MB for each 10,000 candidates (target: 50)", flush=True)
        run = [sys.executable, Path(scratch, "run.py"), "--compile-only", "--json"]
        compiled = json.loads(subprocess.run(run, stdout=subprocess.PIPE, check=True).stdout)["compiled"]
        print(f"{compiled} of {total} compile with nvcc: {compiled / total:.1%} (target: 95%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=32, help="for each kernel")
    parser.add_argument("--only", choices=["sampling", "bundle"])
    options = parser.parse_args()
    for part in (sampling, bundle):
        if options.only in (None, part.__name__):
            part(options.candidates)
