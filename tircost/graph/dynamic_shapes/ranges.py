"""The range of each symbolic size of a network: it is recorded on `main`, and checked on each call."""

from typing import Any

import tvm
from tvm import relax, tirx

from tircost.runtime.sizes import Range, Ranges

_UPPER, _LOWER = "tir_var_upper_bound", "tir_var_lower_bound"
_STEPS = "tircost.steps"
_RANGED = "tircost.ranged"  # A module that only declares bounds of its own keeps its kernels as they are.
COMPUTED_SIZE = "(computed)"  # The name of each size that the data decides within a range.


def with_ranges(mod: tvm.IRModule, ranges: Ranges) -> tvm.IRModule:
    """TVM plans memory for the upper bounds. Its pool would otherwise keep a block for each size that it meets."""
    if ranges:
        ranges = {**_ranges_by_name(mod["main"]), **ranges}
        bounds = {
            _LOWER: {name: each.low for name, each in ranges.items()},
            _UPPER: {name: each.high for name, each in ranges.items()},
            _STEPS: {name: each.step for name, each in ranges.items()},
        }
        mod["main"] = mod["main"].with_attr(
            bounds | {_RANGED: True, "relax.memory_plan_dynamic_func_output": True}
        )
    return mod


def _ranges_by_name(main: relax.Function) -> Ranges:
    if _RANGED not in main.attrs:
        return {}
    fields = [main.attrs[each] for each in (_LOWER, _UPPER, _STEPS)]
    return {str(name): Range(*(int(each[name]) for each in fields)) for name in main.attrs[_UPPER]}


def size_ranges(main: relax.Function) -> dict[Any, Range]:
    """The range of each symbolic size, by its variable."""
    ranges = _ranges_by_name(main)
    if not ranges:
        return {}
    return {
        size: ranges[size.name] for size in relax.analysis.defined_symbolic_vars(main) if size.name in ranges
    }


def is_within(size: Any, sizes: Range) -> Any:
    """The test that a kernel makes of a size."""
    is_on_step = tirx.EQ((size - sizes.low) % sizes.step, tirx.const(0, size.ty.dtype))
    return tirx.all(sizes.low <= size, size <= sizes.high, is_on_step)


def check_sizes(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """`main` first refuses a size outside its range, whoever calls it. It comes after dead code has been removed."""
    main, mod = mod["main"], mod.clone()
    bounds = {size: each for size, each in size_ranges(main).items() if size.name != COMPUTED_SIZE}
    if not bounds:
        return mod
    sizes, checks = [tirx.Var(each.name, "int64") for each in bounds], []
    for size, each in zip(sizes, bounds.values(), strict=True):
        message = tvm.ir.StringImm(f"the library is for {size.name}={each}, and an input is outside that.")
        # The condition comes first, whatever the names of the parameters say.
        checks.append(tirx.AssertStmt(is_within(size, each), tvm.ir.StringImm("ValueError"), [message]))
    builder = relax.BlockBuilder(mod)
    check = builder.add_func(tirx.PrimFunc(sizes, tirx.stmt_seq(*checks)), "check_sizes")
    call = builder.normalize(relax.Call(check, list(bounds)))
    first = relax.BindingBlock([relax.VarBinding(relax.Var("checked", call.ty), call)])
    body = relax.SeqExpr([first, *main.body.blocks], main.body.body)
    checked = relax.Function(main.params, body, main.ret_ty, is_pure=False, attrs=main.attrs)
    builder.update_func(mod.get_global_var("main"), builder.normalize(checked))
    return builder.get()
