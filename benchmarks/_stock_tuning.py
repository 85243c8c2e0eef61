"""One run of stock `tune_tir`, as the baseline of tuning.py: its default model, search, builder and runner.

To be fair to it, the slow import of tensor intrinsics is taken out of its workers, builds get
time to finish, it uses the cores that this process may use, and the clock starts after the imports.
"""

import json
import sys
import time
import types
from pathlib import Path
from typing import Any


def skip_intrinsics() -> None:
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tvm.s_tir.tensor_intrin"))


def run(kernel: str, folder: Path, trials: int, seed: int) -> None:
    """Tune into `folder`, and write run.json: the wall time at which each trial's result was known."""
    import numpy as np
    import tvm.s_tir.tensor_intrin  # noqa: F401  # Stock's rules for a CPU with VNNI name one.
    import xgboost  # noqa: F401
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    from tircost import kernels, targets
    from tircost.measure.kernel_runner import set_threads

    mod, target, cores = kernels.load(kernel), targets.resolve("native"), targets.native_cores()
    set_threads(cores)
    known_at: list[float] = []

    @derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler: Any, task: int, candidates: list[Any], *_: Any) -> None:
            known_at.extend([time.monotonic() - start] * len(candidates))

    np.random.seed(seed)
    start = time.monotonic()
    ms.tune_tir(
        mod,
        target,
        str(folder),
        trials,
        builder=ms.builder.LocalBuilder(max_workers=cores, timeout_sec=60, initializer=skip_intrinsics),
        runner=ms.runner.LocalRunner(initializer=skip_intrinsics),
        measure_callbacks=[Clock(), *ms.MeasureCallback.create("default")],
        num_tuning_cores=cores,
        seed=seed,
    )
    (folder / "run.json").write_text(json.dumps({"wall": time.monotonic() - start, "known_at": known_at}))


if __name__ == "__main__":
    run(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
