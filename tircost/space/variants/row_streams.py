"""A matrix by a few vectors reads rows from all over the matrix at once.

Such a product waits for memory, and a core's prefetchers run ahead of each stream only so far. A few long streams
keep more lines on their way than one. Neighbouring rows are the worst of all, since each of their streams ends after
a row.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from featurize.machines import machine
from tircost.ir.attributes import STREAM_AXIS
from tircost.ir.expressions import constant_or, dtype_of, summand
from tircost.ir.walk import contains, mapped
from tircost.space.rules.analysis.stages import Access, Stage
from tircost.space.rules.cpu.register_tiles import STREAMED_BYTES
from tircost.space.rules.cpu.rfactor import MOST_ROWS
from tircost.space.rules.cpu.tiled_loops import STREAMED_TERMS
from tircost.space.variants.rewriting import KernelRewriter
from tircost.space.variants.variant import Variant

_STREAMS = 4
_MOST_VECTORS = MOST_ROWS // 2
_LEAST_LENGTH = 128  # Of a row. With fewer terms, folding its lanes takes longer than reading it.


class _Product(NamedTuple):
    """`result` and `term` are the matrix's axes. `few` has that of the vectors, if there are several."""

    stage: Stage
    matrix: Access
    result: int
    term: int
    few: list[int]

    @property
    def few_extents(self) -> list[int]:
        return [self.stage.extents[at] for at in self.few]

    def at(self, expression: Any, result: Any, few: Any, term: Any = 0) -> Any:
        places = dict(zip([self.result, self.term, *self.few], [result, term, *few], strict=True))
        return self.stage.at(expression, {axis: tirx.convert(each) for axis, each in places.items()})

    def place(self, result: Any, few: Any) -> list[Any]:
        return [self.at(each, result, few) for each in self.stage.write.node.indices]


def _may_be_a_product(block: Any) -> bool:
    extents = [constant_or(each.dom.extent, 1) for each in block.iter_vars]
    return block.init is not None and prod(sorted(extents)[:-2]) <= _MOST_VECTORS


def _product(stage: Stage) -> _Product | None:
    if not (stage.reduces and len(stage.summed) == 1 and len(stage.reads) == 2) or stage.guarded_axes:
        return None
    start = getattr(stage.node.init, "value", None)
    if not (isinstance(start, tirx.FloatImm) and start.value == 0) or summand(stage.node.body) is None:
        return None
    vectors, matrix = sorted(stage.reads, key=lambda read: read.size)
    results = [at for at in stage.spatial if matrix.strides[at] != 0]
    few, (term,) = [at for at in stage.spatial if at not in results], stage.summed
    if len(results) != 1 or len(few) > 1 or vectors.strides[results[0]] != 0:
        return None
    found = _Product(stage, matrix, results[0], term, few)
    is_whole = None not in matrix.strides and matrix.size == stage.extents[found.result] * stage.extents[term]
    is_large = matrix.size * matrix.width >= STREAMED_BYTES and stage.extents[found.result] >= _STREAMS**2
    is_thin = prod(found.few_extents) <= _MOST_VECTORS and stage.extents[term] >= _LEAST_LENGTH
    return found if is_whole and is_large and is_thin else None


def _transposed(rewriter: KernelRewriter, product: _Product) -> tuple[tirx.Stmt, Any]:
    """The nest that gives a weight a row for each result, and the term of the sum that reads it."""
    stage, matrix, axes = product.stage, product.matrix, (product.result, product.term)
    shape = [stage.extents[at] for at in axes]
    by_results = rewriter.buffer(f"{stage.node.name_hint}_rows", shape, dtype_of(matrix.node))
    load = tirx.BufferLoad(by_results, [stage.axis_variables[at] for at in axes])

    def transpose(result: Any, term: Any) -> Any:
        return by_results, [result, term], product.at(matrix.node, result, [], term)

    def from_rows(each: Any) -> Any:
        return load if each.source.same_as(matrix.buffer) else each

    term = mapped(summand(stage.node.body), (tvm.ir.TensorLoad, from_rows))
    return rewriter.nest(by_results.name, shape, transpose, once=True), term


def _by_results(rewriter: KernelRewriter, product: _Product) -> list[tirx.Stmt]:
    """If the rows do not divide evenly, each stream runs on into the next for the few that are left."""
    stage, few, name = product.stage, product.few_extents, product.stage.node.name_hint
    rows, streams = stage.extents[product.result], min(_STREAMS, MOST_ROWS // prod(few))
    apart = rows // streams
    length = rows - (streams - 1) * apart
    sums = rewriter.buffer(f"{name}_streams", [*few, streams, length], str(stage.write.buffer.dtype))
    nests, term = list[tirx.Stmt](), summand(stage.node.body)
    if product.matrix.strides[product.term] != 1:
        *nests, term = _transposed(rewriter, product)

    def multiply(at: Any, stream: Any, *others: Any) -> Any:
        *vector, step = others
        return sums, [*vector, stream, at], product.at(term, stream * apart + at, vector, step)

    def gather(*axes: Any) -> Any:
        *vector, at = axes
        stream = at // apart if length == apart else tirx.min(at // apart, streams - 1)
        within = at % apart if length == apart else at - stream * apart
        return stage.write.buffer, product.place(at, vector), tirx.BufferLoad(sums, [*vector, stream, within])

    extents = [length, streams, *few, stage.extents[product.term]]
    return [
        *nests,
        rewriter.nest(sums.name, extents, multiply, summed=1, annotations={STREAM_AXIS: 1}),
        rewriter.nest(f"{name}_in_order", [*few, rows], gather),
    ]


def _by_terms(rewriter: KernelRewriter, product: _Product) -> list[tirx.Stmt]:
    """For a matrix that has a row for each term. The sum takes its terms in another order."""
    stage = product.stage
    apart = stage.extents[product.term] // STREAMED_TERMS

    def multiply(*axes: Any) -> Any:
        *vector, at, step, stream = axes
        term = product.at(summand(stage.node.body), at, vector, stream * apart + step)
        return stage.write.buffer, product.place(at, vector), term

    extents = [*product.few_extents, stage.extents[product.result], apart, STREAMED_TERMS]
    marks = {STREAM_AXIS: len(extents) - 1}
    return [rewriter.nest(stage.node.name_hint, extents, multiply, summed=2, annotations=marks)]


def _nests(rewriter: KernelRewriter, product: _Product, target: tvm.target.Target) -> list[tirx.Stmt]:
    extents = product.stage.extents
    if rewriter.reads_only_weights(product.matrix.node):  # Packed, it would be one long stream.
        return (
            _by_results(rewriter, product) if machine(target).gains_from_streams and not product.few else []
        )
    if product.matrix.strides[product.term] == 1:
        return _by_results(rewriter, product)
    is_even = extents[product.term] % STREAMED_TERMS == 0
    return _by_terms(rewriter, product) if is_even and extents[product.result] >= _LEAST_LENGTH else []


class RowStreams(Variant):
    name, exact, serves_ranges, unseen_gain = "row-streams", True, False, 1.3

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        if not contains(kernel["main"].body, tvm.s_tir.SBlock, _may_be_a_product):
            return
        rewriter = KernelRewriter(kernel, target)
        products = filter(None, map(_product, rewriter.stages))
        found = {each.stage: nests for each in products if (nests := _nests(rewriter, each, target))}
        if found and rewriter.is_addressable:
            yield self.name, rewriter.replacing(found)
