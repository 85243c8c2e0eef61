"""The time of a kernel or of a network, with nothing built or run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tvm

import costmodel
import featurize
from _tircost_base.errors import TircostError
from _tircost_base.files import scratch_folder
from costmodel.explanation.advice.advising import Advice, advise, edits_of
from costmodel.explanation.breakdown import Breakdown
from costmodel.seconds import estimating
from costmodel.seconds.network import in_network
from tircost import frontends
from tircost.compiler import pipeline
from tircost.compiler.tvm_warnings import without_tvm_warnings
from tircost.frontends.network import Network
from tircost.graph.precision import check_precision
from tircost.ir.tir import symbolic_sizes
from tircost.kernels.loading import is_spec
from tircost.text import first_line
from tircost.tuning.task import Task, at_precision, task_of
from tircost.tuning.tuner import favourites

QUANTIZED = ("int8", "int4")


@dataclass
class KernelPrediction:
    as_written: Breakdown
    scheduled: Breakdown | None = None  # With the model's choice, if the kernel had no schedule of its own.
    variant: str | None = None
    advice: list[Advice] = field(default_factory=list)  # For the kernel as it is written.

    @property
    def time(self) -> Breakdown:
        return self.scheduled or self.as_written


@dataclass
class NetworkPrediction:
    time: Breakdown
    kernels: pd.DataFrame  # task, calls, seconds, low, high (of one call), share, cause, variant, note
    unpriced: dict[str, int]  # The calls of each operator that is no kernel, and is left out.


def _has_schedule(mod: tvm.IRModule) -> bool:
    """Whether it is lowered, or a loop is vectorized, unrolled, parallel or bound to threads."""
    loops = featurize.loops(mod)
    has_blocks = (featurize.extract(mod)["block"] != "").all()
    marked = (loops["kind"] != "serial") | loops["auto_unrolled"]
    return bool(marked.any() or not has_blocks or mod["main"].attrs.get("tirx.is_scheduled"))


def predict_kernel(
    workload: str,
    target: tvm.target.Target,
    ranker: costmodel.Ranker,
    bindings: Mapping[str, int],
    cold: bool,
    precision: str | None = None,
    **options: Any,
) -> KernelPrediction:
    """`options` are those of `favourites`."""

    def estimated(program: tvm.IRModule) -> Breakdown:
        return Breakdown.of(estimating.estimate(ranker._time_model, program, target, cold=cold))

    check_precision(precision, target)
    task = at_precision(task_of(workload, target, bindings), precision)
    if unbound := sorted(size.name for size in symbolic_sizes(task.mod["main"])):
        raise TircostError(
            f"the time depends on the size {unbound[0]}. Give it with --bind {unbound[0]}=SIZE."
        )
    prediction = KernelPrediction(estimated(task.mod))
    if not is_spec(workload):
        prediction.advice = advise(ranker, *edits_of([task.mod], target), target)
    if not _has_schedule(task.mod):
        ((program, variant),) = favourites([task], target, ranker, **options)
        if program is not None:
            prediction.scheduled, prediction.variant = estimated(program), variant
    return prediction


def predict_tasks(
    tasks: Sequence[Task],
    programs: Sequence[tvm.IRModule],
    target: tvm.target.Target,
    ranker: costmodel.Ranker,
) -> tuple[Breakdown, pd.DataFrame]:
    """A network whose kernels are these programs, and a row for each."""
    calls = np.array([int(each.weight) for each in tasks])
    each, whole = in_network(ranker._time_model, list(programs), calls, target)
    table = each.table.assign(share=calls * each.table["seconds"] / whole.table["seconds"][0])
    table.insert(0, "task", [task.name for task in tasks])
    table.insert(1, "calls", calls)
    table["cause"] = np.array(each.causes.columns)[each.causes.to_numpy().argmax(axis=1)]
    return Breakdown.of(whole), table


def _write_quantized(path: str | os.PathLike[str], network: Network, precision: str, copy: Path) -> None:
    from tircost.frontends.onnx import quantizing

    try:
        if precision == "int8":
            quantizing.write_int8(path, copy, [network.sample_inputs({}, 0)])
        else:
            quantizing.write_int4(path, copy)
    except Exception as error:  # onnxruntime's quantizer fails with errors of many types.
        raise TircostError(f"{path} cannot be quantized to {precision}: {first_line(error)}") from None


@without_tvm_warnings()
def predict_network(
    path: str | os.PathLike[str],
    target: tvm.target.Target,
    ranker: costmodel.Ranker,
    shapes: Mapping[str, Sequence[int]],
    bindings: Mapping[str, int],
    precision: str | None = None,
    **options: Any,
) -> NetworkPrediction:
    """With a `precision` among `QUANTIZED`, it is for a quantized copy of an ONNX model."""
    if frontends.is_ranged(shapes, bindings):
        raise TircostError("a time is predicted for one size. Give the size in use, in place of the range.")
    network = frontends.load(path, shapes, bindings)
    if precision in QUANTIZED:
        with scratch_folder() as folder:
            _write_quantized(path, network, precision, copy := folder / "quantized.onnx")
            return predict_network(copy, target, ranker, shapes, bindings, **options)
    check_precision(precision, target)
    mod = pipeline.fuse(network, target, precision)
    tasks = pipeline.tasks_of(mod, target)
    chosen = favourites(tasks, target, ranker, **options)
    programs = [
        task.mod if program is None else program for task, (program, _) in zip(tasks, chosen, strict=True)
    ]
    whole, table = predict_tasks(tasks, programs, target, ranker)
    table["variant"] = [variant for _, variant in chosen]
    table = table.sort_values("share", ascending=False, kind="stable")
    columns = ["task", "calls", "seconds", "low", "high", "share", "cause", "variant", "note"]
    return NetworkPrediction(whole, table[columns], pipeline.taskless(network, mod))
