"""Tunes a model's kernels, compiles it, and compares the library with its reference."""

# ruff: noqa: E402  TVM's version is checked before anything imports it.

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from _tircost_base import cache_folder
from _tircost_base.errors import TircostError
from _tircost_base.files import scratch_folder
from _tircost_base.garbage import collecting_only_new_objects
from _tircost_base.install import require_tvm
from _tircost_base.progress import narrated, stage
from _tircost_base.workers import warm_up

require_tvm()

from tircost import frontends, targets
from tircost.backend import backend_for
from tircost.compiler import building, library
from tircost.compiler.checks import verdicts
from tircost.compiler.checks.harness import Harness
from tircost.compiler.checks.reference import ReferenceRefused, ReferenceRunner
from tircost.compiler.fused_network import FusedNetwork
from tircost.compiler.library_builder import Library, LibraryBuilder, stopped_by
from tircost.compiler.library_cache import LibraryCache
from tircost.compiler.model_result import ModelResult, task_table
from tircost.compiler.tvm_warnings import without_tvm_warnings
from tircost.frontends.network import Arrays, Network
from tircost.graph.memory import require_memory
from tircost.graph.precision import check_precision
from tircost.tuning.tuner import Task


@without_tvm_warnings()
def model_tasks(
    path: Any,
    target: Any = "native",
    *,
    shapes: Mapping[str, Any] | None = None,
    bindings: Mapping[str, Any] | None = None,
) -> list[Task]:
    """The kernels that `tune_model` would tune."""
    target, network = targets.resolve(target), frontends.load(path, shapes or {}, bindings or {})
    _require_support_for_ranges(network, target)
    return FusedNetwork(network, target).tasks


def _require_support_for_ranges(network: Network, target: Any) -> None:
    if network.ranges and not backend_for(target).supports_ranges:
        raise TircostError(f"a range of sizes is for a CPU, not {target.kind.name}. Give one size.")


def _destination(output: str | os.PathLike[str] | None, work_dir: str | os.PathLike[str]) -> Path:
    destination = Path(output or Path(work_dir, "model.so")).absolute()
    if destination.suffix not in (".so", ".dylib") or destination.is_dir():
        raise TircostError(f"the library's name must end in .so, and {output} does not.")
    for each in (destination, _rejected(destination)):
        library.check_destination(each)
    return destination


def _rejected(destination: Path) -> Path:
    """TVM chooses its loader by the ending, so nothing loads this by mistake."""
    return destination.with_name(destination.name + ".rejected")


def _load(
    path: Any, shapes: Mapping[str, Any], bindings: Mapping[str, Any], given: Arrays, scratch: Path
) -> Network:
    if not frontends.is_ranged(shapes, bindings):
        shapes = {**{name: each.shape for name, each in given.items()}, **shapes}
    network = frontends.load(path, shapes, bindings, scratch)
    for name, array in given.items():
        if name not in network.inputs:
            raise TircostError(f"the model has no input {name}. Its inputs are {', '.join(network.inputs)}.")
        if not network.ranges and array.shape != (shape := network.shapes[name]):
            raise TircostError(
                f"the input {name} has the shape {list(shape)}, but its sample {list(array.shape)}."
            )
    return network


def _choose_samples(harness: Harness, mod: Any, given: Arrays, seed: int, runs_here: bool) -> None:
    """It comes before any tuning, since a library that cannot be compared is not handed out."""
    network = harness.network
    try:
        harness.choose_samples(mod, given, seed, network.sample_sizes(given))
    except ReferenceRefused as error:
        if runs_here:
            raise TircostError(
                f"{network.reference} runs the model on none of the inputs that were tried, so no library "
                f"could be checked. Give inputs that it takes (--sample-inputs). It says: {error}"
            ) from None
        harness.note(f"{network.reference} was not run: {error}")


def _note_precision(harness: Harness, precision: str | None) -> None:
    if precision == harness.rounding.narrowest:
        harness.note(f"Contractions round their operands to {precision}, which the error includes.")
    elif precision:
        harness.note(f"The model has no float32 contraction, so the precision {precision} changes nothing.")


def _time_reference(harness: Harness) -> float:
    if not harness.samples:
        return math.nan
    cores = targets.cores_of(harness.target) or targets.native_cores()
    return harness.reference.seconds(harness.samples[0], cores)


class _Compiled(NamedTuple):
    """A library in the scratch folder, and what its comparison with the reference found."""

    library: Library
    verdict: verdicts.NetworkVerdict
    untuned_seconds: float = math.nan
    seconds: float = math.nan


def _compile_for_this_machine(builder: LibraryBuilder, is_timed: bool) -> _Compiled:
    harness = builder.harness
    untuned_seconds = builder.untuned_seconds() if is_timed else math.nan
    fastest = builder.fastest(runs_here=True)
    builder.fused.release_weights()
    with stage("comparing", builder.show):
        runs = harness.run(fastest.path, harness.samples, is_timed)
        verdict = verdicts.verdict_on(harness, runs, builder.fused, fastest.schedules, builder.untuned)
    return _Compiled(fastest, verdict, untuned_seconds, runs[0].seconds if is_timed else math.nan)


def _compile_for_another_machine(builder: LibraryBuilder, why_not_here: str) -> _Compiled:
    """Only its import can be checked, on this machine's CPU."""
    harness = builder.harness
    harness.note(f"The library was not run: {why_not_here}.")
    with stage(f"running {harness.network.reference}", builder.show), harness.reference:
        verdict = verdicts.verdict_on_host(harness)
    return _Compiled(builder.fastest(runs_here=False), verdict)


def _first_difference(builder: LibraryBuilder, compiled: _Compiled, runs_here: bool) -> str | None:
    """None unless the library is wrong."""
    verdict, schedules = compiled.verdict, compiled.library.schedules
    if verdict.matches is not False or verdict.sample is None:
        return None
    with stage("finding the first difference", builder.show):
        untuned = builder.untuned if runs_here else None
        return verdicts.first_difference(
            builder.harness, verdict.sample, builder.fused.mod, schedules, untuned
        )


def _result(
    builder: LibraryBuilder, compiled: _Compiled, destination: Path, reference_seconds: float, runs_here: bool
) -> ModelResult:
    """A library that is wrong is to lie beside its destination."""
    harness, first_difference = builder.harness, _first_difference(builder, compiled, runs_here)
    if first_difference is not None and destination.exists():
        harness.note(f"{destination} is from an earlier run, and was left as it is.")
    return ModelResult(
        library=destination if first_difference is None else _rejected(destination),
        work_dir=Path(builder.options["work_dir"]).absolute(),
        tasks=task_table(compiled.library.results, compiled.library.applied),
        seconds_before=compiled.untuned_seconds,
        seconds_after=compiled.seconds,
        onnxruntime_seconds=reference_seconds,
        max_error=compiled.verdict.errors.absolute,
        relative_error=compiled.verdict.errors.relative,
        matches=compiled.verdict.matches,
        stopped_by=stopped_by(compiled.library.results),
        notes=harness.notes,
        first_difference=first_difference,
        untuned=builder.fused.untuned,
    )


@collecting_only_new_objects()
def tune_model(
    path: Any,
    target: Any = "native",
    *,
    work_dir: str | os.PathLike[str],
    shapes: Mapping[str, Any] | None = None,
    bindings: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    output: str | os.PathLike[str] | None = None,
    cores: int | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    precision: str | None = None,
    started: float | None = None,
    **options: Any,
) -> ModelResult:
    """Tune a network's kernels, and compile it into `output`, by default `model.so` in `work_dir`.

    It is the path of an ONNX file, a Relax IRModule or an ExportedProgram. Its reference is onnxruntime, TVM's
    default build or torch.

    Open input sizes come from `shapes` (by input), `bindings` (by the size's name) or `inputs`, the arrays on
    which the library is timed and compared with the reference; those not given are random. A size may be
    a range, as `range(1, 513)` or `"1..512"`, and one library then serves all of it. With the `precision` "bfloat16",
    contractions round their float32 operands to that type. The other options are those of `tircost.tune`. A library
    whose outputs differ does not take the name of `output`.
    """
    started = time.monotonic() if started is None else started
    target, show = targets.resolve(target, cores), options.get("show", True)
    check_precision(precision, target)
    if options.get("trials") != 0 and not (options.get("rpc") or options.get("measurer")):
        targets.require_gpu(target, os.fspath(path) if isinstance(path, str | os.PathLike) else "MODEL.onnx")
    destination, shapes, bindings = _destination(output, work_dir), shapes or {}, bindings or {}
    given = {name: np.asarray(value) for name, value in (inputs or {}).items()}
    options = dict(reuse=True, work_dir=work_dir, time_limit=time_limit, seed=seed, started=started) | options
    cache_folder.limit_bytes()  # A limit that is no number is refused before the long work.
    cached = LibraryCache(
        path, target, frontends.parsed(shapes, bindings), given, options | {"precision": precision}
    )
    if found := cached.take(destination):
        return found

    warm_up()
    why_not_here = targets.why_not_here(target)
    runs_here = why_not_here is None
    is_timed = not isinstance(path, Network)  # One that a backend made has no reader for its report.
    with without_tvm_warnings(), scratch_folder() as folder:
        with stage("importing", show):
            network = _load(path, shapes, bindings, given, folder)
            _require_support_for_ranges(network, target)
            building.check_linker(target, options.get("linker"))
            fused = FusedNetwork(network, target, precision, bool(options.get("exact_math")))
            require_memory(fused.mod)
            network = network.limited_like(fused.mod)
        with ReferenceRunner(network) as reference:
            harness = Harness(network, target, reference, folder)
            with stage(f"running {network.reference}", show), reference:
                _choose_samples(harness, fused.mod, given, seed, runs_here)
                _note_precision(harness, precision)
                reference_seconds = _time_reference(harness) if is_timed else math.nan
            builder = LibraryBuilder(fused, target, harness, options)
            with narrated(started):  # A user's mistake has been refused by now, in its one line.
                if why_not_here is None:
                    compiled = _compile_for_this_machine(builder, is_timed)
                else:
                    compiled = _compile_for_another_machine(builder, why_not_here)
                result = _result(builder, compiled, destination, reference_seconds, runs_here)
        if options["reuse"] and result.matches is not False:
            builder.keep_kernels(compiled.library)
            cached.put(result, compiled.library.path, fused.tasks)
        library.move(compiled.library.path, result.library)
    if options["reuse"]:
        cache_folder.trim()
    return result
