"""Runs a program on one core of this machine for its outputs, whole or for a sample of their elements."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tircost.ir import weights
from tircost.ir.expressions import HALVES, dtype_of, intrinsic_name
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.tir import has_threads, signature
from tircost.ir.walk import contains, mapped
from tircost.measure import kernel_runner
from tircost.measure.building import compile_kernel
from tircost.measure.host_lowering import interleaved, on_host
from tircost.targets import resolve
from tircost.text import cause_in
from tircost.verify.inputs import Arguments
from tircost.verify.reference import Output, Request, Rounding
from tircost.verify.samples import Sample
from tircost.verify.slicing import CannotSlice, Sliced, sliced
from tircost.verify.undefined import probe

_MOST_FLOPS = 3e11  # For a program that cannot be sliced. It takes minutes.
_OPTIMIZED_FLOPS = 1e9  # Below this, LLVM's vectorizing and unrolling take longer than they save.
_UNOPTIMIZED_WORK = 5e6  # Up to so many operations and elements, any of its passes does.
_PLAIN_FLOPS = 2e7  # Up to this, about 0.02 s, it is run exactly as it is written.
_UNSLICED_FLOPS = 2e9  # Up to this, a few whole runs take less time than a slice takes to build.
_SLICED_SLOWDOWN = 16  # A slice adds one term at a time, where the whole kernel adds a vector.
_PROBE_SLOWDOWN = 100  # The probe tests each step, and does one at a time.
_FIRST_PLACES = 16
_GROWTH = 4, 64  # The least and the most, from one sample to the next that is tried.
_OVERDRAFT = 1.5
PACKING_LEVEL = 0  # LLVM's passes would take longer than they save.
_FROM_LIBM = ("erf", "atan", "atan2", "asin", "acos", "asinh", "acosh", "atanh", "hypot", "log1p", "tan")

Rewrite = Callable[[tirx.PrimFunc], tirx.PrimFunc]


def _in_float32(call: Any) -> Any:
    """TVM has some functions, such as erf, only for wide types on a CPU. A GPU has them for float16 too."""
    if dtype_of(call) not in HALVES or intrinsic_name(call) not in _FROM_LIBM:
        return call
    wide = getattr(tirx, intrinsic_name(call))(*(each.astype("float32") for each in call.args))
    return wide.astype(dtype_of(call))


@cache
def host_target(level: int) -> tvm.target.Target:
    return tvm.target.Target(dict(resolve("native", 1).export()) | {"opt-level": level})


def ready_for_host(program: tvm.IRModule) -> tvm.IRModule:
    func = program["main"]
    func = func.with_body(mapped(func.body, (tvm.ir.Call, _in_float32)))
    return tvm.IRModule({"main": func})


def built_for_host(program: tvm.IRModule, level: int) -> Any:
    """Below LLVM's `level` 2 it builds in a fifth of the time, and scalar loops may take ten times as long."""
    return compile_kernel(ready_for_host(program), host_target(level), checked=False)["main"]


def compiled_packings(splits: Sequence[weights.Split]) -> list[Any]:
    """The parts of programs that run once."""
    return [built_for_host(on_host(each.once), PACKING_LEVEL) for each in splits]


def _level_for(program: tvm.IRModule, flops: float) -> int:
    elements = sum(math.prod(shape) for _, shape in signature(program) if None not in shape)
    if flops + elements <= _UNOPTIMIZED_WORK:
        return 0
    return 3 if flops > _OPTIMIZED_FLOPS else 1


class _Program:
    """Each of its builds is made when it is first needed."""

    def __init__(
        self,
        program: tvm.IRModule,
        flops: float,
        as_written: bool,
        level: int | None = None,
        last_step: Rewrite | None = None,
        arguments: Arguments | None = None,
    ) -> None:
        self._program, self._flops, self._as_written = program, flops, as_written
        self._last_step = last_step
        self._level = _level_for(program, flops) if level is None else level
        self._arguments = arguments or Arguments(tvm.cpu())

    def _for_host(self, program: tvm.IRModule) -> tvm.IRModule:
        """The caller has done this, unless a slice needs the threads: its imports take a worker 0.3 s."""
        return on_host(program) if has_threads(program["main"].body) else program

    def _built(self, program: tvm.IRModule, level: int) -> Any:
        return built_for_host(
            rewrite_kernels(program, self._last_step) if self._last_step else program, level
        )

    @cached_property
    def _whole(self) -> Any:
        if self._flops > _MOST_FLOPS:
            raise CannotSlice("it is too large to run whole, and its data decides what a sample would need")
        program = self._for_host(self._program)
        if self._flops <= _PLAIN_FLOPS or self._as_written:
            return self._built(program, self._level)
        program = interleaved(program)
        # Sums in vectors leave LLVM's passes little to gain.
        has_vectors = contains(
            program["main"].body, tirx.For, lambda loop: loop.kind == tirx.ForKind.VECTORIZED
        )
        return self._built(program, 0 if has_vectors and self._flops <= _OPTIMIZED_FLOPS else self._level)

    @cached_property
    def _slice(self) -> tuple[Sliced, Any, Any] | None:
        with suppress(CannotSlice):
            parts = sliced(self._program)
            return (parts, built_for_host(parts.mark, 1), self._built(self._for_host(parts.run), self._level))
        return None

    def outputs(self, request: Request) -> list[Output]:
        plan = request.inputs.plan
        arguments = self._arguments.of(request.inputs)
        arguments += [] if request.choice is None else [tvm.runtime.tensor(request.choice)]
        written = [at for at, entry in enumerate(plan) if entry["written"]]
        if request.places is None or not self._is_worth_slicing(request) or self._slice is None:
            self._whole(*arguments)
            return [arguments[at].numpy() for at in written]
        places, flags = self._affordable(
            arguments, dict(zip(written, request.places, strict=True)), request.budget
        )
        self._slice[2](*arguments, *flags)
        return [Sample(each, arguments[at].numpy().reshape(-1)[each]) for at, each in places.items()]

    def _is_worth_slicing(self, request: Request) -> bool:
        if self._flops <= _UNSLICED_FLOPS:
            return False
        size = sum(math.prod(entry["shape"]) for entry in request.inputs.plan if entry["written"])
        are_few = _SLICED_SLOWDOWN * sum(map(len, request.places or ())) < size
        return are_few or math.isfinite(request.budget) or self._flops > _MOST_FLOPS

    def _affordable(
        self, arguments: list[Any], wanted: dict[int, np.ndarray], budget: float
    ) -> tuple[dict[int, np.ndarray], list[Any]]:
        """The first of the wanted places, as many as the budget buys, and the flags of the work that they need."""

        def first(count: int) -> dict[int, np.ndarray]:
            return {at: each[:count] for at, each in wanted.items()}

        most = max(map(len, wanted.values()))
        count = most if math.isinf(budget) else _FIRST_PLACES
        flags, work = self._flags(arguments, first(count))
        budget = max(budget, work)  # Further places may need no work but that which the first ones do.
        while count < most:
            larger = int(count * np.clip(budget / max(work, 1), *_GROWTH))
            more_flags, work = self._flags(arguments, first(larger))
            if work > _OVERDRAFT * budget:
                break
            count, flags = larger, more_flags
        return first(count), flags

    def _flags(self, arguments: list[Any], places: dict[int, np.ndarray]) -> tuple[list[Any], float]:
        assert self._slice is not None
        parts, mark, _ = self._slice
        masks = []
        for position, shape in parts.masks:
            mask = np.zeros(shape, "uint8")
            if position in places:
                mask.reshape(-1)[places[position]] = 1
            masks.append(tvm.runtime.tensor(mask))
        flags = [tvm.runtime.tensor(np.zeros(count, "uint8")) for count in parts.units]
        mark(*arguments, *masks, *flags)
        shares = (
            np.count_nonzero(each.numpy()) / count for each, count in zip(flags, parts.units, strict=True)
        )
        return flags, sum(share * work for share, work in zip(shares, parts.work, strict=True))


class PlainKernel:
    """The unscheduled kernel, and its probe. Calling it answers a reference's requests."""

    def __init__(
        self,
        kernel: tvm.IRModule,
        flops: float,
        rounding: Rounding,
        last_step: Rewrite | None = None,
        arguments: Arguments | None = None,
    ) -> None:
        """`last_step` rewrites the kernel just before it is built. `arguments` may serve another program too."""
        self._last_step, self._arguments = last_step, arguments
        self._kernel, self._flops, self._rounding = on_host(kernel), flops, rounding

    @cached_property
    def _plain(self) -> _Program:
        return _Program(
            self._kernel, self._flops, as_written=False, last_step=self._last_step, arguments=self._arguments
        )

    @cached_property
    def _probe(self) -> _Program:
        probed = probe(self._kernel, self._rounding.terms, self._rounding.share)
        return _Program(probed, _PROBE_SLOWDOWN * self._flops, True, min(_level_for(probed, self._flops), 1))

    def __call__(self, requests: Sequence[Request]) -> list[list[Output]]:
        return [(self._plain if each.choice is None else self._probe).outputs(each) for each in requests]


_plain_kernel: PlainKernel


def reference_outputs(kernel: PlainKernel | None, requests: Sequence[Request]) -> list[list[Output]] | str:
    """In a worker: the outputs, or why there are none. With no kernel it is that of the last call."""
    global _plain_kernel
    kernel_runner.silence()
    kernel_runner.set_threads(1)
    _plain_kernel = _plain_kernel if kernel is None else kernel
    try:
        return _plain_kernel(requests)
    except Exception as error:
        return cause_in(error)


def schedule_outputs(
    program: tvm.IRModule, flops: float, requests: Sequence[Request], level: int = 3
) -> list[list[Output]] | str:
    """The same, of a scheduled program from `on_host`, or of one that has threads. They run one after another."""
    kernel_runner.silence()
    kernel_runner.set_threads(1)
    try:
        return list(map(_Program(program, flops, as_written=True, level=level).outputs, requests))
    except Exception as error:
        return cause_in(error)
