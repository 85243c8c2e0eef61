"""Writes the fused kernel, with `mma.sync` and `ldmatrix`. Unlike wmma's, their registers have a known layout.

Of a 16x8 tile of sums, lane `4 * g + q` has columns `2 * q` and `2 * q + 1` of rows `g` and `g + 8`. Two such tiles
side by side are laid out as a left operand is, so the weights go from one product to the next in registers.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tvm import tirx
from tvm.backend.cuda import op as cuda
from tvm.script.ir_builder import tirx as T

from _tircost_base.gpus import Gpu
from tircost.ir.attributes import ASYNC_COPY
from tircost.ir.expressions import dtype_of
from tircost.ir.loops import statement
from tircost.ir.nests import compound_nest
from tircost.ir.walk import substituted
from tircost.space.knobs import ceil_div
from tircost.space.rules.gpu.device import WARP, Device
from tircost.space.rules.gpu.tiles import ROW_GAP
from tircost.space.rules.gpu.vectors import load_width
from tircost.space.variants.fused_attention.matching import Attention
from tuning_logs.tensor_cores.functions import FRAGMENT

_KEYS, _WARPS = 64, 4  # Of one step, and of a block.
_DEEPEST = 128  # Beyond this, a warp's queries and sums overflow its registers.
_SHALLOW = 64  # Up to this, they leave room for a second fragment of queries, which halves the reads of shared memory.
_MOST_SHARED_BYTES = 2 * 2 * _KEYS * (_DEEPEST + ROW_GAP)
_FEWEST_QUERIES = 8
_SHORT = 1024  # Keys. With more, a few blocks that each go through all of them should lose to three launches.
VECTOR = 8  # The elements in 16 bytes.
_HELD = 8  # The elements of a 16x16 fragment that each lane has.
_ALL_LANES = 0xFFFFFFFF
_PTX_TYPES = {"float16": "fp16", "bfloat16": "bf16"}


def extent(axis: tirx.IterVar) -> int:
    return int(axis.dom.extent)


def suits(attention: Attention, device: Device) -> bool:
    """Whether it is not too deep, has work for the card, and has keys and values in whole 16-byte vectors."""
    a = attention
    axes = [*a.batch, a.query, a.key, a.depth, a.width]
    widths = load_width(axes, -2, a.keys), load_width(axes, -1, a.values)
    blocks = math.prod(map(extent, a.batch)) * ceil_div(extent(a.query), FRAGMENT * _WARPS)
    if extent(a.key) > _SHORT and 4 * blocks < device.card.multiprocessors:
        return False
    if device.shared_bytes < _MOST_SHARED_BYTES or device.most_threads < _WARPS * WARP:
        return False
    is_shallow = max(extent(a.depth), extent(a.width)) <= _DEEPEST
    return is_shallow and widths == (VECTOR, VECTOR) and extent(a.query) >= _FEWEST_QUERIES


def warp_writer(attention: Attention, card: Gpu) -> "Writer":
    is_shallow = max(extent(attention.depth), extent(attention.width)) <= _SHALLOW
    tall_blocks = math.prod(map(extent, attention.batch)) * (
        extent(attention.query) // (2 * FRAGMENT * _WARPS)
    )
    return Writer(attention, 2 if is_shallow and tall_blocks >= 2 * card.multiprocessors else 1, _KEYS)


@contextmanager
def _unrolled(*sizes: int) -> Iterator[tuple[Any, ...]]:
    with ExitStack() as loops:
        yield tuple(loops.enter_context(T.unroll(0, size)) for size in sizes)


@contextmanager
def _only_if(condition: Any) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def _once_fetched() -> Iterator[None]:
    """Lowering puts a barrier after the wait. So all warps have also finished what came before."""
    with T.attr(0, "async_wait_queue_scope", 0), T.attr(0, "async_wait_inflight_count", 0):
        yield


def _across_quad(value: Any, lanes_apart: int) -> Any:
    return tirx.op.tvm_warp_shuffle_xor(tirx.const(_ALL_LANES, "uint32"), value, lanes_apart, WARP, WARP)


def _exp(exponent: Any) -> Any:
    """The card has an instruction for this form. Its error is far below a weight's rounding."""
    return tirx.exp2(exponent * math.log2(math.e))


class Writer:
    def __init__(self, attention: Attention, fragments: int, step_keys: int) -> None:
        """Each warp has so many fragments of queries."""
        self.attention, self.dtype = attention, dtype_of(attention.queries)
        self.fragments, self.step_keys = fragments, step_keys
        # These three count fragments.
        self.depth, self.width = (
            ceil_div(extent(each), FRAGMENT) for each in (attention.depth, attention.width)
        )
        self.span = self.step_keys // FRAGMENT
        self.buffers: list[Any] = []
        self.keys = self._tile("keys", step_keys, self.depth)
        self.values = self._tile("values", step_keys, self.width)
        self.queries = self._room_for_queries()
        self.weights = self._buffer("weights", [fragments * self.span * _HELD], self.dtype)
        self.scores = self._buffer("scores", [fragments * self.span * _HELD])
        self.sums = self._buffer("sums", [fragments * self.width * _HELD])
        # By this name, the pass that keeps NaN knows a maximum that need not: the exponential passes it on.
        self.largest = self._buffer("softmax_maxelem", [fragments * 2])
        self.scale = self._buffer("scale", [fragments * 2])
        self.total = self._buffer("total", [fragments * 2])

    def _buffer(self, name: str, shape: list[int], dtype: str = "float32", scope: str = "local") -> Any:
        self.buffers.append(tirx.decl_buffer(shape, dtype, name, scope=scope))
        return self.buffers[-1]

    def _tile(self, name: str, rows: int, fragments: int) -> Any:
        """Shared memory for rows that are so many fragments long."""
        return self._buffer(name, [rows, fragments * FRAGMENT + ROW_GAP], self.dtype, "shared")

    def _room_for_queries(self) -> Any:
        return self._buffer("queries", [self.fragments * self.depth * _HELD], self.dtype)

    def _place(self, row: Any, vector: Any, element: Any) -> list[Any]:
        """Of an element in such a tile."""
        return [row, vector * VECTOR + element]

    def nest(self) -> tirx.Stmt:
        """A compound block for each head and tile of queries."""
        tiles = ceil_div(extent(self.attention.query), self.fragments * FRAGMENT * _WARPS)
        return compound_nest(
            "attention", [*map(extent, self.attention.batch), tiles], self._steps, self.buffers
        )

    def _steps(self, *place: Any) -> list[tirx.Stmt]:
        *batch, self.tile = place
        self.batch = {axis.var: value for axis, value in zip(self.attention.batch, batch, strict=True)}
        return [statement(self._block).body]

    def _block(self) -> None:
        a, count = self.attention, ceil_div(extent(self.attention.key), self.step_keys)
        with (
            T.thread_binding(0, _WARPS, "threadIdx.y") as self.warp,
            T.thread_binding(0, WARP, "threadIdx.x") as self.lane,
        ):
            self._fetch(self.keys, a.keys, a.key, a.depth, 0)
            self._load_queries()
            self._start()
            with T.serial(0, count, annotations={ASYNC_COPY: 1}) as step:
                with _once_fetched():
                    self._fetch(self.values, a.values, a.key, a.width, step)
                self._multiply_keys()
                self._weigh(step)
                with _once_fetched():
                    with _only_if(step + 1 < count):
                        self._fetch(self.keys, a.keys, a.key, a.depth, step + 1)
                    self._multiply(self.weights, self.span, self.values, True, self.sums, self.width)
            self._finish()

    def _at(self, expression: Any, places: dict[Any, Any]) -> Any:
        return substituted(expression, self.batch | places)

    def _row(self, fragment: Any, held: Any) -> Any:
        """The query of one of the elements that this lane holds."""
        first = ((self.tile * _WARPS + self.warp) * self.fragments + fragment) * FRAGMENT
        return first + self.lane // 4 + held // 2 % 2 * 8

    def _column(self, fragment: Any, held: Any) -> Any:
        return fragment * FRAGMENT + held // 4 * 8 + self.lane % 4 * 2 + held % 2

    def _padded(self, load: Any, *places: tuple[tirx.IterVar, Any]) -> Any:
        is_inside = tirx.all(*(index < extent(axis) for axis, index in places))
        element = self._at(load, {axis.var: index for axis, index in places})
        return tirx.if_then_else(is_inside, element, tirx.const(0, self.dtype))

    def _fetch(self, tile: Any, load: Any, along: tirx.IterVar, across: tirx.IterVar, step: Any) -> None:
        rows, vectors, threads = int(tile.shape[-2]), ceil_div(extent(across), FRAGMENT) * 2, _WARPS * WARP
        with (
            T.attr(0, "async_commit_queue_scope", 0),
            T.attr(0, "async_scope", 1),
            T.unroll(0, rows * vectors // threads) as turn,
            T.vectorized(0, VECTOR) as element,
        ):
            place = turn * threads + self.warp * WARP + self.lane
            row, vector = place // vectors, place % vectors
            value = self._padded(load, (along, step * rows + row), (across, vector * VECTOR + element))
            T.buffer_store(tile, value, self._place(row, vector, element))

    def _fill(self, buffer: Any, value: Any) -> None:
        with T.unroll(0, buffer.shape[0]) as at:
            T.buffer_store(buffer, value, [at])

    def _load_queries(self) -> None:
        a = self.attention
        with _unrolled(self.fragments, self.depth, _HELD) as (i, j, held):
            query = self._padded(a.queries, (a.query, self._row(i, held)), (a.depth, self._column(j, held)))
            T.buffer_store(self.queries, query, [(i * self.depth + j) * _HELD + held])

    def _start(self) -> None:
        self._fill(self.largest, tirx.min_value("float32"))
        self._fill(self.total, tirx.const(0, "float32"))
        self._fill(self.sums, tirx.const(0, "float32"))

    def _multiply_keys(self) -> None:
        self._fill(self.scores, tirx.const(0, "float32"))
        self._multiply(self.queries, self.depth, self.keys, False, self.scores, self.span)

    def _multiply(
        self, left: Any, depth: int, tile: Any, is_depth_first: bool, sums: Any, columns: int
    ) -> None:
        """Add to `sums` the product of registers and a tile in shared memory. The sizes count fragments."""
        right, pitch = self._buffer(f"{tile.name}_fragment", [_HELD], self.dtype), int(tile.shape[1])
        kind, lane = _PTX_TYPES[self.dtype], self.lane
        with _unrolled(depth, columns) as (k, j):
            # Each lane names one row of four 8x8 matrices: both halves of the depth, for each half of the columns.
            along_depth, along_columns = k * FRAGMENT + lane // 8 % 2 * 8, j * FRAGMENT + lane // 16 * 8
            row, column = (along_depth, along_columns) if is_depth_first else (along_columns, along_depth)
            address = (row + lane % 8) * pitch + column
            T.evaluate(
                cuda.ptx_legacy_ldmatrix(
                    self.dtype, is_depth_first, 4, ".b16", right.data, 0, tile.access_ptr("r"), address
                )
            )
            with _unrolled(self.fragments, 2) as (i, half):
                operands = left.data, (i * depth + k) * _HELD, right.data, half * 4
                result = sums.data, (i * columns + j) * _HELD + half * 4
                T.evaluate(
                    cuda.ptx_legacy_mma(
                        "m16n8k16", "row", "col", kind, kind, "fp32", *operands, *result, False
                    )
                )

    def _over_quad(self, buffer: Any, combine: Any) -> None:
        """Combine the values of the four lanes that share each query."""
        for lanes_apart in (1, 2):
            with T.unroll(0, buffer.shape[0]) as at:
                other = T.bind(_across_quad(buffer[at], lanes_apart))
                T.buffer_store(buffer, combine(buffer[at], other), [at])

    @contextmanager
    def _each_held(self, columns: int) -> Iterator[tuple[Any, Any, Any, Any]]:
        """For each element that a lane holds: its place, its row's place, its query, and its column."""
        with _unrolled(self.fragments, columns, _HELD) as (i, j, held):
            yield (
                (i * columns + j) * _HELD + held,
                i * 2 + held // 2 % 2,
                self._row(i, held),
                self._column(j, held),
            )

    def _weigh(self, step: Any) -> None:
        """From one step's products to its weights, which are not yet divided by their total."""
        a, scores, largest, scale, total = self.attention, self.scores, self.largest, self.scale, self.total
        with T.unroll(0, scale.shape[0]) as row:
            T.buffer_store(scale, largest[row], [row])
        with self._each_held(self.span) as (at, row, query, column):
            key, last = step * self.step_keys + column, extent(a.query) - 1
            score = self._at(
                a.score, {a.product: scores[at], a.query.var: tirx.min(query, last), a.key.var: key}
            )
            T.buffer_store(
                scores, tirx.if_then_else(key < extent(a.key), score, tirx.const(-math.inf, "float32")), [at]
            )
            T.buffer_store(largest, tirx.max(largest[row], scores[at]), [row])
        self._over_quad(largest, tirx.max)
        with T.unroll(0, scale.shape[0]) as row:
            T.buffer_store(scale, _exp(scale[row] - largest[row]), [row])
            T.buffer_store(total, total[row] * scale[row], [row])
        with self._each_held(self.span) as (at, row, _, _):
            T.buffer_store(scores, _exp(scores[at] - largest[row]), [at])
            T.buffer_store(total, total[row] + scores[at], [row])
            T.buffer_store(self.weights, scores[at].astype(self.dtype), [at])
        with self._each_held(self.width) as (at, row, _, _):
            T.buffer_store(self.sums, self.sums[at] * scale[row], [at])

    def _finish(self) -> None:
        a = self.attention
        self._over_quad(self.total, tirx.Add)
        with T.unroll(0, self.scale.shape[0]) as row:
            T.buffer_store(self.scale, 1 / self.total[row], [row])
        with self._each_held(self.width) as (at, row, query, column):
            places = {a.mixed: self.sums[at] * self.scale[row], a.query.var: query, a.width.var: column}
            with _only_if(tirx.all(query < extent(a.query), column < extent(a.width))):
                T.add_to_parent(self._at(a.store, places))
