"""A 16-bit operand that a sum reads many times is converted once, and not in the sum's inner loop."""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx

from tircost.ir import bfloat16
from tircost.ir.blocks import block_with, loop_nests
from tircost.ir.expressions import HALVES, dtype_of
from tircost.ir.walk import buffers_read, contains, mapped, nodes
from tircost.space.rules.analysis.stages import Access, Stage
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.variant import Variant

_WIDE = "float32"
_READS = 8  # Of each element. With fewer, as in decoding, it is better to move half of the bytes.


def converted_load(value: Any) -> Any:
    """The load that a float32 value widens, or rounds to bfloat16. It is None for any other value."""
    if not isinstance(value, tirx.Cast) or dtype_of(value) != _WIDE or dtype_of(value.value) not in HALVES:
        return None
    return value.value if isinstance(value.value, tvm.ir.TensorLoad) else bfloat16.rounded_load(value)


def _type_of_copy(rewriter: KernelRewriter, stage: Stage, read: Access) -> str | None:
    if stage.points >= _READS * read.size:
        return _WIDE
    is_rounded = str(read.buffer.dtype) == _WIDE
    return "bfloat16" if is_rounded and rewriter.reads_only_weights(read.node) else None


def _nests(rewriter: KernelRewriter, stage: Stage, own: tirx.Stmt) -> list[tirx.Stmt]:
    """A nest that converts each such operand, and then the sum over what they write."""
    loads = map(converted_load, nodes(stage.node.body, tirx.Cast))
    converted = {load.source for load in loads if load is not None}
    copies: dict[Any, Any] = {}
    nests = []
    for read in (each for each in stage.reads if each.buffer in converted and each.buffer not in copies):
        if (kind := _type_of_copy(rewriter, stage, read)) is None:
            continue
        shape = list(map(int, read.buffer.shape))
        copy = copies[read.buffer] = rewriter.buffer(
            f"{read.buffer.name}_wide_{stage.node.name_hint}", shape, kind
        )

        def store(*place: Any, source: Any = read.buffer) -> tuple[Any, Any, Any]:
            value = tirx.BufferLoad(source, list(place))
            narrow = value.astype("bfloat16") if dtype_of(value) == _WIDE else value
            return copies[source], place, narrow.astype(str(copies[source].dtype))

        nests.append(rewriter.nest(copy.name, shape, store, once=rewriter.reads_only_weights(read.node)))

    def from_copy(node: Any) -> Any:
        load = converted_load(node)
        if load is None or load.source not in copies:
            return node
        return tirx.BufferLoad(copies[load.source], list(load.indices)).astype(_WIDE)

    def with_regions(block: Any) -> Any:
        body = mapped(block.body, (tirx.Cast, from_copy))
        loaded = buffers_read(body)
        regions = [
            tirx.BufferRegion(copies[each.source], each.region)
            for each in block.reads
            if each.source in copies
        ]
        reads = [each for each in (*block.reads, *regions) if each.source in loaded]
        return block_with(block, body, reads)

    return [*nests, mapped(own, (tvm.s_tir.SBlock, with_regions))] if nests else []


class WideOperands(Variant):
    name, exact, stacks = "wide-operands", True, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if not contains(kernel["main"].body, tirx.Cast, lambda cast: converted_load(cast) is not None):
            return
        rewriter = KernelRewriter(kernel, target)
        if not rewriter.stages:
            return
        found = {}
        for stage, own in zip(rewriter.stages, loop_nests(rewriter.schedule.mod["main"]), strict=True):
            nests = _nests(rewriter, stage, own) if stage.reduces else []
            if nests:
                found[stage] = nests
        if found:
            yield self.name, rewriter.replacing(found)
