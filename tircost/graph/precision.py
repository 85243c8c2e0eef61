"""With `precision="bfloat16"`, a contraction rounds its float32 operands to that type. Its sums stay float32."""

from math import prod
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import SBlock

from _tircost_base.errors import TircostError
from tircost.backend import backend_for
from tircost.ir import bfloat16
from tircost.ir.attributes import is_scheduled
from tircost.ir.blocks import is_spatial
from tircost.ir.expressions import constant_or, dtype_of, summand
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.walk import variables_in

_ATTRIBUTE = "tircost.precision"  # Of a network's `main`.
# A shorter sum gains nothing, and is often no layer: a rotary embedding multiplies positions by frequencies.
_FEWEST_TERMS = 16


def check_precision(precision: str | None, target: tvm.target.Target) -> None:
    if precision not in (None, "bfloat16"):
        raise TircostError(f"the precision is bfloat16, or None for the source's own, and not {precision!r}.")
    if precision and not backend_for(target).can_lower_precision:
        raise TircostError(
            f"a precision is for a CPU, not {target.kind.name}. Give a model or a kernel that is in {precision}."
        )


def _is_contraction(block: Any, operands: tuple[Any, Any]) -> bool:
    """Both operands are summed along a dimension of their own, and one is used for several results.

    That leaves out a depthwise convolution, and a sum of squares.
    """
    if not all(isinstance(each, tvm.ir.TensorLoad) and dtype_of(each) == "float32" for each in operands):
        return False
    summed = [axis for axis in block.iter_vars if not is_spatial(axis)]
    shares_a_dimension = any(
        constant_or(axis.dom.extent, None) != 1
        and all(any(map(axis.var.same_as, each.indices)) for each in operands)
        for axis in summed
    )
    is_long = prod(constant_or(axis.dom.extent, _FEWEST_TERMS) for axis in summed) >= _FEWEST_TERMS
    first, second = (variables_in(list(each.indices)) for each in operands)
    return shares_a_dimension and is_long and first != second


def _rounding_operands(block: Any) -> Any:
    store = block.body
    term = summand(store) if block.init is not None and isinstance(store, tirx.BufferStore) else None
    if not isinstance(term, tirx.Mul) or not _is_contraction(block, (term.a, term.b)):
        return block
    total = tirx.BufferLoad(store.buffer, list(store.indices))
    product = bfloat16.rounded(term.a) * bfloat16.rounded(term.b)
    body = tirx.BufferStore(store.buffer, total + product, list(store.indices))
    return SBlock(
        block.iter_vars, block.reads, block.writes, block.name_hint, body, block.init,
        block.alloc_buffers, block.match_buffers, block.annotations,
    )  # fmt: skip


def in_bfloat16(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    if is_scheduled(kernel):
        return kernel
    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (SBlock, _rounding_operands)))


def with_precision(mod: tvm.IRModule, precision: str | None) -> tvm.IRModule:
    """The network, marked for `lower_precision`."""
    if precision is None:
        return mod
    mod = mod.clone()
    mod["main"] = mod["main"].with_attr(_ATTRIBUTE, precision)
    return mod


def lower_precision(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    return rewrite_kernels(mod, in_bfloat16) if "main" in mod and _ATTRIBUTE in mod["main"].attrs else mod


def keep_roundings(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    return rewrite_kernels(mod, bfloat16.with_roundings)
