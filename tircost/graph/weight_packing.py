"""A kernel's work on its constant weights is done as the network is compiled, and not on each call."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tircost.ir import weights
from tircost.ir.dataflow import is_constant_tensor, is_kernel_call, kernel_called, kernel_inputs
from tircost.ir.rewrite import rewrite_calls
from tircost.ir.tensors import zero_tensor
from tircost.ir.tir import kernels_of
from tircost.measure.host_runs import compiled_packings
from tuning_logs.store.writer import as_module

# It gives a function for the part of each that runs once.
CompilePackings = Callable[[Sequence[weights.Split]], Sequence[Callable[..., Any]]]


class _SplitKernel:
    def __init__(self, builder: relax.BlockBuilder, name: str, parts: weights.Split, once: Any) -> None:
        self.parts, self._once = parts, once
        each_call = parts.each_call["main"].without_attr("global_symbol")
        self.each_call = builder.add_func(each_call, f"{name}_prepacked")
        self._prepared: dict[tuple[Any, ...], list[Any]] = {}

    def prepared(self, tensors: tuple[Any, ...]) -> list[Any]:
        """The constants that it makes of these weights. The steps of a recurrent layer share them."""
        if tensors not in self._prepared:
            made = [zero_tensor(shape, dtype) for dtype, shape in self.parts.prepared]
            self._once(*tensors, *made)
            self._prepared[tensors] = list(map(relax.const, made))
        return self._prepared[tensors]


def _prepacked_call(call: Any, func: tirx.PrimFunc, split: _SplitKernel) -> Any:
    """A call of the kernel's second part on what the first makes now, if the call's weights are constant."""
    parts, given = split.parts, kernel_inputs(call)
    if not all(at < len(given) and is_constant_tensor(given[at]) for at in parts.weights):
        return call
    values = dict(enumerate(given))
    values |= dict(
        enumerate(split.prepared(tuple(given[at].value for at in parts.weights)), len(func.params))
    )
    arguments = relax.Tuple([values[at] for at in parts.sources if at in values])
    return relax.Call(call.op, [split.each_call, arguments, *call.args[2:]], call.attrs, call.ty_args)


def mark_weights(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """A schedule may then choose the layout of a constant weight. TVM would also mark those that are arguments."""
    counts = {
        name: func.attrs["num_input"] for name, func in mod.functions_items() if "num_input" in func.attrs
    }
    for name in counts:
        mod[name] = mod[name].with_attr("num_input", len(mod[name].params))
    mod = relax.transform.AttachAttrLayoutFreeBuffers()(mod)
    for name, count in counts.items():
        mod[name] = mod[name].with_attr("num_input", count)
    return mod


def pack_weights(
    mod: tvm.IRModule, target: tvm.target.Target, compile_packings: CompilePackings = compiled_packings
) -> tvm.IRModule:
    kernels = dict(kernels_of(mod))
    parts = {name: found for name, func in kernels.items() if (found := weights.split(as_module(func)))}
    packings = dict(zip(parts, compile_packings(list(parts.values())), strict=True))
    splits: dict[Any, _SplitKernel] = {}

    def pack(builder: relax.BlockBuilder, call: Any) -> Any:
        if not is_kernel_call(call) or (name := kernel_called(call)) not in parts:
            return call
        if name not in splits:
            splits[name] = _SplitKernel(builder, name.name_hint, parts[name], packings[name])
        return _prepacked_call(call, kernels[name], splits[name])

    return rewrite_calls(mod, pack)
