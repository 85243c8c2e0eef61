"""Products of small integers or of bfloat16, with an instruction that sums two or four into each 32-bit lane.

Every sum of integers is exact. Without VNNI, x86 multiplies operands that are widened to 16 bits, unless the weights
have only seven: its instruction on bytes, `pmaddubsw`, would saturate.

Lowering fails on a tile that reads a vector at a constant place. So data of one step is kept as words, a panel of one
vector has one dimension, and a sum of one turn gets two vectors.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import starmap
from math import prod
from operator import or_
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir.schedule import ScheduleError

from featurize.dots import RANGES, Dot
from featurize.machines import machine
from tircost.ir import bfloat16
from tircost.ir.expressions import dtype_of
from tircost.ir.walk import contains, nodes, positions_used, substituted
from tircost.space.knobs import ceil_div
from tircost.space.rules.analysis.inlining import stays_small
from tircost.space.rules.analysis.stages import Stage, factors, readers, stages_of
from tircost.space.variants.dot_instructions import annotations_for, updated
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.variant import Variant
from tircost.space.variants.vector_epilogue import VectorOutput

_MAY_WRAP = tirx.Cast, tirx.Add, tirx.Sub, tirx.Mul, tirx.LShift
# What is added to bytes of the other signedness, so that they fit this type.
_SHIFTS = {"int8": -128, "uint8": 128}
_FEW_USES = 8
_NAMES = {"int8": "byte-quads", "uint8": "byte-quads", "int16": "int16-pairs", "bfloat16": "bfloat16-pairs"}


def _is_within(value: Any, kind: str) -> bool:
    bounds, (low, high) = tvm.sym.Analyzer().const_int_bound(value), RANGES[kind]
    return bool(low <= bounds.min_value and bounds.max_value <= high)


def _unknown_if_it_wraps(node: Any) -> Any:
    """TVM's bounds assume that no integer wraps around, so they take a uint8 cast to int8 to be positive."""
    kind = dtype_of(node)
    if kind not in RANGES:
        return node
    is_cast = isinstance(node, tirx.Cast)
    exact = node.value if is_cast else type(node)(node.a.astype("int64"), node.b.astype("int64"))
    return node if _is_within(exact, kind) else tirx.Var("wrapped", kind)


def _fits(value: Any, kind: str) -> bool:
    if kind == "bfloat16":
        return bfloat16.is_widened(value)
    return _is_within(tvm_ffi.structural_map(value, (_MAY_WRAP, _unknown_if_it_wraps)), kind)


def _as_integer(value: Any) -> Any:
    return bfloat16.bits_of(value).astype("int32") if bfloat16.is_widened(value) else value


def _inline_operands(rewriter: KernelRewriter) -> None:
    """Inline the casts and zero points that feed a sum of integers, so that the operands' ranges show."""
    for stage in reversed(rewriter.stages):
        users = readers(stage, stages_of(rewriter.schedule))
        feeds = users and all(user.reduces for user in users)
        is_map = not stage.reduces and not stage.guarded_axes and str(stage.write.buffer.dtype) == "int32"
        if feeds and is_map and stays_small(stage, users):
            with contextlib.suppress(ScheduleError):
                rewriter.schedule.compute_inline(stage.block)
    rewriter.stages = stages_of(rewriter.schedule)


def _panel_vectors(width: int, lanes: int, registers: int, turns: int) -> int:
    """A panel is as wide as a register tile, and divides the width if one can."""
    usual = (4, 2, 3) if registers > 16 else (2, 3)
    return (
        1
        if width <= lanes and turns > 1
        else next((each for each in usual if width % (each * lanes) == 0), 2)
    )


def _clamped(index: Any, size: int, step: int) -> Any:
    return tirx.min(index, size - 1) if size % step else index


def _word(terms: Sequence[Any], bits: int) -> Any:
    """An int32 with the low bits of each, the first lowest."""
    fields = (
        each.astype(f"uint{bits}").astype("uint32") << tirx.const(bits * at, "uint32")
        for at, each in enumerate(terms)
    )
    return reduce(or_, fields).astype("int32")


class _Product:
    """A sum of `data` times `weight`.

    Lanes run along `_n`, an axis that only the weight has. Terms are grouped along `_k`, a summed axis that is
    one dimension of the data's buffer.
    """

    def __init__(self, stage: Stage, data: Any, weight: Any) -> None:
        self._stage, self._data, self._weight = stage, data, weight
        self._variables = variables = [stage.variables[axis.parts[0].variable] for axis in stage.axes]
        in_data, self._in_weight = (positions_used(each, variables) for each in (data, weight))
        self._n = [at for at in stage.spatial if at in self._in_weight - in_data][-1:]
        self._loads = [each for each in nodes(data, tvm.ir.TensorLoad) if positions_used(each, variables)]
        indices = [index for load in self._loads for index in load.indices]
        plain = [
            at
            for at in stage.summed
            if any(map(variables[at].same_as, indices))
            and sum(at in positions_used(each, variables) for each in indices) == 1
        ]
        self._k = sorted(plain, key=stage.extents.__getitem__)[-1:]

    def shift_for(self, dot: Dot) -> int | None:
        """What has to be added to the data to suit the instruction, or None if nothing helps."""
        if not self._n or not self._k or len(self._loads) != 1 or dtype_of(self._data) != dot.total:
            return None
        if positions_used(self._with_load(tirx.const(0, self._loads[0].ty.dtype)), self._variables):
            return None
        if not _fits(self._weight, dot.weight):
            return None
        if _fits(self._data, dot.data):
            return 0
        shift = _SHIFTS.get(dot.data)
        return shift if shift and _fits(self._data + shift, dot.data) else None

    def _with_load(self, value: Any) -> Any:
        """The data as an integer, with this in place of its load."""
        return tvm_ffi.structural_map(
            _as_integer(self._data),
            (tvm.ir.TensorLoad, lambda load: value if positions_used(load, self._variables) else load),
        )

    def _at(self, expression: Any, axes: list[int], values: Any, *ends: tuple[Any, int, int]) -> Any:
        """With these values of some axes. It is 0 where an index is past a size that was rounded up to a step."""
        zero = tirx.const(0, "int32")
        named = {self._variables[axis]: value for axis, value in zip(axes, values, strict=True)}
        value = substituted(expression, dict.fromkeys(self._stage.variables, zero) | named)
        inside = [index < size for index, size, step in ends if size % step]
        return tirx.if_then_else(tirx.all(*inside), value, zero) if inside else value

    def _sizes(self, axes: list[int]) -> list[int]:
        return [self._stage.extents[axis] for axis in axes]

    def _weights_byte(self, dot: Dot, uses: int) -> str | None:
        """The type in which weights wait to be widened, if they are used so seldom that memory sets the pace."""
        if dot.weight != "int16" or uses > _FEW_USES:
            return None
        return next((each for each in ("int8", "uint8") if _fits(self._weight, each)), None)

    def nests(self, rewriter: KernelRewriter, dot: Dot, registers: int) -> dict[Stage, list[Any]]:
        """Those that stand for the sum, and none for an epilogue that is merged into them."""
        stage, lanes, terms, sizes = self._stage, dot.lanes, dot.terms, self._sizes
        (k,), (n,), (load,), written = self._k, self._n, self._loads, stage.write.node
        outer, window = ([at for at in axes if at not in (n, k)] for axes in (stage.spatial, stage.summed))
        depth, width = stage.extents[k], stage.extents[n]
        batch = [at for at in outer if at in self._in_weight]
        outer.sort(key=lambda at: at not in batch)
        steps, shift = ceil_div(depth, terms), self.shift_for(dot)
        turns = [*sizes(window), steps]
        vectors = _panel_vectors(width, lanes, registers, prod(turns))
        stored, weight = dot.data.replace("bfloat", "uint"), _as_integer(self._weight)
        span, bits = vectors * lanes, 32 // terms
        panels = ceil_div(width, span)
        along = [index.same_as(self._variables[k]) for index in load.indices].index(True)
        shape, kept = (
            [each for at, each in enumerate(row) if at != along] for row in (load.source.shape, load.indices)
        )
        in_words = steps == 1
        a = rewriter.buffer(
            "dots_data",
            [*map(int, shape), *([] if in_words else [terms * steps])],
            "int32" if in_words else stored,
        )
        byte = self._weights_byte(dot, uses=prod(sizes(outer)) // prod(sizes(batch)))
        count = lanes * terms if byte else lanes  # The elements in a vector of weights.
        panel_shape = [*turns, vectors * count] if vectors > 1 else [prod(turns) * count]
        b = rewriter.buffer("dots_weights", [*sizes(batch), panels, *panel_shape], byte or "int32")
        # The panels come before the rows of an image, so that all of those use one while it is in the cache.
        results = [*sizes(batch), panels, *sizes(outer[len(batch) :]), vectors]
        # Lowering fails if it gives this the memory of a buffer of another type, which it does only within a scope.
        sums = rewriter.buffer("dots_sums", results, f"{dot.total}x{lanes}", "local")
        excess = rewriter.buffer("dots_excess", [*sizes(batch), panels * span], "int32")  # Due to the shift.
        # Only from a buffer of panels can a later sum, as in attention, take a band of rows at a time.
        is_last = not any(each.reduces for each in rewriter.stages[rewriter.stages.index(stage) + 1 :])
        direct = is_last and width % span == 0 and written.indices[-1].same_as(self._variables[n])
        output = VectorOutput(stage, rewriter, lanes) if direct else None
        whole = None if direct else rewriter.buffer("dots_out", [*sizes(outer), panels, span], dot.total)

        def data_at(pixel: Sequence[Any], term: Any) -> Any:
            value = self._with_load(tirx.BufferLoad(load.source, [*pixel[:along], term, *pixel[along:]]))
            return self._at(value + shift if shift else value, [], [])

        def convert(*axes: Any) -> Any:
            if in_words:
                return a, axes, _word([data_at(axes, at) for at in range(depth)], bits)
            return (
                a,
                axes,
                self._at(data_at(axes[:-1], axes[-1]), [], [], (axes[-1], depth, terms)).astype(stored),
            )

        def in_panel(turn: Sequence[Any], start: Any) -> list[Any]:
            if vectors > 1:
                return [*turn, start]
            return [sum(each * count * prod(turns[at + 1 :]) for at, each in enumerate(turn)) + start]

        def interleave(*axes: Any) -> Any:
            *place, step, lane = axes
            panel = place.pop(len(batch))
            index = [*place[: len(batch)], panel, *in_panel([*place[len(batch) :], step], lane)]

            def weight_at(lane: Any, at: Any) -> Any:
                ends = (step * terms + at, depth, terms), (panel * span + lane, width, span)
                named = [*batch, *window, k, n]
                if byte:  # Lowering fails on a test of these lanes. What is read instead meets a zero, or is cropped.
                    return self._at(weight, named, [*place, *starmap(_clamped, ends)])
                return self._at(weight, named, [*place, *(each[0] for each in ends)], *ends)

            if byte:
                return b, index, weight_at(lane // terms, lane % terms).astype(byte)
            return b, index, _word([weight_at(lane, at) for at in range(terms)], bits)

        def sum_weights(*axes: Any) -> Any:
            place = axes[: len(batch) + 1]
            term = self._at(weight, [*batch, n, *window, k], axes, (place[-1], width, span))
            return excess, place, term * shift

        def multiply(*axes: Any) -> Any:
            *place, vector = result = list(axes[: len(results)])
            panel = place.pop(len(batch))
            *taps, step = axes[len(result) :]
            pixel = [self._at(index, outer + window, place + taps) for index in kept]
            place_in_pixel = [] if in_words else [tirx.Ramp(step * terms, 1, terms)]
            few = tirx.reinterpret("int32", tirx.BufferLoad(a, [*pixel, *place_in_pixel]))
            *within, start = in_panel([*taps, step], vector * count)
            weights = tirx.BufferLoad(b, [*place[: len(batch)], panel, *within, tirx.Ramp(start, 1, count)])
            weights = tirx.Cast(f"{dot.weight}x{count}", weights) if byte else weights
            return (
                sums,
                result,
                updated(dot, tirx.BufferLoad(sums, result), tirx.Broadcast(few, lanes), weights),
            )

        def scatter(*axes: Any) -> Any:
            *place, vector = axes
            panel = place.pop(len(batch))
            column, total = panel * span + vector * lanes, tirx.BufferLoad(sums, list(axes))
            if shift:
                total -= tirx.BufferLoad(excess, [*place[: len(batch)], tirx.Ramp(column, 1, lanes)])
            if output is None:
                return whole, [*place, panel, tirx.Ramp(vector * lanes, 1, lanes)], total
            return output.store(
                [*(self._at(index, outer, place) for index in written.indices[:-1]), column], total
            )

        def crop(*axes: Any) -> Any:
            return (
                written.buffer,
                [self._at(index, [*outer, n], axes) for index in written.indices],
                tirx.BufferLoad(whole, [*axes[:-1], axes[-1] // span, axes[-1] % span]),
            )

        summed = len(turns)
        once, columns = rewriter.reads_only_weights(weight), [*map(int, excess.shape), *sizes(window), depth]
        own = [
            rewriter.nest(b.name, [*sizes(batch), panels, *turns, vectors * count], interleave, once=once),
            *([rewriter.nest(excess.name, columns, sum_weights, summed, once)] if shift else []),
            rewriter.nest(a.name, [*map(int, a.shape)], convert),
            rewriter.nest(
                sums.name,
                [*results, *turns],
                multiply,
                summed,
                annotations=annotations_for(dot),
            ),
            rewriter.nest("dots_scatter", results, scatter),
            *([] if direct else [rewriter.nest("dots_crop", sizes([*outer, n]), crop)]),
        ]
        return output.placed(own) if output else {stage: own}


def _sums_narrow_numbers(block: Any) -> bool:
    if not isinstance(block.init, tirx.BufferStore):
        return False
    return str(block.init.buffer.dtype) == "int32" or contains(block.body, tirx.Cast, bfloat16.is_widened)


def _match(stage: Stage, dots: Sequence[Dot]) -> tuple[_Product, Dot] | None:
    """The instruction that does the most products at once, with either factor as the data."""
    sides = factors(stage) if _sums_narrow_numbers(stage.node) else None
    if sides is None:
        return None
    products = _Product(stage, *sides), _Product(stage, *sides[::-1])
    suited = [
        ((-dot.terms * dot.lanes * dot.rate, shift != 0), product, dot)
        for dot in dots
        for product in products
        if (shift := product.shift_for(dot)) is not None
    ]
    return min(suited, key=lambda each: each[0])[1:] if suited else None


class DotProducts(Variant):
    name, exact = "dots", True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        facts = machine(target)
        if not facts.dots or not contains(kernel["main"].body, tvm.s_tir.SBlock, _sums_narrow_numbers):
            return
        rewriter = KernelRewriter(kernel, target)
        if not rewriter.stages:
            return
        _inline_operands(rewriter)
        found: dict[Stage, list[Any]] = {}
        names = set()
        for stage in rewriter.stages:
            if (match := _match(stage, facts.dots)) is not None:
                product, dot = match
                found |= product.nests(rewriter, dot, facts.vector_registers)
                names.add(_NAMES[dot.data])
        if found and rewriter.is_addressable:
            yield max(names), rewriter.replacing(found)
