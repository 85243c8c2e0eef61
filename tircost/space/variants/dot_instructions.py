"""Calls of the instructions in `featurize.dots`, and the same in plain arithmetic."""

from functools import reduce
from operator import add
from typing import Any

import tvm
from tvm import tirx
from tvm.target.codegen import llvm_get_intrinsic_name

from featurize.dots import DOTS, Dot
from featurize.machines import machine
from tircost.ir.expressions import intrinsic_name
from tircost.ir.llvm_imports import IMPORT


def _wrapper_name(dot: Dot) -> str:
    return dot.intrinsic.replace(".", "_")


def annotations_for(dot: Dot) -> dict[str, str]:
    """Of a block that uses the instruction. TVM cannot write LLVM's type bfloat, so a function in LLVM's IR does."""
    if dot.data != "bfloat16":
        return {}
    sums, words, pairs = f"<{dot.lanes} x float>", f"<{dot.lanes} x i32>", f"<{2 * dot.lanes} x bfloat>"
    source = (
        f"declare {sums} @{dot.intrinsic}({sums}, {pairs}, {pairs}) "
        f"define {sums} @{_wrapper_name(dot)}({sums} %sums, {words} %a, {words} %b) {{ "
        f"%x = bitcast {words} %a to {pairs} %y = bitcast {words} %b to {pairs} "
        f"%result = call {sums} @{dot.intrinsic}({sums} %sums, {pairs} %x, {pairs} %y) ret {sums} %result }}"
    )
    return {IMPORT: source}


def _call(dot: Dot, result: str, data: Any, weight: Any, *total: Any) -> Any:
    kinds = (f"{kind.replace('int7', 'int8')}x{dot.lanes * dot.terms}" for kind in (dot.data, dot.weight))
    operands = map(tirx.reinterpret, kinds, (data, weight))
    return tirx.call_llvm_pure_intrin(result, dot.intrinsic, *total, *operands)


def _sum_through_16_bits(quads: list[tuple[Any, Any]], dot: Dot) -> Any:
    kind = f"int16x{2 * dot.lanes}"
    halves = reduce(add, [_call(dot, kind, *each) for each in quads])
    ones = tirx.Broadcast(tirx.const(1, "int16"), 2 * dot.lanes)
    return tirx.call_llvm_pure_intrin(f"int32x{dot.lanes}", dot.widener, halves, ones)


def updated(dot: Dot, total: Any, data: Any, weight: Any) -> Any:
    """All three are vectors of as many bits."""
    result = f"{dot.total}x{dot.lanes}"
    if dot.data == "bfloat16":
        return tirx.call_pure_extern(result, _wrapper_name(dot), total, data, weight)
    if dot.accumulates:
        return _call(dot, result, data, weight, total)
    return total + (
        _sum_through_16_bits([(data, weight)], dot) if dot.widener else _call(dot, result, data, weight)
    )


def saturates_on_bytes(target: tvm.target.Target) -> bool:
    """Whether its only instruction for bytes sums them in 16 bits, as on x86 without VNNI."""
    dot = dot_for_small_quads(target)
    return dot is not None and bool(dot.widener)


def dot_for_small_quads(target: tvm.target.Target) -> Dot | None:
    """The one that `sum_of_small_quads` takes."""
    return next((each for each in machine(target).dots if each.weight in ("int8", "int7")), None)


def sum_of_small_quads(quads: list[tuple[Any, Any]], dot: Dot) -> Any:
    """Each pair has vectors of four bytes a lane: of 0 to 127, and signed. Without VNNI the sums must fit 16 bits."""
    if dot.widener:
        return _sum_through_16_bits(quads, dot)
    return reduce(lambda before, each: updated(dot, before, *each), quads, tirx.Broadcast(0, dot.lanes))


def _portable_byte_pairs(call: Any) -> Any:
    kind = str(call.ty.dtype)
    unsigned, signed = (tirx.reinterpret(kind, each) for each in call.args[1:])
    byte, mask = (tirx.Broadcast(tirx.const(each, "int16"), tvm.DataType(kind).lanes) for each in (8, 255))
    return (unsigned & mask) * (signed << byte >> byte) + (unsigned >> byte & mask) * (signed >> byte)


def _term(operand: Any, kind: str, at: int, dot: Dot) -> Any:
    """One of the numbers in each lane, in the type of the sums."""
    lanes = dot.lanes
    shifted = tirx.reinterpret(f"int32x{lanes}", operand) >> tirx.Broadcast(32 // dot.terms * at, lanes)
    if kind == "bfloat16":
        return tirx.reinterpret(f"float32x{lanes}", shifted << tirx.Broadcast(16, lanes))
    return shifted.astype(f"{kind}x{lanes}").astype(f"int32x{lanes}")


def _callee(call: Any) -> str | None:
    if intrinsic_name(call) == "call_llvm_pure_intrin":
        return str(llvm_get_intrinsic_name(int(call.args[0])))
    return str(call.args[0].value) if intrinsic_name(call) == "call_pure_extern" else None


def portable(call: Any) -> Any:
    """A call of one of these instructions in plain arithmetic, which any CPU runs. Any other call stays."""
    name = _callee(call)
    dot = next((each for each in DOTS if name in (each.intrinsic, _wrapper_name(each))), None)
    if dot is None:
        return call
    if dot.widener:
        return _portable_byte_pairs(call)
    *_, data, weight = call.args
    products = [
        _term(data, dot.data, at, dot) * _term(weight, dot.weight, at, dot) for at in range(dot.terms)
    ]
    return reduce(add, [*call.args[1:-2], *products])
