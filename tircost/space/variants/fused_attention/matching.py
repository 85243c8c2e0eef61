"""Finds attention in a kernel by its arithmetic: `softmax(f(Q K)) V`, where `f` is any map of a score."""

from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule

from tircost.ir.expressions import HALVES, dtype_of, operator_name
from tircost.ir.walk import buffers_read, mapped, nodes, substituted, variables_in
from tircost.space.expression_size import blocks_to_keep
from tircost.space.rules.analysis.inlining import require_plain
from tircost.space.rules.analysis.stages import Stage, UnsupportedKernel, is_argument, stages_of
from tircost.space.rules.gpu.contraction import widened_load

_LOWEST = -3e38  # A maximum that starts below this is one of its terms.


@dataclass(frozen=True)
class Attention:
    """Expressions of the axes, which read the kernel's arguments only."""

    batch: list[tirx.IterVar]
    query: tirx.IterVar
    key: tirx.IterVar
    depth: tirx.IterVar  # Of a query and a key.
    width: tirx.IterVar  # Of a value.
    queries: Any  # The loads of the three operands.
    keys: Any
    values: Any
    product: tirx.Var  # In `score`, a query times a key.
    score: Any
    mixed: tirx.Var  # In `store`, the weighted sum of the values.
    store: tirx.BufferStore


class _NoMatch(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatch


def _axis(name: str, extent: int) -> tirx.IterVar:
    return tirx.IterVar(tvm.ir.Range(0, extent), tirx.Var(name, "int32"), tirx.IterVar.DataPar)


def _replacing(expression: Any, buffer: Any, value: Any) -> Any:
    return mapped(
        expression, (tvm.ir.TensorLoad, lambda load: value if load.source.same_as(buffer) else load)
    )


class _Definitions:
    """What each element of a kernel's buffers is."""

    def __init__(self, stages: list[Stage]) -> None:
        self._writers = {each.write.buffer: each for each in stages}

    @staticmethod
    def _at(stage: Stage, load: Any) -> dict[Any, Any]:
        """The values of a block's axes with which it writes what the load reads."""
        values = dict.fromkeys(stage.variables, tirx.const(0, "int32"))
        moving = set(stage.axis_variables)
        for written, read in zip(stage.node.body.indices, load.indices, strict=True):
            _require(isinstance(written, tvm.ir.Var | tirx.IntImm))
            if written in moving:
                values[written] = read
        return values

    def expanded(self, expression: Any) -> Any:
        """With the value of each map in place of its loads."""

        def expand(load: Any) -> Any:
            stage = self._writers.get(load.source)
            if stage is None or stage.reduces:
                return load
            return self.expanded(substituted(stage.node.body.value, self._at(stage, load)))

        return mapped(expression, (tvm.ir.TensorLoad, expand))

    def reduced(self, expression: Any) -> Any:
        """The one element of a reduction's results that an expression reads."""
        loads = [each for each in nodes(expression, tvm.ir.TensorLoad) if each.source in self._writers]
        _require(loads and all(tvm_ffi.structural_equal(each, loads[0]) for each in loads))
        return loads[0]

    def length(self, load: Any) -> int:
        """Of the one axis that the load's reduction goes along."""
        _require(isinstance(load, tvm.ir.TensorLoad) and load.source in self._writers)
        stage = self._writers[load.source]
        _require(len(stage.summed) == 1 and dtype_of(load) == "float32")
        return stage.extents[stage.summed[0]]

    def term(self, load: Any, operation: Any, axis: tirx.IterVar) -> Any:
        """What the load's reduction, a sum or a maximum, takes in at each step of an axis."""
        _require(self.length(load) == int(axis.dom.extent))
        stage = self._writers[load.source]
        start, step = getattr(stage.node.init.value, "value", None), stage.node.body.value
        _require(isinstance(start, float) and (start == 0 if operation is tirx.Add else start < _LOWEST))
        _require(isinstance(step, operation) and isinstance(step.a, tvm.ir.TensorLoad))
        _require(step.a.source.same_as(load.source) and load.source not in buffers_read(step.b))
        values = self._at(stage, load)
        values[stage.variables[stage.axes[stage.summed[0]].parts[0].variable]] = axis.var
        return self.expanded(substituted(step.b, values))

    def operand(self, factor: Any) -> Any:
        load = widened_load(factor)
        _require(load is not None and not buffers_read(load) & self._writers.keys())
        return load


def _unrounded(weight: Any, dtype: str) -> Any:
    """A float32 weight, from its rounding to the values' type."""
    _require(isinstance(weight, tirx.Cast) and isinstance(weight.value, tirx.Cast))
    _require(dtype in HALVES and dtype_of(weight.value) == dtype)
    return weight.value.value


def _score(definitions: _Definitions, weight: Any, key: tirx.IterVar) -> Any:
    """The argument of the softmax over the keys that a weight is."""
    _require(isinstance(weight, tirx.Div) and operator_name(weight.a) == "tirx.exp")
    exponential, total = weight.a, weight.b
    _require(isinstance(exponential.args[0], tirx.Sub))
    score, largest = exponential.args[0].a, exponential.args[0].b
    _require(key.var not in variables_in([total, largest]))
    _require(tvm_ffi.structural_equal(definitions.term(total, tirx.Add, key), exponential))
    _require(tvm_ffi.structural_equal(definitions.term(largest, tirx.Max, key), score))
    return score


def _match(stages: list[Stage]) -> Attention:
    definitions, last = _Definitions(stages), stages[-1]
    axes = [_axis(f"i{at}", last.extents[at]) for at in last.spatial]
    place = dict.fromkeys(last.variables, tirx.const(0, "int32"))
    place |= {
        last.variables[last.axes[at].parts[0].variable]: axis.var
        for at, axis in zip(last.spatial, axes, strict=True)
    }
    output = tirx.BufferLoad(last.write.buffer, [substituted(each, place) for each in last.node.body.indices])
    result = definitions.expanded(output)
    mixed = definitions.reduced(result)

    key = _axis("key", definitions.length(mixed))
    weighted = definitions.term(mixed, tirx.Add, key)
    _require(isinstance(weighted, tirx.Mul))
    values = definitions.operand(weighted.b)
    score = _score(definitions, _unrounded(weighted.a, dtype_of(values)), key)

    product = definitions.reduced(score)
    depth = _axis("depth", definitions.length(product))
    factors = definitions.term(product, tirx.Add, depth)
    _require(isinstance(factors, tirx.Mul))
    queries, keys = sorted(
        map(definitions.operand, (factors.a, factors.b)), key=lambda load: key.var in variables_in(load)
    )
    _require(key.var not in variables_in(queries) and dtype_of(queries) == dtype_of(keys) == dtype_of(values))

    of_keys = variables_in([keys, values])
    query_axes = [each for each in axes if each.var not in of_keys]
    widths = [each for each in axes if each.var not in variables_in([score, queries, keys])]
    _require(query_axes and len(widths) == 1 and widths[0].var in of_keys)
    query = max(query_axes, key=lambda each: int(each.dom.extent))
    batch = [each for each in axes if not (each.same_as(query) or each.same_as(widths[0]))]
    product_variable, mixed_variable = tirx.Var("product", "float32"), tirx.Var("mixed", "float32")
    store = tirx.BufferStore(
        output.source, _replacing(result, mixed.source, mixed_variable), list(output.indices)
    )
    score = _replacing(score, product.source, product_variable)
    _require(
        not nodes([score, store], tirx.Let)
    )  # They are written out many times, and a variable is bound once.
    return Attention(
        batch,
        query,
        key,
        depth,
        widths[0],
        queries,
        keys,
        values,
        product_variable,
        score,
        mixed_variable,
        store,
    )


def attention_of(kernel: tvm.IRModule) -> Attention | None:
    """None unless the whole kernel is one attention, with one output."""
    schedule = Schedule(kernel, error_render_level="fast")
    try:
        stages = stages_of(schedule)
        require_plain(schedule, stages)
        _require(
            all(each.can_peel and not each.is_compound for each in stages) and not blocks_to_keep(kernel)
        )
        _require([each for each in stages if is_argument(schedule, each.write.buffer)] == stages[-1:])
        return _match(stages)
    except (_NoMatch, UnsupportedKernel):
        return None
