"""Makes an index beyond its table, or an integer division by zero, an error of the call.

An operand that needs a check passes through a small kernel that asserts on each element and copies it. The operator
reads the copy, so no later pass can drop the check or move it behind the operator. TVM fuses nothing with an
operator that indexes by data, so those kernels stay as they were.

A GPU's kernel cannot raise an error. There an index is clamped to its table, and a division does not trap.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from _tircost_base.errors import TircostError
from tircost.graph.check_kernels import (
    CHECK,
    CHECK_ATTRIBUTES,
    CLAMP_ATTRIBUTES,
    IndexBounds,
    checked_indices,
    checked_nonzero,
    checked_width,
    clamped_indices,
)
from tircost.graph.ieee import is_strict
from tircost.ir.dataflow import bound_value, is_constant_tensor
from tircost.ir.expressions import dtype_of, intrinsic_name, is_constant, operator_name
from tircost.ir.rewrite import rewrite_calls

# Relax defines these as numpy does, so a negative index counts from the end.
_FROM_THE_END = ("index_tensor", "index_put", "scatter_elements")
_QUOTIENTS, _REMAINDERS = ("divide", "floor_divide"), ("mod", "floor_mod")


def is_check(func: tirx.PrimFunc) -> bool:
    """Such a kernel is no task."""
    return CHECK in func.attrs


def _is_integer(value: Any) -> bool:
    return dtype_of(value).startswith(("int", "uint"))


def _indexed_shape(value: Any) -> list[Any]:
    if not isinstance(value.ty.shape, relax.ShapeExpr):
        raise TircostError("a tensor that is indexed has no known shape. Give it one with match_cast.")
    return list(value.ty.shape.values)


class _Checks:
    """Puts checks in front of one call."""

    def __init__(self, builder: relax.BlockBuilder, can_raise: bool, negative_indices: bool) -> None:
        self._builder, self._can_raise, self._negative_indices = builder, can_raise, negative_indices

    def _constant(self, value: Any) -> np.ndarray | None:
        value = bound_value(self._builder, value)
        if is_constant(value):
            return np.array(int(value))
        return value.value.numpy() if is_constant_tensor(value) else None

    def _as_tensor(self, value: Any) -> Any:
        return value if isinstance(value.ty, relax.TensorType) else self._builder.emit_te(_scalar, value)

    def _checked_indices(self, indices: Any, bounds: IndexBounds) -> Any:
        if bounds.from_the_end and dtype_of(indices).startswith("uint"):
            bounds = bounds._replace(from_the_end=False)
        constant = self._constant(indices)
        if constant is not None and _needs_no_check(constant, bounds):
            return indices
        if self._can_raise:
            compute, attributes = checked_indices, CHECK_ATTRIBUTES
        else:
            compute, attributes = clamped_indices, CLAMP_ATTRIBUTES
        return self._builder.emit_te(
            lambda operand, *sizes: compute(operand, *sizes, bounds=bounds),
            self._as_tensor(indices),
            *bounds.sizes,
            primfunc_name_hint="check_indices",
            primfunc_attrs=attributes,
        )

    def _checked_nonzero(self, operand: Any, message: str) -> Any:
        constant = self._constant(operand)
        if constant is not None and not constant.all():
            raise TircostError(message)
        if constant is not None or not self._can_raise:
            return operand
        return self._builder.emit_te(
            lambda values: checked_nonzero(values, message),
            self._as_tensor(operand),
            primfunc_name_hint="check_nonzero",
            primfunc_attrs=CHECK_ATTRIBUTES,
        )

    def _no_wider(self, name: str, data: Any, indices: Any, indexed_axis: int) -> Any:
        """Along the other axes, an index's own position is a position in the data."""
        for axis, (size, limit) in enumerate(zip(_indexed_shape(indices), _indexed_shape(data), strict=True)):
            if axis == indexed_axis % data.ty.ndim or tvm.sym.Analyzer().can_prove(size <= limit):
                continue
            message = f"the indices of {name} are wider than its data along axis {axis}."
            if is_constant(size) and is_constant(limit):
                raise TircostError(message)
            if self._can_raise:
                marks = {"primfunc_name_hint": "check_width", "primfunc_attrs": CHECK_ATTRIBUTES}
                indices = self._builder.emit_te(checked_width, indices, limit, axis, message, **marks)
        return indices

    def _division(self, name: str, call: Any) -> Any:
        dividend, divisor = call.args
        checked = self._checked_nonzero(divisor, f"an integer {name} has a divisor of zero.")
        constant = self._constant(divisor)
        if dtype_of(call).startswith("uint") or (constant is not None and not (constant == -1).any()):
            return relax.Call(call.op, [dividend, checked])
        # The most negative integer over -1 traps on x86. As a product it wraps around, as in numpy.
        emit, dtype = self._builder.emit, dtype_of(call)
        checked = self._as_tensor(checked)
        is_minus_one = emit(relax.op.equal(checked, relax.const(-1, dtype)))
        harmless = emit(relax.op.where(is_minus_one, relax.const(1, dtype), checked))
        result = relax.Call(call.op, [dividend, harmless])
        if name in _REMAINDERS:
            return result
        sign = emit(relax.op.where(is_minus_one, relax.const(-1, dtype), relax.const(1, dtype)))
        return relax.op.multiply(emit(result), sign)

    def _each_axis(self, name: str, data: Any, indices: Any, from_the_end: bool) -> Any:
        """The indices are a tensor for each of the leading axes."""
        whole = bound_value(self._builder, indices)
        if not isinstance(indices.ty, tvm.ir.TupleType):
            fields = [indices]
        elif isinstance(whole, relax.Tuple):
            fields = list(whole.fields)
        else:
            count = len(indices.ty.fields)
            fields = [self._builder.emit(relax.TupleGetItem(indices, at)) for at in range(count)]
        return relax.Tuple(
            [
                self._checked_indices(each, IndexBounds(name, [size], from_the_end))
                for each, size in zip(fields, _indexed_shape(data), strict=False)
            ]
        )

    def _indexing(self, name: str, call: Any) -> Any:
        data, indices, *others = call.args
        from_the_end = self._negative_indices and name in _FROM_THE_END
        if name in ("gather_elements", "scatter_elements"):
            indices = self._no_wider(name, data, indices, int(call.attrs.axis))
        if name in ("index_tensor", "index_put"):
            checked = self._each_axis(name, data, indices, from_the_end)
        else:
            ignored = int(call.attrs.ignore_index) if name == "nll_loss" else None
            sizes = _INDEXED_SIZES[name](_indexed_shape(data), call)
            checked = self._checked_indices(indices, IndexBounds(name, sizes, from_the_end, ignored))
        return relax.Call(call.op, [data, checked, *others], call.attrs, call.ty_args)

    def rewrite(self, call: Any) -> Any:
        if not operator_name(call).startswith("relax."):
            return call
        name = intrinsic_name(call)
        if name in _QUOTIENTS + _REMAINDERS:
            call = self._builder.normalize(call)
            is_checked = isinstance(call.ty, relax.TensorType) and _is_integer(call)
            return self._division(name, call) if is_checked else call
        if name == "dynamic_strided_slice":
            *others, steps = call.args
            return relax.Call(call.op, [*others, self._checked_nonzero(steps, "a slice has a step of zero.")])
        if name == "take" and call.attrs.mode != "fast":  # The other modes define every index.
            return call
        return self._indexing(name, call) if name in _INDEXED_SIZES or name in _FROM_THE_END else call


def _scalar(value: Any) -> te.Tensor:
    return te.compute((), lambda: value, name="scalar")


def _needs_no_check(indices: np.ndarray, bounds: IndexBounds) -> bool:
    """Whether constant indices need no kernel. It raises an error if they are out of range at every call."""
    is_valid = True
    for column, size in enumerate(bounds.sizes):
        values = indices[..., column] if len(bounds.sizes) > 1 else indices.reshape(-1)
        values = values if bounds.ignored is None else values[values != bounds.ignored]
        if size is None or not values.size:
            continue
        if not is_constant(size):
            is_valid = False
            continue
        lowest = -int(size) if bounds.from_the_end else 0
        if not lowest <= values.min().item() <= values.max().item() < int(size):
            raise TircostError(bounds.message(size))
        is_valid = is_valid and values.min() >= 0
    return is_valid


def _along_axis(shape: list[Any], call: Any) -> list[Any]:
    return [shape[int(call.attrs.axis or 0)]]


def _leading_axes(shape: list[Any], call: Any) -> list[Any]:
    first = int(getattr(call.attrs, "batch_dims", 0))
    return shape[first : first + int(_indexed_shape(call.args[1])[-1])]


# For each operator whose second argument holds indices into its first, the `sizes` of their bounds.
_INDEXED_SIZES: dict[str, Callable[[list[Any], Any], list[Any]]] = {
    "take": _along_axis,
    "gather_elements": _along_axis,
    "scatter_elements": _along_axis,
    "gather_nd": _leading_axes,
    "scatter_nd": _leading_axes,
    "nll_loss": lambda shape, _: [shape[min(len(shape) - 1, 1)]],
    "roi_align": lambda shape, _: [shape[0], None, None, None, None],
    "roi_pool": lambda shape, _: [shape[0], None, None, None, None],
}


def _with_checks(mod: tvm.IRModule, can_raise: bool) -> tvm.IRModule:
    # Our conversions have counted from the end already, so what is still negative is out of range.
    negative_indices = not is_strict(mod)
    return rewrite_calls(
        mod, lambda builder, call: _Checks(builder, can_raise, negative_indices).rewrite(call)
    )


def raise_on_bad_operands(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Before operators become kernels."""
    return _with_checks(mod, can_raise=True)


def clamp_bad_indices(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The same, for a device whose kernels cannot fail."""
    return _with_checks(mod, can_raise=False)
