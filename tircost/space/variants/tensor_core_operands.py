"""Contractions of 16-bit floats that tensor cores take only once they are written another way."""

from collections.abc import Callable, Iterator
from typing import Any

import tvm
from tvm import tirx

from featurize.machines import machine
from tircost.ir.blocks import reduction_blocks
from tircost.ir.expressions import HALVES, dtype_of
from tircost.ir.walk import nodes, substituted
from tircost.space.rules.analysis.stages import Stage, factors
from tircost.space.rules.gpu.contraction import by_groups, groups_of, widened_load
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.variant import Variant

Nests = Callable[[KernelRewriter, Stage, list[Any]], list[tirx.Stmt] | None]


def _operands(stage: Stage) -> list[Any] | None:
    """The loads of a contraction's two factors, if both are of one 16-bit type."""
    loads = [
        each if isinstance(each, tvm.ir.TensorLoad) else widened_load(each) for each in factors(stage) or ()
    ]
    if not loads or any(each is None for each in loads):
        return None
    return loads if dtype_of(loads[0]) == dtype_of(loads[1]) and dtype_of(loads[0]) in HALVES else None


def _rewritten(kernel: tvm.IRModule, target: tvm.target.Target, nests: Nests) -> tvm.IRModule | None:
    rewriter, replaced = KernelRewriter(kernel, target), {}
    for stage in rewriter.stages:
        loads = _operands(stage) if stage.reduces else None
        if loads is None or not machine(target).gpu.has_tensor_cores(dtype_of(loads[0])):
            continue
        own = nests(rewriter, stage, loads) if groups_of(by_groups(rewriter.schedule, stage)) else None
        if own is not None:
            replaced[stage] = own
    return rewriter.replacing(replaced) if replaced else None


def _summing(rewriter: KernelRewriter, stage: Stage, sums: Any, term: Any) -> tirx.Stmt:
    """A nest with the stage's axes that sums `term` into another buffer."""
    order = [*stage.spatial, *stage.summed]

    def store(*axes: Any) -> tuple[Any, Any, Any]:
        values = dict.fromkeys(stage.variables, tirx.const(0, "int32"))
        values |= {
            stage.variables[stage.axes[at].parts[0].variable]: axis
            for at, axis in zip(order, axes, strict=True)
        }
        return sums, substituted(stage.node.body.indices, values), substituted(term, values)

    return rewriter.nest(stage.node.name_hint, [stage.extents[at] for at in order], store, len(stage.summed))


def _converting(rewriter: KernelRewriter, source: Any, result: Any) -> tirx.Stmt:
    def store(*place: Any) -> tuple[Any, Any, Any]:
        return result, place, tirx.BufferLoad(source, list(place)).astype(str(result.dtype))

    return rewriter.nest(f"{result.name}_from_{source.name}", list(map(int, result.shape)), store)


class Float32Sums(Variant):
    """A contraction that sums in a 16-bit type sums in float32, and rounds once."""

    name, exact, stacks = "float32-sums", False, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        sums = (region.source for block in reduction_blocks(kernel["main"]) for region in block.writes)
        if any(str(each.dtype) in HALVES for each in sums):
            rewritten = _rewritten(kernel, target, self._nests)
            if rewritten is not None:
                yield self.name, rewritten

    @staticmethod
    def _nests(rewriter: KernelRewriter, stage: Stage, loads: list[Any]) -> list[tirx.Stmt] | None:
        result = stage.write.buffer
        if str(result.dtype) not in HALVES:
            return None
        sums = rewriter.buffer(f"{result.name}_sums", list(map(int, result.shape)), "float32")
        term = loads[0].astype("float32") * loads[1].astype("float32")
        return [_summing(rewriter, stage, sums, term), _converting(rewriter, sums, result)]


class DistinctOperands(Variant):
    """A product of a matrix with itself reads one side from a copy, since TVM stages a buffer in one way only.

    The rule inlines the copy into its fetch.
    """

    name, exact, stacks = "distinct-operands", True, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if any(map(self._reads_a_buffer_twice, reduction_blocks(kernel["main"]))):
            rewritten = _rewritten(kernel, target, self._nests)
            if rewritten is not None:
                yield self.name, rewritten

    @staticmethod
    def _reads_a_buffer_twice(block: Any) -> bool:
        read = [each.source for each in nodes(block.body, tvm.ir.TensorLoad) if dtype_of(each) in HALVES]
        return len(set(read)) < len(read)

    @staticmethod
    def _nests(rewriter: KernelRewriter, stage: Stage, loads: list[Any]) -> list[tirx.Stmt] | None:
        left, right = loads
        if not left.source.same_as(right.source) or str(stage.write.buffer.dtype) != "float32":
            return None
        copy = rewriter.buffer(
            f"{right.source.name}_copy", list(map(int, right.source.shape)), dtype_of(right)
        )
        term = left.astype("float32") * tirx.BufferLoad(copy, list(right.indices)).astype("float32")
        return [
            _converting(rewriter, right.source, copy),
            _summing(rewriter, stage, stage.write.buffer, term),
        ]
