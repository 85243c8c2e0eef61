"""Products of bytes and 4-bit weights, with instructions on bytes. AVX2's cannot saturate on such weights.

It takes the block that `graph/int8_activations.py` writes. That sums over chunks, and each chunk's term holds the
integer product of 32 bytes with four words of weights.
"""

from collections.abc import Iterator
from typing import Any

import tvm
from tvm import tirx

from featurize.dots import Dot
from tircost.ir.attributes import NIBBLE_DOT
from tircost.ir.expressions import dtype_of
from tircost.ir.walk import contains, nodes, positions_used, substituted
from tircost.space.rules.analysis.stages import Stage
from tircost.space.variants.dot_instructions import dot_for_small_quads, sum_of_small_quads
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.variant import Variant
from tircost.space.variants.vector_epilogue import VectorOutput, vectorized

_VECTORS = 2  # In a panel.
_LOW_HALVES = 0x0F0F0F0F


def _is_marked(block: Any) -> bool:
    return NIBBLE_DOT in block.annotations


def _is_step(load: Any) -> bool:
    return dtype_of(load) == "int8"


def _chunk_product(steps: Any, words: list[Any], instruction: Dot) -> Any:
    """`steps` is the load of one of the chunk's bytes, and `words` are vectors."""
    lanes, quads = instruction.lanes, []
    for at in range(2 * len(words)):
        word = words[at // 2] >> tirx.Broadcast(4, lanes) if at % 2 else words[at // 2]
        few = tirx.BufferLoad(steps.source, [*steps.indices[:-1], tirx.Ramp(4 * at, 1, 4)])
        quads.append(
            (word & tirx.Broadcast(_LOW_HALVES, lanes), tirx.Broadcast(tirx.reinterpret("int32", few), lanes))
        )
    return sum_of_small_quads(quads, instruction)


def _nests(stage: Stage, rewriter: KernelRewriter, instruction: Dot) -> dict[Stage, list[Any]]:
    *rows, column, chunk = stage.variables
    *sizes, width, chunks = (int(each.dom.extent) for each in stage.node.iter_vars)
    lanes, span, term = instruction.lanes, _VECTORS * instruction.lanes, stage.node.body.value.b
    weights = [read.node for read in stage.reads if positions_used(read.node, [column])]
    words = sorted(
        (each for each in weights if len(each.indices) == 3), key=lambda each: int(each.indices[1])
    )
    others = [each for each in weights if len(each.indices) != 3]
    panels = [width // span, chunks]
    packed_words = rewriter.buffer("nibble_words", [*panels, len(words), span], "int32")
    packed = {
        each.source: rewriter.buffer(f"nibble_{each.source.name}", [*panels, span], dtype_of(each))
        for each in others
    }
    sums = rewriter.buffer("nibble_sums", [*sizes, width // span, _VECTORS], f"float32x{lanes}", "local")
    output = VectorOutput(stage, rewriter, lanes)

    def pack_words(panel: Any, step: Any, word: Any, lane: Any) -> Any:
        value = tirx.BufferLoad(words[0].source, [step, word, panel * span + lane])
        return packed_words, [panel, step, word, lane], value

    def packing(load: Any) -> Any:
        def pack(panel: Any, step: Any, lane: Any) -> Any:
            return (
                packed[load.source],
                [panel, step, lane],
                substituted(load, {column: panel * span + lane, chunk: step}),
            )

        once = rewriter.reads_only_weights(load)
        return rewriter.nest(packed[load.source].name, [*panels, span], pack, once=once)

    def multiply(*axes: Any) -> Any:
        *place, panel, vector, step = axes
        named, ramp = (
            dict(zip([*rows, chunk], [*place, step], strict=True)),
            tirx.Ramp(vector * lanes, 1, lanes),
        )

        def leaf(value: Any) -> Any:
            if isinstance(value, tirx.Cast) and contains(value, tvm.ir.TensorLoad, _is_step):
                steps = next(filter(_is_step, nodes(value, tvm.ir.TensorLoad)))
                vectors = [tirx.BufferLoad(packed_words, [panel, step, at, ramp]) for at in range(len(words))]
                return _chunk_product(substituted(steps, named), vectors, instruction).astype(
                    f"float32x{lanes}"
                )
            if not positions_used(value, [column]):
                return tirx.Broadcast(substituted(value, named), lanes)
            is_load = isinstance(value, tvm.ir.TensorLoad)
            return tirx.BufferLoad(packed[value.source], [panel, step, ramp]) if is_load else None

        return sums, axes[:-1], vectorized(term, lanes, leaf)

    def scatter(*axes: Any) -> Any:
        *place, panel, vector = axes
        return output.store([*place, panel * span + vector * lanes], tirx.BufferLoad(sums, list(axes)))

    results, once = [*map(int, sums.shape)], rewriter.reads_only_weights(words[0])
    own = [
        rewriter.nest(packed_words.name, [*map(int, packed_words.shape)], pack_words, once=once),
        *map(packing, others),
        rewriter.nest(sums.name, [*results, chunks], multiply, summed=1),
        rewriter.nest("nibble_scatter", results, scatter),
    ]
    return output.placed(own)


class NibbleDot(Variant):
    name, exact, stacks = "nibble-quads", True, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if not contains(kernel["main"].body, tvm.s_tir.SBlock, _is_marked):
            return
        instruction = dot_for_small_quads(target)
        if instruction is None:
            return
        rewriter = KernelRewriter(kernel, target)
        found: dict[Stage, list[Any]] = {}
        for stage in (each for each in rewriter.stages if _is_marked(each.node)):
            found |= _nests(stage, rewriter, instruction)
        if found and rewriter.is_addressable:
            yield self.name, rewriter.replacing(found)
