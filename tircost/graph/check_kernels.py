"""The kernels that `runtime_checks` puts in front of an operator. Each copies one operand as it checks it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

from tircost.ir.attributes import IS_SCHEDULED, OP_PATTERN, OPAQUE
from tircost.ir.expressions import is_constant
from tircost.ir.loops import each_position, int64, kernel, require, store

CHECK = "tircost.check"
CLAMP_ATTRIBUTES = {CHECK: True, OP_PATTERN: OPAQUE}
CHECK_ATTRIBUTES = CLAMP_ATTRIBUTES | {IS_SCHEDULED: True}


class IndexBounds(NamedTuple):
    """What the elements of one operand may be."""

    operator: str
    # The size of the axis that they index, or one for each place along their last axis. None allows any value.
    sizes: Sequence[Any]
    from_the_end: bool = False
    ignored: int | None = None  # A value that is allowed as well, since it picks nothing.

    def message(self, size: Any) -> str:
        axis = f"an axis of size {int(size)}" if is_constant(size) else "an axis whose size varies"
        return f"an index of {self.operator} is out of range for {axis}."


def _checked_copy(operand: te.Tensor, dtype: str, check: Callable[[Any, Any], Any]) -> te.Tensor:
    """`check` gets an element and its position. It emits assertions, and returns the value for the copy."""

    def write(source: Any, copy: Any) -> None:
        with each_position(source.shape) as position:
            store(copy, position, check(source[position], position))

    return kernel("check", [operand], [(operand.shape, dtype)], write)


def checked_indices(indices: te.Tensor, *sizes: Any, bounds: IndexBounds) -> te.Tensor:
    """`sizes` are those of `bounds`, in the kernel's own variables."""
    is_float = "float" in str(indices.dtype)

    def check(element: Any, position: Any) -> Any:
        index = element.astype("float64" if is_float else "int64")
        result = index if bounds.from_the_end else element
        for column, size in enumerate(sizes):
            if size is None:
                continue
            end = int64(size).astype(index.ty.dtype)
            allowed = tirx.all(index >= (-end if bounds.from_the_end else 0), index < end)
            if bounds.ignored is not None:
                allowed = tirx.any(allowed, tirx.EQ(index, int64(bounds.ignored)))
            if len(sizes) > 1:
                allowed = tirx.any(allowed, tirx.NE(position[-1], int64(column)))
            require(allowed, "IndexError", bounds.message(bounds.sizes[column]))
            if bounds.from_the_end:
                result = tirx.Select(index < 0, index + end, index)
        return result

    return _checked_copy(indices, "int64" if bounds.from_the_end else str(indices.dtype), check)


def clamped_indices(indices: te.Tensor, *sizes: Any, bounds: IndexBounds) -> te.Tensor:
    dtype = "int64" if bounds.from_the_end else str(indices.dtype)

    def clamped(*position: Any) -> Any:
        index = result = indices[position].astype("float32" if "float" in dtype else "int64")
        for column, size in enumerate(sizes):
            if size is None:
                continue
            end = int64(size).astype(index.ty.dtype)
            value = tirx.Select(index < 0, index + end, index) if bounds.from_the_end else index
            value = tirx.Select(value >= 0, tirx.min(value, end - 1), tirx.const(0, index.ty.dtype))
            if bounds.ignored is not None:
                value = tirx.Select(tirx.EQ(index, int64(bounds.ignored)), index, value)
            is_its_column = tirx.EQ(int64(position[-1]), int64(column)) if len(sizes) > 1 else None
            result = value if is_its_column is None else tirx.Select(is_its_column, value, result)
        return result.astype(dtype)

    return te.compute(indices.shape, clamped, name="clamped")


def checked_nonzero(operand: te.Tensor, message: str) -> te.Tensor:
    def check(element: Any, _position: Any) -> Any:
        require(tirx.NE(element, tirx.const(0, operand.dtype)), "ValueError", message)
        return element

    return _checked_copy(operand, str(operand.dtype), check)


def checked_between(operand: te.Tensor, low: int, high: int, message: str) -> te.Tensor:
    def check(element: Any, _position: Any) -> Any:
        require(tirx.all(low <= element, element <= high), "ValueError", message)
        return element

    return _checked_copy(operand, str(operand.dtype), check)


def checked_width(indices: te.Tensor, limit: Any, axis: int, message: str) -> te.Tensor:
    def check(element: Any, position: Any) -> Any:
        require(position[axis] < limit, "IndexError", message)
        return element

    return _checked_copy(indices, str(indices.dtype), check)
