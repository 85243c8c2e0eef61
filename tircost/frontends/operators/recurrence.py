"""The steps of a recurrent layer as one kernel with a loop, for a sequence that is long or whose length varies.

The kernel comes with its schedule. The recurrent weights lie in panels of columns, and a tile of sums stays in
registers while a panel is read. The hidden size is padded to whole panels.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from tvm import te, tirx
from tvm.script.ir_builder import tirx as T

from tircost.frontends.operators import graph
from tircost.frontends.operators.shapes import cut, pad
from tircost.frontends.operators.tensor import Tensor, emit_several
from tircost.ir.attributes import HOST_ONLY, IS_SCHEDULED, OP_PATTERN, OPAQUE, VECTOR_MATH
from tircost.ir.loops import each_position, int64, kernel, store
from tircost.ir.walk import substituted

_PANEL, _ROWS = 32, 3  # Of a tile, which takes 12 of AVX2's 16 registers.
_LEAST_SHARED_WEIGHTS = 2**17  # With fewer, threads take longer to start than a step does.
_ATTRIBUTES = {HOST_ONLY: "LSTM, GRU or RNN", IS_SCHEDULED: True, OP_PATTERN: OPAQUE, VECTOR_MATH: True}


class Step(Protocol):
    """What a cell computes with. Its values are whole tensors if steps are unrolled, and single elements in a loop."""

    @property
    def given(self) -> Sequence[Any]:
        """Each gate's product of the input, with its bias."""

    @property
    def states(self) -> Sequence[Any]: ...

    @property
    def settings(self) -> Sequence[Any]:
        """Further weights, with one for each hidden unit."""

    def kept(self, value: Any) -> Any:
        """The value, computed once for all of its uses."""

    def recalled(self, value: Any, gates: range) -> Sequence[Any]:
        """The products of a value with these gates' recurrent weights."""


Cell = Callable[[Step], list[Any]]  # It gives the new states, of which the first is the output.


def clipped(x: Any, low: float, high: float) -> Any:
    """A NaN stays."""
    ends = [tirx.const(each, "float32") for each in (low, high)]
    return tirx.Select(x < ends[0], ends[0], tirx.Select(ends[1] < x, ends[1], x))


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "sigmoid": tirx.sigmoid,
    "tanh": tirx.tanh,
    "relu": lambda x: tirx.Select(x < 0, tirx.const(0, "float32"), x),
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: clipped(x * alpha + beta, 0, 1),
}


def in_whole_panels(x: Tensor) -> Tensor:
    """Its last axis has the hidden units."""
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % _PANEL)])


def _each_lane() -> Any:
    return T.vectorized(int64(0), int64(_PANEL))


class _Step:
    """Its values are expressions of a row and a hidden unit. It writes the loops of one step."""

    def __init__(self, at: Any, given: Any, panels: Any, settings: Any, states: Any) -> None:
        self._panels, (count, self._batch, self._size) = panels, states.shape
        self._place = row, unit = tirx.Var("row", "int64"), tirx.Var("unit", "int64")
        self.given = [given[at, row, gate * self._size + unit] for gate in range(int(panels.shape[0]))]
        self.states = [states[each, row, unit] for each in range(int(count))]
        self.settings = [settings[each, unit] for each in range(int(settings.shape[0]))]

    @contextmanager
    def each_unit(self) -> Iterator[tuple[Any, Any, Callable[[Any], Any]]]:
        """A row, a unit, and a function that gives a value there."""
        with each_position([self._batch, self._size // _PANEL]) as (row, panel), _each_lane() as lane:
            place = dict(zip(self._place, (row, panel * _PANEL + lane), strict=True))
            yield row, panel * _PANEL + lane, lambda value: substituted(value, place)

    def computed(self, value: Any) -> Any:
        """A buffer that holds it."""
        buffer = T.alloc_buffer((self._batch, self._size), "float32")
        with self.each_unit() as (row, unit, there):
            store(buffer, [row, unit], there(value))
        return buffer

    def kept(self, value: Any) -> Any:
        return self.computed(value)[self._place]

    def _tile(self, operand: Any, products: Any, gate: Any, panel: Any, rows: Sequence[Any]) -> None:
        sums = T.alloc_buffer((len(rows), _PANEL), "float32", scope="local")
        for at in range(len(rows)):
            with _each_lane() as lane:
                store(sums, [at, lane], tirx.const(0, "float32"))
        with each_position([self._panels.shape[2]]) as (unit,):
            for at, row in enumerate(rows):
                with _each_lane() as lane:
                    term = operand[row, unit] * self._panels[gate, panel, unit, lane]
                    store(sums, [at, lane], sums[at, lane] + term)
        for at, row in enumerate(rows):
            with _each_lane() as lane:
                store(products, [gate, row, panel * _PANEL + lane], sums[at, lane])

    def recalled(self, value: Any, gates: range) -> list[Any]:
        operand, count = self.computed(value), int(self._panels.shape[1])
        products = T.alloc_buffer((gates.stop, self._batch, self._size), "float32")
        is_shared = len(gates) * int(self._size) ** 2 >= _LEAST_SHARED_WEIGHTS
        with (T.parallel if is_shared else T.serial)(int64(0), int64(len(gates) * count)) as at:
            place, whole = (gates.start + at // count, at % count), self._batch // _ROWS
            with each_position([whole]) as (tile,):
                self._tile(operand, products, *place, [tile * _ROWS + row for row in range(_ROWS)])
            with each_position([self._batch % _ROWS]) as (row,):
                self._tile(operand, products, *place, [whole * _ROWS + row])
        return [products[(gate, *self._place)] for gate in gates]


def _loop(cell: Cell, is_backward: bool, *operands: te.Tensor) -> list[te.Tensor]:
    steps, first = operands[0].shape[0], operands[3]

    def write(
        given: Any, panels: Any, settings: Any, first: Any, lengths: Any, outputs: Any, states: Any
    ) -> None:
        with each_position(states.shape) as position:
            store(states, position, first[position])
        with each_position([given.shape[0]]) as (turn,):
            at = given.shape[0] - 1 - turn if is_backward else turn
            step = _Step(at, given, panels, settings, states)
            new = list(map(step.computed, cell(step)))
            with step.each_unit() as (row, unit, _):
                is_inside = at < lengths[row]
                store(outputs, [at, row, unit], tirx.Select(is_inside, new[0][row, unit], 0.0))
                for state, each in enumerate(new):
                    place = state, row, unit
                    store(states, place, tirx.Select(is_inside, each[row, unit], states[place]))

    results = [((steps, *first.shape[1:]), "float32"), (first.shape, "float32")]
    return kernel("recurrence", operands, results, write)


def looped(
    cell: Cell,
    given: Tensor,
    recurrent: Tensor,
    settings: Tensor,
    states: Tensor,
    lengths: Tensor,
    is_backward: bool,
) -> list[Tensor]:
    """Each step's output, and the last states, which lie along their first axis.

    `given` is by step, row and gate, each `in_whole_panels`. `recurrent` is by the state's unit, gate and unit.
    """
    size, gates, _ = recurrent.shape
    panels = in_whole_panels(recurrent).reshape([size, gates, -1, _PANEL]).moveaxis(0, 2)
    operands = given, panels, in_whole_panels(settings), in_whole_panels(states), lengths
    call = graph.current().builder.call_te(
        lambda *tensors: _loop(cell, is_backward, *tensors),
        *(each.expr for each in operands),
        primfunc_name_hint="recurrence",
        primfunc_attrs=_ATTRIBUTES,
    )
    return [cut(each, -1, 0, size) for each in emit_several(call)]
