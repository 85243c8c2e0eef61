"""A kernel with symbolic sizes is tuned as a static one, with each size at its upper bound.

That needs a kernel whose sizes only bound its loops and its paddings. A concatenation computes with a size, which
says where its second part begins. Such kernels are compiled as they stand.
"""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.s_tir import SBlock

from tircost.graph.dynamic_shapes.predicates import CannotPredicate, SymbolicExtents, store_predicates
from tircost.graph.dynamic_shapes.ranges import size_ranges
from tircost.graph.dynamic_shapes.windows import Extension, extensions, unextended
from tircost.ir.attributes import INJECTIVE, LAYOUT_FREE_BUFFERS, OP_PATTERN, OPAQUE, layout_free_buffers
from tircost.ir.blocks import is_spatial, reduction_blocks
from tircost.ir.dataflow import is_kernel_call, kernel_called, kernel_inputs
from tircost.ir.expressions import is_constant
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.tir import buffer_params, symbolic_sizes
from tircost.ir.walk import buffers_written, nodes, substituted, variables_in
from tircost.runtime.sizes import Range

_KERNEL_BOUNDS = "tircost.highs"  # The upper bound of each of a kernel's symbolic sizes.
# Room after each row of an operand, and after each run of rows. A rule then joins no axis to one that varies.
_GAP_IN_ROWS, _GAP = 16, 1
_MOST_HALVINGS = 20


def computes_with_sizes(func: tirx.PrimFunc) -> bool:
    """Whether a size does more than bound its loops."""
    found = extensions(func) if symbolic_sizes(func) else []
    return found is None or any(each.padding for each in found)


def isolate_kernels_that_compute_with_sizes(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Before fusion, so that none of them takes the schedule from a neighbour.

    Only an argument can be padded, and a sum along an extended one would not end. So a padding takes no producer in,
    and a slice joins no sum, which is how TVM treats an injective kernel.
    """

    def isolate(func: tirx.PrimFunc) -> tirx.PrimFunc:
        found = extensions(func) if symbolic_sizes(func) else []
        if found is None:
            return func.with_attr(OP_PATTERN, OPAQUE)
        if reduction_blocks(func) or not any(each.padding for each in found):
            return func
        return func.with_attr(OP_PATTERN, INJECTIVE if all(each.fill is None for each in found) else OPAQUE)

    return rewrite_kernels(mod, isolate)


def _bound_arguments(call: Any, func: tirx.PrimFunc) -> list[tuple[Any, Any]]:
    """Each of the kernel's sizes and scalars, with its value in this call."""
    results = call.ty.fields if isinstance(call.ty, tvm.ir.TupleType) else [call.ty]
    values = [each.ty if isinstance(each.ty, relax.TensorType) else each for each in kernel_inputs(call)]
    pairs: list[tuple[Any, Any]] = []
    for param, value in zip(func.params, [*values, *results], strict=True):
        if not tirx.is_buffer_var(param):
            pairs.append((param, value))
        elif isinstance(value.shape, relax.ShapeExpr):
            pairs += zip(param.shape, value.shape.values, strict=True)
    return pairs


def kernel_bounds(mod: tvm.IRModule) -> dict[Any, dict[Any, Range]]:
    """For each kernel, the range that its calls give each of its variables."""
    analyzer, found = _within(size_ranges(mod["main"])), dict[Any, dict[Any, Range]]()
    for call in nodes(mod["main"].body, relax.Call):
        if is_kernel_call(call):
            bounds = found.setdefault(kernel_called(call), {})
            for size, value in _bound_arguments(call, mod[kernel_called(call)]):
                if isinstance(size, tvm.ir.Var):
                    ends = analyzer.const_int_bound(value)
                    known = bounds.get(size, Range(ends.min_value, 0))
                    bounds[size] = Range(min(known.low, ends.min_value), max(known.high, ends.max_value))
    return found


def _within(bounds: Mapping[Any, Range]) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for size, each in bounds.items():
        analyzer.update(size, tvm.sym.ConstIntBound(each.low, each.high))
    return analyzer


def _never_exceeds(
    extent: Any, most: int, bounds: Mapping[Any, Range], halvings: int = _MOST_HALVINGS
) -> bool:
    """TVM's bound is loose for a size that is padded to a multiple, except over a narrow range."""
    if _within(bounds).const_int_bound(extent).max_value <= most:
        return True
    wide = [each for each in variables_in(extent) & bounds.keys() if bounds[each].low < bounds[each].high]
    if len(wide) != 1 or not halvings:
        return False
    low, high = bounds[wide[0]].low, bounds[wide[0]].high
    halves = Range((low + high) // 2 + 1, high), Range(low, (low + high) // 2)
    return all(_never_exceeds(extent, most, {**bounds, wide[0]: each}, halvings - 1) for each in halves)


def _is_largest_at_upper_bounds(func: tirx.PrimFunc, bounds: Mapping[Any, Range]) -> bool:
    """Whether each of its sizes is at its largest when its variables are."""
    within = {size: Range(0, each.high) for size, each in bounds.items()}
    at_most = _within({size: Range(each.high, each.high) for size, each in bounds.items()})
    extents = {
        loop.extent: at_most.const_int_bound(loop.extent).max_value for loop in nodes(func.body, tirx.For)
    }
    return all(0 < most < 2**31 and _never_exceeds(extent, most, within) for extent, most in extents.items())


def _has_edges(func: tirx.PrimFunc, found: list[Extension], bounds: Mapping[Any, Range]) -> bool:
    """An empty operand cannot be extended."""
    analyzer = _within(bounds)
    return all(
        analyzer.const_int_bound(buffer.shape[at]).min_value > 0
        for buffer, extension in zip(buffer_params(func), found, strict=True)
        for at in extension.padding
    )


def with_upper_bounds(func: tirx.PrimFunc, bounds: Mapping[Any, Range]) -> tirx.PrimFunc | None:
    """The kernel marked with the largest value of each size, or None if it cannot be tuned at those."""
    sizes = symbolic_sizes(func)
    if not (sizes and bounds.keys() >= set(sizes)):
        return None
    found = extensions(func)
    if found is None or not (_has_edges(func, found, bounds) and _is_largest_at_upper_bounds(func, bounds)):
        return None
    marked = func.with_attr(_KERNEL_BOUNDS, [bounds[each].high for each in sizes])
    return marked if _predicates_end_every_sum(marked, found) else None


def mark_upper_bounds(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """After fusion. It marks the kernels that can be tuned at their upper bounds."""
    if "main" not in mod or not size_ranges(mod["main"]):
        return mod
    for name, bounds in kernel_bounds(mod).items():
        if (marked := with_upper_bounds(mod[name], bounds)) is not None:
            mod[name] = marked
    return mod


def _predicates_end_every_sum(func: tirx.PrimFunc, found: list[Extension]) -> bool:
    """A sum whose terms read nothing of a symbolic size, as over a broadcast, would run to the upper bound."""
    static, ends = at_upper_bounds(func), unextended(symbolic_extents(func), found)
    try:
        predicates = store_predicates(static, ends)
    except CannotPredicate:
        return False
    analyzer = tvm.sym.Analyzer()
    for block, own in zip(nodes(func.body, SBlock), nodes(static.body, SBlock), strict=True):
        for axis, own_axis in zip(block.iter_vars, own.iter_vars, strict=True):
            is_symbolic_sum = not is_spatial(axis) and not is_constant(axis.dom.extent)
            if is_symbolic_sum and not any(
                each.index.same_as(own_axis.var) and analyzer.can_prove_equal(each.size, axis.dom.extent)
                for each in predicates[own.body]
            ):
                return False
    return True


def has_upper_bounds(func: tirx.PrimFunc) -> bool:
    return _KERNEL_BOUNDS in func.attrs


def symbolic_extents(func: tirx.PrimFunc) -> SymbolicExtents:
    buffers = buffer_params(func)
    return [{at: size for at, size in enumerate(each.shape) if not is_constant(size)} for each in buffers]


def _padded(buffer: Any, symbolic: Any) -> Any:
    shape = list(map(int, buffer.shape))
    for at in (at for at in symbolic if max(shape[:at], default=1) > 1):
        shape[at] += _GAP_IN_ROWS if at == len(shape) - 1 else _GAP
    sizes = [tirx.const(each, old.ty.dtype) for each, old in zip(shape, buffer.shape, strict=True)]
    return tirx.decl_buffer(sizes, buffer.dtype, buffer.name, scope=buffer.scope())


def at_upper_bounds(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The kernel with constant sizes. One with no upper bounds stays as it is."""
    if not has_upper_bounds(func):
        return func
    sizes = symbolic_sizes(func)
    highs = {
        size: tirx.const(int(high), size.ty.dtype)
        for size, high in zip(sizes, func.attrs[_KERNEL_BOUNDS], strict=True)
    }
    # `specialize` takes parameters only.
    params = [*buffer_params(func), *sizes]
    static = (
        tirx.PrimFunc(params, func.body, func.ret_type, func.attrs)
        .specialize(highs)
        .without_attr(_KERNEL_BOUNDS)
    )
    written = buffers_written(static.body)
    spaced = {
        buffer: _padded(buffer, symbolic)
        for buffer, symbolic in zip(static.params, symbolic_extents(func), strict=True)
        if symbolic and buffer not in written
    }
    static = substituted(static, spaced)
    if LAYOUT_FREE_BUFFERS not in func.attrs:
        return static
    free = [params.index(each) for each in layout_free_buffers(func)]
    return static.with_attr(LAYOUT_FREE_BUFFERS, free)


def kernels_at_upper_bounds(mod: tvm.IRModule) -> tvm.IRModule:
    """To find tasks in, and not to compile: its calls no longer fit its kernels."""
    return rewrite_kernels(mod, at_upper_bounds)
