"""One kernel for a range of sizes: it is tuned at the largest, and checked at several."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import tvm
from tvm import tirx

import costmodel
from _tircost_base.errors import TircostError
from tircost import kernels
from tircost.backend import backend_for
from tircost.frontends import ranges
from tircost.graph.dynamic_shapes import scheduling, upper_bounds
from tircost.graph.dynamic_shapes.ranges import is_within
from tircost.ir.expressions import is_constant
from tircost.ir.tir import buffer_params, symbolic_sizes
from tircost.ir.walk import substituted, variables_in
from tircost.kernels import builtin, script
from tircost.kernels.loading import is_spec
from tircost.measure import MeasureContext
from tircost.measure.checking import check, verdict_on
from tircost.runtime.sizes import Range, Ranges, in_words
from tircost.space.space import Candidate, Space
from tircost.space.variants import forms
from tircost.tuning.result import TuneResult
from tircost.tuning.task import Task, task_of
from tuning_logs.store.writer import as_module

_GUESSES = 8
_SMALL = 64  # Below this size, a last, partial vector is much of the work.


def split_bindings(bindings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Range]]:
    """The sizes that have one value, and those that have a range."""
    fixed, varying = dict[str, Any](), dict[str, Any]()
    for name, value in bindings.items():
        size = ranges.parsed(value) if isinstance(value, str | range | Range) else value
        if size is None:
            raise TircostError(
                f"the size {name} must be a whole number or a range such as 1..512, not {value!r}."
            )
        (varying if isinstance(size, Range) else fixed)[name] = size
    return fixed, varying


def _by_estimate(candidates: list[Candidate], target: Any) -> list[Candidate]:
    if len(candidates) < 2:
        return candidates
    with warnings.catch_warnings(action="ignore"):  # Tuning has warned of a distant target.
        ranker = costmodel.Ranker.pretrained(target)
        seconds = ranker.estimate([each.mod for each in candidates], target)["seconds"]
    return [candidates[at] for at in seconds.fillna(math.inf).argsort()]


def fit_to_range(task: Task, result: TuneResult, symbolic: list[Any], target: Any, smallest: int) -> None:
    """Some winners are right, or fast, only at the largest sizes. One of the rules' guesses takes their place.

    `symbolic` are the kernels that the task stands for, and `smallest` is the least size in their ranges.
    """

    def fits(schedule: Any) -> bool:
        return all(scheduling.fits(each, schedule) for each in symbolic)

    def suits(schedule: Any) -> bool:
        return fits(schedule) and (
            smallest >= _SMALL or all(scheduling.suits_small_sizes(each, schedule) for each in symbolic)
        )

    if suits(result.schedule):
        return
    form = next(
        each for each in forms(task.mod, target, varies=task.varies) if each.variant == result.variant
    )
    guesses = Space(form.mod, target).first(_GUESSES)
    suited = [each for each in guesses if suits(each.schedule)]
    if not suited and not fits(result.schedule):
        suited = [each for each in guesses if fits(each.schedule)]
    for guess in _by_estimate(suited, target):
        verdict = verdict_on(MeasureContext(task.mod, target), guess.schedule, form=form.mod)
        if verdict.matches:
            result.schedule, result.rule = guess.schedule, guess.rule
            result.checked, result.check = True, verdict.words
            result.seconds = result.gflops = math.nan
            return


@dataclass(frozen=True)
class RangedKernel:
    name: str
    func: tirx.PrimFunc  # With symbolic sizes, and marked with their upper bounds.
    ranges: Ranges

    @classmethod
    def of(cls, workload: Any, target: Any, fixed: Mapping[str, int], varying: Ranges) -> Self:
        if not backend_for(target).supports_ranges:
            raise TircostError(f"a range of sizes is for a CPU, not {target.kind.name}. Give one size.")
        if empty := [name for name, each in varying.items() if not each.low]:
            raise TircostError(f"the range of {empty[0]} must start at 1 or more.")
        if isinstance(workload, str | os.PathLike) and is_spec(name := os.fspath(workload)):
            for end in ranges.ends(varying):
                kernels.load(name, {**fixed, **end}, target)
            func = builtin.build(name, fixed, target, symbolic=varying)["main"]
        else:
            task = task_of(workload, target, fixed)
            name, func = task.name, task.mod["main"]
        script.bind(func, dict.fromkeys(varying, 1))  # It names a size that the kernel lacks.
        sizes = symbolic_sizes(func)
        if unbound := [each.name for each in sizes if each.name not in varying]:
            raise TircostError(f"the size {unbound[0]} has no value. Give it a number or a range.")
        marked = upper_bounds.with_upper_bounds(func, {each: varying[each.name] for each in sizes})
        if marked is None or len(buffer_params(func)) < len(func.params):
            raise TircostError(
                f"{name} cannot be tuned for a range of {' and '.join(varying)}. Such a size may only bound "
                "loops, buffers and their padding. A mean or a concatenation along it, or a "
                "scalar argument, needs one size."
            )
        return cls(name, marked, varying)

    @property
    def task(self) -> Task:
        return Task(self.name, as_module(upper_bounds.at_upper_bounds(self.func)), varies=True)

    def finish(self, task: Task, result: TuneResult) -> None:
        """Give the result of `task` a program for the whole range, or raise an error if that is not right."""
        fit_to_range(task, result, [self.func], result.target, min(each.low for each in self.ranges.values()))
        if not scheduling.fits(self.func, result.schedule):
            result.reason = "no schedule of it serves the whole range, so it is compiled as it was written"
            result.seconds = result.gflops = math.nan
        program = scheduling.program_of(self.func, result.schedule)["main"]
        samples = ranges.samples({}, self.ranges, {})
        for sizes in samples:
            kernel = script.bind(self.func, sizes)
            verdict = check(as_module(kernel), as_module(_with_shapes_of(program, kernel)), result.target)
            if not verdict.matches:
                raise TircostError(
                    f"the winner for {self.name} fails its check at {in_words(sizes)}: {verdict.words}."
                )
        result.check += f", at {'; '.join(map(in_words, samples))}"
        result.ranged_program = as_module(
            program.with_body(tirx.SeqStmt([*self._asserts(program), program.body]))
        )

    def _asserts(self, program: tirx.PrimFunc) -> Iterator[tirx.Stmt]:
        """With other sizes the program would leave a part of its output unwritten."""
        ends = [script.bind(self.func, each) for each in ranges.ends(self.ranges)]
        lows, highs = (_sizes_at(program, each) for each in ends)
        message = tvm.ir.StringImm(
            f"the kernel is for {in_words(self.ranges)}, and an argument is outside that."
        )
        for size in highs:
            is_inside = tirx.And(lows[size] <= size, size <= highs[size])
            yield tirx.AssertStmt(is_inside, tvm.ir.StringImm("ValueError"), [message])
        pairs = _size_pairs(program, self.func)
        named = {given: own.astype(given.ty.dtype) for own, given in pairs if isinstance(given, tvm.ir.Var)}
        for given, own in named.items():
            yield tirx.AssertStmt(
                is_within(own, self.ranges[given.name]), tvm.ir.StringImm("ValueError"), [message]
            )
        for own, given in pairs:
            if not is_constant(given) and variables_in(given) <= named.keys():
                fits = tirx.EQ(own.astype(given.ty.dtype), substituted(given, named))
                words = tvm.ir.StringImm(f"an argument's size is not {given}.")
                yield tirx.AssertStmt(fits, tvm.ir.StringImm("ValueError"), [words])


def _size_pairs(program: tirx.PrimFunc, kernel: tirx.PrimFunc) -> list[tuple[Any, Any]]:
    """Each dimension of the program's arguments, with the kernel's."""
    buffers = zip(program.params, kernel.params, strict=True)
    return [pair for own, given in buffers for pair in zip(own.shape, given.shape, strict=True)]


def _sizes_at(program: tirx.PrimFunc, kernel: tirx.PrimFunc) -> dict[Any, int]:
    """The value of each of the program's variables, when its arguments have the kernel's constant shapes."""
    return {size: int(value) for size, value in _size_pairs(program, kernel) if isinstance(size, tvm.ir.Var)}


def _with_shapes_of(program: tirx.PrimFunc, kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    return script.bind(program, {size.name: value for size, value in _sizes_at(program, kernel).items()})
