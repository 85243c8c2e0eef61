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

_BYTE_PAIRS = "llvm.x86.avx2.pmadd.ub.sw"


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
    return {"pragma_import_llvm": source}


def updated(dot: Dot, total: Any, data: Any, weight: Any) -> Any:
    """All three are vectors of 32-bit lanes."""
    result = f"{dot.total}x{dot.lanes}"
    if dot.data == "bfloat16":
        return tirx.call_pure_extern(result, _wrapper_name(dot), total, data, weight)
    kinds = (f"{kind}x{dot.lanes * dot.terms}" for kind in (dot.data, dot.weight))
    operands = map(tirx.reinterpret, kinds, (data, weight))
    if dot.accumulates:
        return tirx.call_llvm_pure_intrin(result, dot.intrinsic, total, *operands)
    return total + tirx.call_llvm_pure_intrin(result, dot.intrinsic, *operands)


def dot_for_small_quads(target: tvm.target.Target) -> Dot | None:
    """The one that `sum_of_small_quads` takes."""
    return next(
        (each for each in machine(target).dots if each.weight == "int8" or each.feature == "avx2"), None
    )


def sum_of_small_quads(quads: list[tuple[Any, Any]], dot: Dot) -> Any:
    """Each pair has vectors of four bytes a lane: of 0 to 127, and signed. On AVX2 the sums must fit 16 bits."""
    lanes = dot.lanes
    total = tirx.Broadcast(0, lanes)
    if dot.terms == 4:
        return reduce(lambda before, each: updated(dot, before, *each), quads, total)
    kinds = f"uint8x{4 * lanes}", f"int8x{4 * lanes}"
    pairs = [
        tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", _BYTE_PAIRS, *map(tirx.reinterpret, kinds, each))
        for each in quads
    ]
    halves = tirx.reinterpret(f"int32x{lanes}", reduce(add, pairs))
    return updated(dot, total, halves, tirx.Broadcast(0x00010001, lanes))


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
    if name == _BYTE_PAIRS:
        return _portable_byte_pairs(call)
    dot = next((each for each in DOTS if name in (each.intrinsic, _wrapper_name(each))), None)
    if dot is None:
        return call
    *_, data, weight = call.args
    products = [
        _term(data, dot.data, at, dot) * _term(weight, dot.weight, at, dot) for at in range(dot.terms)
    ]
    return reduce(add, [*call.args[1:-2], *products])
