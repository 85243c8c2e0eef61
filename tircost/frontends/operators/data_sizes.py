"""Sizes that the data decides, such as the number of boxes that a detector keeps. Each becomes a variable."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.arithmetic import maximum
from tircost.frontends.operators.graph import Size, Unsupported
from tircost.frontends.operators.reductions import largest
from tircost.frontends.operators.shapes import arange
from tircost.frontends.operators.tensor import Tensor, emit, number, scalar, vector, where
from tircost.ir.walk import nodes


def _new_size() -> Size:
    size = tirx.Var("size", "int64")
    graph.current().analyzer.update(size, tvm.sym.ConstIntBound(0, tvm.sym.ConstIntBound.POS_INF))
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


def as_size(count: Tensor) -> Size:
    """The one element of a tensor, or 0 if that is negative."""
    if count.known is not None:
        return number(count)
    builder, size = graph.current().builder, _new_size()
    values = maximum(count.astype("int64").reshape([1]), 0).expr
    shape = relax.call_pure_packed("vm.builtin.tensor_to_shape", values, ty_args=relax.ShapeType(ndim=1))
    _matched(builder.emit(shape), relax.ShapeType([size]))
    return size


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


def _stretched(x: Tensor, axis: int, length: Size) -> Tensor:
    """The call fails if the axis is shorter, unless it has one element."""
    step = scalar(x.shape[axis], "int64").not_equal(1).astype("int64")
    return emit(relax.op.take(x.expr, (arange(length) * step).expr, x.axis(axis)))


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
        counts = vector(sizes)
        longest = largest(where(counts.equal(1), -1, counts), [0])
        length = as_size(where(longest < 0, 1, longest))
        for at in own:
            operands[at] = _stretched(operands[at], axis, length)
    return operands


def alike_but_along(parts: Sequence[Tensor], axis: int) -> list[Tensor]:
    """The parts, with the first one's sizes along the other axes. The call fails if they have others."""
    first, found = parts[0], []
    for part in parts:
        shape = [part.shape[at] if at == first.axis(axis) else size for at, size in enumerate(first.shape)]
        if any(map(_are_in_doubt, zip(shape, part.shape, strict=True))):
            part = emit(_matched(part.expr, relax.TensorType(graph.shape_expression(shape), part.dtype)))
        found.append(part)
    return found
