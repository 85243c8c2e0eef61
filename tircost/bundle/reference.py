"""What a bundle knows of a kernel: how to make its inputs, and what its outputs must be."""

from typing import Any

import numpy as np
import tvm
from tvm.s_tir import meta_schedule as ms

from tircost import kernels
from tircost.bundle.runner.inputs import checksum, make_inputs
from tircost.measure.host_lowering import interleaved, on_host
from tircost.measure.host_runs import built_for_host
from tircost.measure.kernel_runner import set_threads
from tircost.verify.digest import digest_of_output
from tircost.verify.integer_widths import widened
from tircost.verify.tolerance import FLOAT_TYPES, is_float


def _outputs(
    mod: tvm.IRModule, plan: list[dict[str, Any]], inputs: list[np.ndarray]
) -> dict[int, np.ndarray]:
    set_threads(1)
    built = built_for_host(interleaved(on_host(mod)), level=3)
    arguments = [
        array.item() if entry["shape"] is None else tvm.runtime.tensor(array.view(entry["dtype"]))
        for entry, array in zip(plan, inputs, strict=True)
    ]
    built(*arguments)
    return {at: arguments[at].numpy() for at, entry in enumerate(plan) if entry["written"]}


def scalars(plan: list[dict[str, Any]]) -> dict[int, float]:
    """The values of the scalar arguments, by position."""
    if all(entry["shape"] is not None for entry in plan):
        return {}
    return {at: value.item() for at, value in enumerate(make_inputs(plan)) if plan[at]["shape"] is None}


def describe(name: str, mod: tvm.IRModule, with_outputs: bool = True) -> dict[str, Any]:
    """The contents of a bundle's file for this kernel. For its outputs, the unscheduled kernel runs on the CPU."""
    plan = widened(mod["main"], kernels.input_plan(mod))
    for entry in plan:
        if is_float(entry["dtype"]) and entry["dtype"] not in FLOAT_TYPES:
            raise ValueError(f"numpy cannot hold {entry['name']}, which is {entry['dtype']}")
    described = {"name": name, "workload": ms.database.Workload(mod).as_json(), "inputs": plan}
    if not with_outputs:
        return described
    inputs = make_inputs(plan)
    has_floats = any(is_float(entry["dtype"]) for entry in plan)
    digests = {
        at: digest_of_output(output, plan[at]["dtype"], has_floats)
        for at, output in _outputs(mod, plan, inputs).items()
    }
    return described | {"input_checksums": checksum(inputs), "numpy": np.__version__, "outputs": digests}
