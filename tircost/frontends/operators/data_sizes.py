"""Sizes that the data decides, such as the number of boxes that a detector keeps. Each becomes a variable."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import maximum
from tircost.frontends.operators.graph import Size, Unsupported
from tircost.frontends.operators.reductions import largest
from tircost.frontends.operators.shapes import arange
from tircost.frontends.operators.tensor import (
    Tensor,
    constant,
    elementwise,
    emit,
    number,
    scalar,
    vector,
    where,
)
from tircost.frontends.ranges import COMPUTED, Range, outside_computed
from tircost.graph.check_kernels import CHECK_ATTRIBUTES, checked_between
from tircost.graph.dynamic_shapes.ranges import COMPUTED_SIZE
from tircost.ir.attributes import HOST_ONLY
from tircost.ir.walk import nodes, substituted

_ANY = Range(0, tvm.sym.ConstIntBound.POS_INF)


def _new_size(sizes: Range = _ANY) -> Size:
    size = tirx.Var("size" if sizes is _ANY else COMPUTED_SIZE, "int64")
    graph.current().analyzer.update(size, tvm.sym.ConstIntBound(sizes.low, sizes.high))
    return size


def _matched(value: Any, kind: Any) -> Any:
    """The value with a type that defines new sizes.

    TVM's fusion may move a kernel ahead of the sizes that it uses, but not across a call that is not pure. The
    value must not pass through that call: memory planning would take it for dead, and use its memory again.
    """
    builder, nothing = graph.current().builder, relax.ShapeExpr([])
    builder.emit(relax.Call(relax.ExternFunc("vm.builtin.copy"), [nothing], ty_args=[nothing.ty]))
    return builder.match_cast(value, kind)


def with_a_shape(value: Any) -> Tensor:
    """From a Relax value of which only the rank may be known."""
    value = graph.current().builder.emit(value)
    if not isinstance(value.ty, relax.TensorType) or value.ty.ndim < 0:
        raise Unsupported("the rank of its result is not known")
    if not isinstance(value.ty.shape, relax.ShapeExpr):
        sizes = [_new_size() for _ in range(value.ty.ndim)]
        value = _matched(value, relax.TensorType(sizes, value.ty.dtype))
    elif any(_is_from_data(graph.simplified(each)) for each in value.ty.shape.values):
        value = _matched(value, value.ty)  # TVM's own conversions define sizes too.
    return emit(value)


def _within(count: Any, sizes: Range) -> Any:
    """The call fails unless it is one of the sizes."""
    marks = {"primfunc_name_hint": "check_size", "primfunc_attrs": CHECK_ATTRIBUTES | {HOST_ONLY: "Range"}}
    return graph.current().builder.emit_te(
        lambda values: checked_between(values, sizes.low, sizes.high, outside_computed(sizes)), count, **marks
    )


def as_size(count: Tensor, sizes: Range = _ANY) -> Size:
    """The one element of a tensor, or 0 if that is negative. Kernels are tuned only for one with a range."""
    if count.known is not None:
        return number(count)
    builder, size = graph.current().builder, _new_size(sizes)
    values = maximum(count.astype("int64").reshape([1]), 0).expr
    values = values if sizes is _ANY else _within(values, sizes)
    shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", values, ty_args=relax.ShapeType(ndim=1))
    _matched(builder.emit(shape), relax.ShapeType([size]))
    return size


def computed_range(start: Tensor, end: Tensor, step: Tensor, sizes: Range | None = None) -> Tensor:
    """ONNX's `Range`, from ends that are data."""
    if number(step) == 0:
        raise Unsupported("its step is zero")
    start, end, step = (each.reshape([]) for each in (start, end, step))
    steps = (end.astype("float64") - start.astype("float64")) / step.astype("float64")
    places = arange(as_size(elementwise(relax.op.ceil, [steps]), sizes or _ANY)).astype(start.widened().dtype)
    return (places * step.widened() + start.widened()).astype(start.dtype)


def least_with_elements(x: Tensor, length: Size, lengths: Range) -> int:
    """The least of these values of a variable at which none of the axes that grow with it has to be empty."""
    sizes = [each for each in x.shape if not graph.is_static(each) and length in set(nodes(each, tvm.ir.Var))]

    def may_have_elements(value: int) -> bool:
        return not any(
            graph.always(substituted(each, {length: graph.expression(value)}) < 1) for each in sizes
        )

    least = bisect_left(range(lengths.high + 1), True, lengths.low, key=may_have_elements)
    if least > lengths.high:
        raise Unsupported(f"its window is longer than any {COMPUTED} length of {lengths}")
    return least


def places_of_nonzeros(x: Tensor) -> Tensor:
    """A row for each axis."""
    places = graph.current().builder.emit(relax.op.nonzero(x.expr))
    return emit(_matched(places, relax.TensorType([x.ndim, _new_size()], "int64")))


def _is_from_data(size: Size) -> bool:
    return not graph.is_static(size) and not set(nodes(size, tvm.ir.Var)) <= set(
        graph.current().variables.values()
    )


def _are_in_doubt(sizes: Sequence[Size]) -> bool:
    """Whether only a call can tell that they are equal."""
    return any(map(_is_from_data, sizes)) and not all(graph.same(each, sizes[0]) for each in sizes)


def _with_length(x: Tensor, axis: int, length: Size, may_stretch: bool = False) -> Tensor:
    """The call fails unless the axis has that length, or one element that it `may_stretch`.

    It is a copy. After a `match_cast` of `min(m, n)` to `n`, TVM would substitute the one for the other without end.
    """
    if graph.same(x.shape[axis], length):
        return x
    own = scalar(x.shape[axis], "int64")
    is_stretched = own.equal(1) & may_stretch
    fits = is_stretched | own.equal(scalar(length, "int64"))
    zero = emit(relax.op.take(constant([0]).expr, (~fits).astype("int64").expr, 0))  # It fails on a misfit.
    places = arange(length) * (~is_stretched).astype("int64") + zero
    return emit(relax.op.take(x.expr, places.expr, x.axis(axis)))


def _common_length(sizes: Sequence[Size]) -> Size:
    """One that is never 1 decides. It is best if it has a range, as that of a tensor beside its mask does."""
    for size in sizes:
        if not _is_from_data(size) and graph.always(size > 1):
            return size
    counts = vector(sizes)
    longest = largest(where(counts.equal(1), -1, counts), [0])
    return as_size(where(longest < 0, 1, longest))


def broadcastable(operands: Sequence[Any]) -> list[Any]:
    """The operands, with one variable for sizes that come from different data and are broadcast together."""
    operands = list(operands)
    tensors = [at for at, each in enumerate(operands) if isinstance(each, Tensor)]
    for axis in range(-max((operands[at].ndim for at in tensors), default=0), 0):
        own = [
            at for at in tensors if operands[at].ndim >= -axis and not graph.same(operands[at].shape[axis], 1)
        ]
        sizes = [operands[at].shape[axis] for at in own]
        if not _are_in_doubt(sizes):
            continue
        length = _common_length(sizes)
        for at in own:
            operands[at] = _with_length(operands[at], axis, length, may_stretch=True)
    return operands


def expecting(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """With these sizes in place of its own, where only the data can tell that they are equal. Else the call fails."""
    for axis, sizes in enumerate(zip(shape, x.shape, strict=True) if len(shape) == x.ndim else ()):
        if _are_in_doubt(sizes):
            x = _with_length(x, axis, shape[axis])
    return x


def alike_but_along(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The parts, with the first one's sizes along the other axes."""
    first, along = parts[0].shape, parts[0].axis(axis)
    return [expecting(each, [*first[:along], each.shape[along], *first[along + 1 :]]) for each in parts]
