"""A value in a network, with numpy's operators. Conversions are written in these.

An exported graph works out its shapes in small tensors of integers. So arithmetic on small constants is done at
once, and a constant may hold expressions of the sizes that vary.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy the name bfloat16.
import numpy as np
import tvm
from tvm import relax, te, tirx

from tircost.frontends.operators import graph
from tircost.frontends.operators.graph import NotStatic, Size, Unsupported
from tircost.ir.expressions import HALVES
from tircost.ir.tensors import copied, is_mapped, shared

FLOATS = (*HALVES, "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = ("bool", *INTEGERS, *FLOATS)
_MOST_FOLDED = 2**16  # Elements. Larger constants are folded later, by compiled kernels.


class Tensor:
    """Either `known` has its elements, or the network computes it."""

    __array_ufunc__ = None  # A numpy number on the left of an operator then leaves the work to this class.

    def __init__(self, shape: Sequence[Size], dtype: str, known: Any = None, computed: Any = None) -> None:
        self.shape, self.dtype = list(shape), dtype
        self.known: np.ndarray | None = known
        self._computed = computed

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    @property
    def is_empty(self) -> bool:
        return any(isinstance(size, int) and size == 0 for size in self.shape)

    @property
    def has_sizes(self) -> bool:
        """Whether its elements are expressions of the sizes that vary."""
        return self.known is not None and self.known.dtype == object

    @cached_property
    def _constant(self) -> Any:
        if self.dtype not in DTYPES:
            raise Unsupported(f"the type {self.dtype} is not supported")
        # Unless it is a file's, it may be a tensor's that its owner will change.
        values = np.asarray(self.known)
        return relax.const(shared(values) if is_mapped(values) else copied(values))

    @property
    def expr(self) -> Any:
        if self.known is None:
            return self._computed
        if self.is_empty:  # TVM cannot load a library that holds a constant with no elements.
            memory = relax.op.builtin.alloc_tensor(graph.shape_expression(self.shape), self.dtype, 0)
            return graph.current().builder.emit(memory)
        return _of_sizes(self).expr if self.has_sizes else self._constant

    def axis(self, axis: int) -> int:
        """Counted from the front. A scalar has the axis 0, as in torch."""
        rank = max(self.ndim, 1)
        if not -rank <= axis < rank:
            raise Unsupported(f"a tensor of {self.ndim} dimensions has no axis {axis}")
        return axis % rank

    def astype(self, dtype: str) -> "Tensor":
        if dtype == self.dtype:
            return self
        if dtype not in DTYPES:
            raise Unsupported(f"the type {dtype} is not supported")
        if dtype == "bool":
            return self.not_equal(0)
        if self.has_sizes and dtype in ("int32", "int64"):
            return constant(self.known, dtype)
        if self.known is not None and self.dtype not in DTYPES:
            return constant(self.known.astype(dtype))
        if "float32" not in (self.dtype, dtype) and (self.dtype in HALVES or dtype in HALVES):
            return self.astype("float32").astype(dtype)
        if self.is_float and dtype in ("int8", "uint8", "int16", "uint16"):
            return self.astype("int32").astype(dtype)  # So that a value out of range wraps, as it does in C.
        return elementwise(lambda x: relax.op.astype(x, dtype), [self], lambda x: x.astype(dtype))

    def widened(self) -> "Tensor":
        return self.astype("float32") if self.dtype in HALVES else self

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        """One size may be -1."""
        given = [size for size in shape if not (isinstance(size, int) and size == -1)]
        if len(given) < len(shape):
            rest = graph.quotient(self.shape, given)
            shape = [rest if isinstance(size, int) and size == -1 else size for size in shape]
        shape = list(map(graph.simplified, shape))
        if graph.same_shape(shape, self.shape):
            return self
        if not graph.same(graph.product(shape), graph.product(self.shape)):
            where = "" if graph.is_static(*shape, *self.shape) else " every size in the range"
            raise Unsupported(f"the model reshapes {self.shape} to {shape}, which does not fit{where}")
        if self.known is not None and graph.is_static(*shape):
            return constant(self.known.reshape(shape), self.dtype)
        return emit(relax.op.reshape(self.expr, graph.shape_expression(shape)))

    def unsqueeze(self, *axes: int) -> "Tensor":
        rank = self.ndim + len(axes)
        added = sorted(axis % rank for axis in axes)
        if self.known is not None:
            return constant(np.expand_dims(self.known, added), self.dtype)
        return emit(relax.op.expand_dims(self.expr, added)) if added else self

    def transpose(self, order: Iterable[int]) -> "Tensor":
        order = list(map(self.axis, order))
        if order == list(range(self.ndim)):
            return self
        if are_small([self]):
            return constant(np.transpose(elements(self), order), self.dtype)
        return emit(relax.op.permute_dims(self.expr, order))

    def moveaxis(self, source: int, destination: int) -> "Tensor":
        order = [axis for axis in range(self.ndim) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(order)

    def broadcast_to(self, shape: Sequence[Size]) -> "Tensor":
        shape = graph.broadcast_shape(self.shape, shape)
        if graph.same_shape(shape, self.shape):
            return self
        if self.known is not None and _is_small(shape):
            return constant(np.broadcast_to(self.known, shape), self.dtype)
        return emit(relax.op.broadcast_to(self.expr, graph.shape_expression(shape)))

    def like(self, value: Any) -> "Tensor":
        """A number, as a scalar of this type. A tensor stays as it is."""
        return value if isinstance(value, Tensor) else scalar(value, self.dtype)

    def _binary(self, build: Any, other: Any, fold: Any, on_sizes: Any = None) -> "Tensor":
        return binary(build, self, self.like(other), fold, on_sizes)

    def _comparison(self, build: Any, other: Any, test: Any) -> "Tensor":
        return self._binary(build, other, test, lambda a, b: np.bool_(graph.holds(test(a, b))))

    def __add__(self, other: Any) -> "Tensor":
        return self._binary(relax.op.add, other, np.add, operator.add)

    def __sub__(self, other: Any) -> "Tensor":
        return self._binary(relax.op.subtract, other, np.subtract, operator.sub)

    def __mul__(self, other: Any) -> "Tensor":
        return self._binary(relax.op.multiply, other, np.multiply, operator.mul)

    def __truediv__(self, other: Any) -> "Tensor":
        """Of integers, it rounds toward zero."""
        fold = np.divide if self.is_float else _truncated_quotient
        return self._binary(relax.op.divide, other, fold, _quotient_of_sizes)

    def __radd__(self, other: Any) -> "Tensor":
        return self.like(other) + self

    def __rsub__(self, other: Any) -> "Tensor":
        return self.like(other) - self

    def __rmul__(self, other: Any) -> "Tensor":
        return self.like(other) * self

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self.like(other) / self

    def __neg__(self) -> "Tensor":
        return elementwise(relax.op.negative, [self], np.negative) if self.is_float else 0 - self

    def __abs__(self) -> "Tensor":
        return self if self.dtype.startswith("u") else elementwise(relax.op.abs, [self], np.abs)

    def __lt__(self, other: Any) -> "Tensor":
        return self._comparison(relax.op.less, other, operator.lt)

    def __le__(self, other: Any) -> "Tensor":
        return self._comparison(relax.op.less_equal, other, operator.le)

    def __gt__(self, other: Any) -> "Tensor":
        return self._comparison(relax.op.greater, other, operator.gt)

    def __ge__(self, other: Any) -> "Tensor":
        return self._comparison(relax.op.greater_equal, other, operator.ge)

    def equal(self, other: Any) -> "Tensor":
        return self._comparison(relax.op.equal, other, operator.eq)

    def not_equal(self, other: Any) -> "Tensor":
        return ~self.widened().equal(other)  # TVM's own test is false for a NaN.

    def __and__(self, other: Any) -> "Tensor":
        build = relax.op.logical_and if self.dtype == "bool" else relax.op.bitwise_and
        return self._binary(build, other, operator.and_)

    def __or__(self, other: Any) -> "Tensor":
        build = relax.op.logical_or if self.dtype == "bool" else relax.op.bitwise_or
        return self._binary(build, other, operator.or_)

    def __xor__(self, other: Any) -> "Tensor":
        build = relax.op.logical_xor if self.dtype == "bool" else relax.op.bitwise_xor
        return self._binary(build, other, operator.xor)

    def __invert__(self) -> "Tensor":
        build = relax.op.logical_not if self.dtype == "bool" else relax.op.bitwise_not
        return elementwise(build, [self], operator.invert)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while the network is converted")


def _truncated_quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not b.all():
        raise Unsupported("it divides an integer by zero")
    return (a - np.fmod(a, b)) // b


def _quotient_of_sizes(a: Size, b: Size) -> Size:
    if not (graph.holds(a >= 0) and graph.holds(b > 0)):
        raise NotStatic("a size may be negative")
    return a // b


def _is_small(shape: Sequence[Size]) -> bool:
    return graph.is_static(*shape) and graph.product(shape) <= _MOST_FOLDED


def are_small(tensors: Iterable[Tensor]) -> bool:
    """Whether they are all constants that are worked on at once."""
    return all(each.known is not None and _is_small(each.shape) for each in tensors)


def _objects(values: Sequence[Any], shape: Sequence[int]) -> np.ndarray:
    array = np.empty(len(values), object)
    for at, each in enumerate(values):
        array[at] = each
    return array.reshape(shape)


def constant(values: Any, dtype: str | None = None) -> Tensor:
    """From an array. One of objects holds sizes, and needs its `dtype`."""
    array = np.asarray(values)
    if array.dtype == object:
        array = _objects(list(map(graph.simplified, array.flat)), array.shape)
        if not graph.is_static(*array.flat):
            return Tensor(array.shape, dtype or "int64", array)
        dtype = dtype or "int64"
    with np.errstate(all="ignore"):
        array = array.astype(dtype or array.dtype, copy=False)
    return Tensor(array.shape, array.dtype.name, array)


def vector(sizes: Sequence[Size]) -> Tensor:
    return constant(_objects(sizes, [len(sizes)]), "int64")


def scalar(value: Any, dtype: str) -> Tensor:
    """From a number or a size."""
    if tvm.ir.is_prim_expr(value):
        if "float" in str(value.ty.dtype):
            raise Unsupported("it computes a fraction from a size that varies")
        return vector([value]).reshape([]).astype(dtype)
    return constant(value, dtype)


def elements(x: Tensor) -> np.ndarray:
    if x.known is None:
        raise NotStatic("one of its inputs has to be a constant")
    return x.known


def listed(value: Any) -> list[Any]:
    """The elements of a constant, an attribute or a number. Axes were attributes in ONNX, and became inputs."""
    if isinstance(value, Tensor):
        return list(elements(value).flat) if value.has_sizes else elements(value).ravel().tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def number(value: Any) -> Any:
    (only,) = listed(value)
    return only


def emit(expr: Any) -> Tensor:
    """Add a Relax operator's call to the graph."""
    value = expr if isinstance(expr, tvm.ir.Var) else graph.current().builder.emit(expr)
    if not isinstance(value.ty, relax.TensorType) or not isinstance(value.ty.shape, relax.ShapeExpr):
        raise Unsupported("the shape of its result is not known")
    result = Tensor(list(map(graph.simplified, value.ty.shape.values)), str(value.ty.dtype), computed=value)
    if result.is_empty and graph.is_static(*result.shape):  # Many of TVM's kernels fail with no elements.
        return constant(np.zeros(result.shape, result.dtype))
    return result


def emit_several(expr: Any) -> list[Tensor]:
    """The same, for an operator with several results."""
    results = graph.current().builder.emit(expr)
    return [emit(relax.TupleGetItem(results, at)) for at in range(len(results.ty.fields))]


def compute(name: str, shape: Sequence[Size], element: Callable[..., Any], *operands: Any) -> Tensor:
    """A kernel of our own. `element` takes an index, and then each operand, which is a tensor or a list of sizes."""

    def kernel(sizes: Any, *given: Any) -> te.Tensor:
        return te.compute(list(sizes), lambda *index: element(list(index), *given), name=name)

    given = [each.expr if isinstance(each, Tensor) else graph.shape_expression(each) for each in operands]
    builder = graph.current().builder
    return emit(builder.call_te(kernel, graph.shape_expression(shape), *given, primfunc_name_hint=name))


def _of_sizes(x: Tensor) -> Tensor:
    """The kernel that writes out a constant's expressions."""
    sizes = listed(x)

    def kernel(*values: Any) -> te.Tensor:
        def element(at: Any) -> Any:
            chosen = values[0]
            for place, each in enumerate(values[1:], 1):
                chosen = tirx.Select(at == place, each, chosen)
            return chosen.astype(x.dtype)

        return te.compute([len(values)], element, name="sizes")

    call = graph.current().builder.call_te(kernel, *map(graph.expression, sizes), primfunc_name_hint="sizes")
    return emit(call).reshape(x.shape)


def _fold_sizes(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    arrays = np.broadcast_arrays(*(elements(each).astype(object) for each in operands))
    values = [function(*each) for each in zip(*(array.flat for array in arrays), strict=True)]
    is_test = all(isinstance(each, np.bool_) for each in values)
    return constant(_objects(values, arrays[0].shape), "bool" if is_test else operands[-1].dtype)


def elementwise(build: Any, operands: Sequence[Tensor], fold: Any = None, on_sizes: Any = None) -> Tensor:
    """`build` is the Relax operator. `fold` does the same to arrays, and `on_sizes` to single sizes."""
    shape = graph.broadcast_shape(*(each.shape for each in operands))
    if are_small(operands) and _is_small(shape):
        has_sizes = any(each.has_sizes for each in operands)
        if has_sizes and on_sizes:
            with suppress(NotStatic):  # Then the result differs in kind over the range, and takes a kernel.
                return _fold_sizes(on_sizes, operands)
        if fold and not has_sizes:
            with np.errstate(all="ignore"):
                return constant(fold(*map(elements, operands)))
    return emit(build(*(each.expr for each in operands)))


def _is_misfolded(x: Tensor) -> bool:
    """TVM writes a scalar into the kernel. It then takes `y * 0` for 0, and cannot write some other values."""
    if x.known is None or x.ndim or x.has_sizes:
        return False
    return bool(x.known == 0 or np.isnan(x.known)) if x.is_float else bool(x.known.item() >= 2**63)


def binary(build: Any, a: Tensor, b: Tensor, fold: Any = None, on_sizes: Any = None) -> Tensor:
    if a.dtype != b.dtype:
        raise Unsupported(f"its operands are {a.dtype} and {b.dtype}")
    is_arithmetic = build in (relax.op.add, relax.op.subtract, relax.op.multiply, relax.op.divide)
    if (is_arithmetic or not a.is_float) and (_is_misfolded(a) or _is_misfolded(b)):
        rank = max(a.ndim, b.ndim)
        a, b = (each.reshape([1] * max(rank, 1)) if _is_misfolded(each) else each for each in (a, b))
        result = elementwise(build, [a, b], fold, on_sizes)
        return result if rank else result.reshape([])
    return elementwise(build, [a, b], fold, on_sizes)


def where(condition: Tensor, a: Any, b: Any) -> Tensor:
    """One of `a` and `b` may be a number."""
    a, b = (a, a.like(b)) if isinstance(a, Tensor) else (b.like(a), b)
    return elementwise(relax.op.where, [condition, a, b], np.where, lambda test, x, y: x if test else y)
