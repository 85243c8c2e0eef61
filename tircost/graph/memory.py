"""Refuses a network that this machine's memory cannot hold, from its shapes alone."""

import math
import resource
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import tvm
from tvm import relax, tirx

from _tircost_base.errors import TircostError
from tircost.graph.dynamic_shapes.ranges import size_ranges
from tircost.graph.dynamic_shapes.upper_bounds import kernel_bounds
from tircost.ir.blocks import scratch_buffers
from tircost.ir.dataflow import (
    bindings_of,
    is_constant_tensor,
    kernel_called,
    kernel_calls,
    kernel_inputs,
    relax_functions,
)
from tircost.runtime.sizes import Range

# While a library is compared with its reference, inputs and outputs are held twice more.
_FURTHER_COPIES = 2
_UNBOUNDED = 2**63 - 1
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    """All that this process could have, if nothing else ran."""
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in map(Path, _CONTAINER_LIMITS):
        text = path.read_text().strip() if path.exists() else ""
        if text.isdecimal():
            limits.append(int(text))
    return min(each for each in limits if each > 0)


class _Sizes:
    """Of tensors, when each size that varies is at its largest. One that the data decides counts as 1."""

    def __init__(self, ranges: Mapping[Any, Range]) -> None:
        self._analyzer = tvm.sym.Analyzer()
        for size, each in ranges.items():
            if each.high < _UNBOUNDED:
                self._analyzer.update(size, tvm.sym.ConstIntBound(each.high, each.high))

    def of_array(self, shape: Any, dtype: Any) -> int:
        highs = (self._analyzer.const_int_bound(size).max_value for size in shape)
        return math.prod(each for each in highs if each < _UNBOUNDED) * tvm.DataType(str(dtype)).bits // 8

    def of_type(self, kind: Any) -> int:
        if isinstance(kind, tvm.ir.TupleType):
            return sum(map(self.of_type, kind.fields))
        if isinstance(kind, relax.TensorType) and isinstance(kind.shape, relax.ShapeExpr) and kind.dtype:
            return self.of_array(kind.shape.values, kind.dtype)
        return 0


def _largest_inner_buffer(kernel: tirx.PrimFunc, ranges: Mapping[Any, Range]) -> int:
    sizes = _Sizes(ranges)
    buffers = scratch_buffers(kernel.body)
    return max((sizes.of_array(each.shape, each.dtype) for each in buffers), default=0)


def bytes_needed(mod: tvm.IRModule) -> int:
    """To run a fused network at its largest sizes, and compare it. The weights are in memory already."""
    main = mod["main"]
    sizes = _Sizes(size_ranges(main))
    inner = {name: _largest_inner_buffer(mod[name], each) for name, each in kernel_bounds(mod).items()}
    calls = kernel_calls(main)
    last_use = {each: result for result, call in calls.items() for each in kernel_inputs(call)}
    live: dict[Any, int] = {}
    peak = 0
    for result, call in calls.items():
        live[result] = sizes.of_type(result.ty)
        peak = max(peak, sum(live.values()) + inner[kernel_called(call)])
        live = {each: size for each, size in live.items() if not last_use.get(each, result).same_as(result)}
    inputs, outputs = sum(sizes.of_type(each.ty) for each in main.params), sizes.of_type(main.ret_ty)
    return inputs + max(peak, outputs) + _FURTHER_COPIES * (inputs + outputs)


def _require(needed: int, what: str, way_out: str) -> None:
    available = memory_bytes()
    if needed > available:
        raise TircostError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and there are {available / 1e9:,.1f} GB. {way_out}"
        )


def require_memory(mod: tvm.IRModule) -> None:
    """For a fused network, before its sample inputs are made."""
    ranges = ", ".join(f"{size.name}={each.high}" for size, each in size_ranges(mod["main"]).items())
    if ranges:
        _require(bytes_needed(mod), f"checking the network at {ranges}", "Narrow the range.")
    else:
        _require(bytes_needed(mod), "checking the network", "Give it smaller shapes.")


def refuse_oversized_constants(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """Before the kernels whose arguments are all constant are run."""
    for _, func in relax_functions(mod):
        sizes = _Sizes({})
        constants = {each.var for each in bindings_of(func) if is_constant_tensor(each.value)}
        for result, call in kernel_calls(func).items():
            if all(is_constant_tensor(each) or each in constants for each in kernel_inputs(call)):
                constants.add(result)
        largest = max((sizes.of_type(each.ty) for each in constants), default=0)
        _require(largest, "a constant of the network", "Give it smaller shapes.")
    return mod
