"""Questions about one expression."""

from collections.abc import Callable, Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
HALVES = ("float16", "bfloat16")


def dtype_of(value: Any) -> str:
    """The type of a TIR expression, or of a Relax tensor's elements. It is "" for a value with neither."""
    return str(getattr(value.ty, "dtype", ""))


def lane_count(value: Any) -> int:
    return int(tvm.DataType(dtype_of(value)).lanes)


def is_constant(size: Any) -> bool:
    return isinstance(size, tirx.IntImm)


def is_positive_constant(value: Any) -> bool:
    return is_constant(value) and int(value) > 0


def all_constant(sizes: Iterable[Any]) -> bool:
    return all(map(is_constant, sizes))


def constant_or(size: Any, default: Any) -> Any:
    """The size as an int, or `default` if it is symbolic."""
    return int(size) if is_constant(size) else default


def operator_name(value: Any) -> str:
    """The operator that a value calls, such as "relax.matmul" or "tirx.exp". It is "" for any other value."""
    if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.Op):
        return str(value.op.name)
    return ""


def intrinsic_name(value: Any) -> str:
    """The operator's name without its namespace, such as "exp"."""
    return operator_name(value).rpartition(".")[2]


def is_if_then_else(value: Any) -> bool:
    """Whether it is the choice that, unlike `Select`, evaluates only one side. A padding is written with it."""
    return intrinsic_name(value) == "if_then_else"


def packed_function(value: Any) -> str:
    """The function that a kernel's expression calls through TVM's registry, or ""."""
    return str(value.args[0].value) if operator_name(value) == "tirx.tvm_call_packed" else ""


def is_same_element(load: Any, store: tirx.BufferStore) -> bool:
    return (
        isinstance(load, tvm.ir.TensorLoad)
        and load.source.same_as(store.buffer)
        and tvm_ffi.structural_equal(load.indices, store.indices)
    )


def summand(store: tirx.BufferStore) -> Any:
    """What the store adds to its element, or None if it is not a step of a sum."""
    if isinstance(store.value, tirx.Add):
        for total, term in (store.value.a, store.value.b), (store.value.b, store.value.a):
            if is_same_element(total, store):
                return term
    return None


def across_lanes(combine: Callable[[Any, Any], Any], vector: Any) -> Any:
    """Of a vector whose length is a power of two. It combines the two halves until one lane is left."""
    half = lane_count(vector) // 2
    if not half:
        return vector
    whole = tirx.Var("lanes", dtype_of(vector))
    low, high = (tirx.Shuffle([whole], list(range(first, first + half))) for first in (0, half))
    return tirx.Let(whole, vector, across_lanes(combine, combine(low, high)))
