"""ONNX's recurrent layers. A sequence of a fixed length is unrolled, and others are a loop in one kernel.

Every unrolled step calls the same kernels, so a long sequence adds none to tune.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tircost.frontends.operators import activations, arithmetic, graph, recurrence
from tircost.frontends.operators.graph import Size, Unsupported
from tircost.frontends.operators.indexing import at_most, take
from tircost.frontends.operators.linear import product, transposed
from tircost.frontends.operators.quantization import dynamic_matmul
from tircost.frontends.operators.recurrence import Step
from tircost.frontends.operators.shapes import concatenate, cut, pad, select, stack
from tircost.frontends.operators.table import operator
from tircost.frontends.operators.tensor import Tensor, constant, vector, where

MOST_STEPS = 1024
_JOINED_AT_ONCE = 8  # A concatenation tests each of its parts for each element.
Activation = Callable[[Any], Any]
# From a direction's activations and a step to the new states, of which the first is the output.
Cell = Callable[[Sequence[Activation], Step], list[Any]]


def _most_steps(count: Size) -> int:
    most = int(graph.current().analyzer.const_int_bound(graph.expression(count)).max_value)
    if most > MOST_STEPS:
        raise Unsupported(f"it may take more than the {MOST_STEPS} steps that are unrolled")
    return most


def steps_of(x: Tensor, axis: int) -> list[Tensor]:
    """Picked by an index, since slices at different places would be different kernels."""
    count = _most_steps(*graph.static([x.shape[axis]]))
    shape = [size for each, size in enumerate(x.shape) if each != x.axis(axis)]
    return [take(x, constant([at], "int64"), axis).reshape(shape) for at in range(count)]


def stacked(steps: Sequence[Tensor], axis: int) -> Tensor:
    parts = [each.reshape([1, *each.shape]) for each in steps]
    while len(parts) > 1:
        starts = range(0, len(parts), _JOINED_AT_ONCE)
        parts = [concatenate(parts[at : at + _JOINED_AT_ONCE], 0) for at in starts]
    return parts[0].moveaxis(0, axis)


def _parts(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [cut(x, -1, at * size, (at + 1) * size) for at in range(count)]


@dataclass
class _Activation:
    name: str
    settings: dict[str, float]

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return activations.by_name(self.name, **self.settings)(x)
        return recurrence.ACTIVATIONS[self.name](x, **self.settings)


def _named_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[_Activation]:
    """Each takes the next value of the settings that it has."""
    left, found = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        settings = {each: left[each].pop(0) for each in activations.settings_of(name) if left.get(each)}
        found.append(_Activation(name.lower(), settings))
    return found


class _Weights(NamedTuple):
    """Of one direction. The matrices have a column for each gate and hidden unit."""

    of_input: Tensor
    of_state: Tensor
    bias: Tensor | None
    settings: Sequence[Tensor] = ()
    quantization: Sequence[Sequence[Tensor]] = ()  # The scale and the zero point of each matrix.

    def product(self, x: Tensor, matrix: Tensor, which: int) -> Tensor:
        return (
            dynamic_matmul(x, matrix, *self.quantization[which]) if self.quantization else product(x, matrix)
        )

    def given(self, x: Tensor) -> Tensor:
        products = self.product(x, self.of_input, 0)
        return products if self.bias is None else products + self.bias


class _UnrolledStep(NamedTuple):
    given: Sequence[Tensor]
    states: Sequence[Tensor]
    settings: Sequence[Tensor]
    recalled: Callable[[Tensor, range], Sequence[Tensor]]

    def kept(self, value: Tensor) -> Tensor:
        return value


class _Layer:
    """What the three kinds share: directions, layouts, lengths and activations."""

    def __init__(
        self,
        x: Tensor,
        lengths: Tensor | None,
        usual: Sequence[str],
        *,
        hidden_size: int = 0,
        direction: str = "forward",
        layout: int = 0,
        activations: Sequence[bytes] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        clip: float | None = None,
    ) -> None:
        self._x, self._batch_first, self._clip = x.moveaxis(1, 0) if layout else x, bool(layout), clip
        count = self._x.shape[0]
        if lengths is not None:
            self._lengths: Tensor | None = at_most(lengths, count)
        else:
            self._lengths = None if graph.is_static(count) else vector([count])
        self._backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
        names = [each.decode() for each in activations] or list(usual) * len(self._backward)
        self._activations = _named_activations(names, activation_alpha, activation_beta)
        self._count = len(usual)

    def clipped(self, step: Step, x: Any) -> Any:
        """It is kept, or the activation of it would be too large an expression for vector math."""
        if self._clip is None:
            return x
        clip = arithmetic.clip if isinstance(x, Tensor) else recurrence.clipped
        return step.kept(clip(x, -self._clip, self._clip))

    def _is_a_loop(self, weights: _Weights) -> bool:
        count = self._x.shape[0]
        has_elements = all(each.name in recurrence.ACTIVATIONS for each in self._activations)
        is_possible = has_elements and self._x.dtype == "float32" and not weights.quantization
        return is_possible and not (graph.is_static(count) and count <= MOST_STEPS)

    def run(
        self, cell: Cell, weights_of: Callable[[int], _Weights], initial: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Each step's output, and then each last state.

        Beyond a sequence's length its states stay as they are, and its output is zero.
        """
        along, results = int(self._batch_first), []
        for direction, is_backward in enumerate(self._backward):
            weights, own = weights_of(direction), self._activations[direction * self._count :][: self._count]
            zeros = self._x.like(0).broadcast_to([self._x.shape[1], weights.of_state.shape[0]])
            states = [zeros if each is None else select(each, along, direction) for each in initial]
            steps = self._looped if self._is_a_loop(weights) else self._unrolled
            outputs, states = steps(partial(cell, own), weights, states, is_backward)
            if self._lengths is not None:
                states = [where(self._lengths.reshape([-1, 1]) > 0, each, 0) for each in states]
            results.append([outputs, *states])
        sequences, *lasts = zip(*results, strict=True)
        sequence = stack(sequences, 1)
        return [
            sequence.moveaxis(2, 0) if self._batch_first else sequence,
            *(stack(each, along) for each in lasts),
        ]

    def _looped(
        self, cell: recurrence.Cell, weights: _Weights, states: list[Tensor], is_backward: bool
    ) -> tuple[Tensor, list[Tensor]]:
        (count, batch, _), size = self._x.shape, weights.of_state.shape[0]

        def widened(x: Tensor) -> Tensor:
            return recurrence.in_whole_panels(x.reshape([*x.shape[:-1], -1, size])).reshape(
                [*x.shape[:-1], -1]
            )

        bias = None if weights.bias is None else widened(weights.bias)
        outputs, lasts = recurrence.looped(
            cell,
            weights._replace(of_input=widened(weights.of_input), bias=bias).given(self._x),
            weights.of_state.reshape([size, -1, size]),
            stack(weights.settings or [self._x.like(0).broadcast_to([size])], 0),
            stack(states, 0),
            (vector([count]) if self._lengths is None else self._lengths).broadcast_to([batch]),
            is_backward,
        )
        return outputs, [select(lasts, 0, at) for at in range(len(states))]

    def _unrolled(
        self, cell: recurrence.Cell, weights: _Weights, states: list[Tensor], is_backward: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """A length that varies is padded to its most."""
        count, size = self._x.shape[0], weights.of_state.shape[0]
        x = pad(self._x, [(0, graph.simplified(_most_steps(count) - count)), (0, 0), (0, 0)])
        steps = steps_of(weights.given(x), 0)
        matrix_of = cache(lambda gates: cut(weights.of_state, 1, gates.start * size, gates.stop * size))

        def recalled(value: Tensor, gates: range) -> list[Tensor]:
            return _parts(weights.product(value, matrix_of(gates), 1), len(gates))

        outputs, order = {}, range(len(steps))
        for at in reversed(order) if is_backward else order:
            given = _parts(steps[at], steps[at].shape[-1] // size)
            new = cell(_UnrolledStep(given, states, weights.settings, recalled))
            outputs[at] = new[0]
            if self._lengths is not None:
                is_inside = self._lengths.reshape([-1, 1]) > constant(
                    np.full((1, 1), at), self._lengths.dtype
                )
                outputs[at] = where(is_inside, new[0], 0)
                new = [where(is_inside, *pair) for pair in zip(new, states, strict=True)]
            states = new
        return cut(stacked([outputs[at] for at in order], 0), 0, 0, count), states


def _matrices(weights: Tensor, recurrent: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    return transposed(select(weights, 0, direction)), transposed(select(recurrent, 0, direction))


def _summed_bias(biases: Tensor | None, direction: int) -> Tensor | None:
    """ONNX has one for the input and one for the state."""
    return None if biases is None else arithmetic.total(*_parts(select(biases, 0, direction), 2))


@operator("RNN")
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Any = None,
    lengths: Any = None,
    first: Any = None,
    **options: Any,
) -> list[Tensor]:
    layer = _Layer(x, lengths, ["tanh"], **options)

    def cell(activations: Sequence[Activation], step: Step) -> list[Any]:
        return [
            activations[0](layer.clipped(step, step.recalled(step.states[0], range(1))[0] + step.given[0]))
        ]

    return layer.run(
        cell, lambda at: _Weights(*_matrices(weights, recurrent, at), _summed_bias(biases, at)), [first]
    )


@operator("GRU")
def gru(
    x: Tensor,
    weights: Tensor,
    recurrent: Tensor,
    biases: Any = None,
    lengths: Any = None,
    first: Any = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Tensor]:
    layer = _Layer(x, lengths, ["sigmoid", "tanh"], **options)
    biases = (
        x.like(0).broadcast_to([recurrent.shape[0], 6 * recurrent.shape[2]]) if biases is None else biases
    )

    def weights_of(direction: int) -> _Weights:
        of_input, of_state = _parts(select(biases, 0, direction), 2)
        return _Weights(*_matrices(weights, recurrent, direction), of_input, _parts(of_state, 3))

    def cell(activations: Sequence[Activation], step: Step) -> list[Any]:
        (gate, activation), (state,), shifts = activations, step.states, step.settings
        products = step.recalled(state, range(3 if linear_before_reset else 2))
        update, reset = (
            gate(layer.clipped(step, products[at] + shifts[at] + step.given[at])) for at in (0, 1)
        )
        if linear_before_reset:
            recalled = reset * (products[2] + shifts[2])
        else:
            recalled = step.recalled(reset * state, range(2, 3))[0] + shifts[2]
        return [(1 - update) * activation(layer.clipped(step, recalled + step.given[2])) + update * state]

    return layer.run(cell, weights_of, [first])


def _lstm(
    x: Tensor,
    matrices_of: Callable[[int], _Weights],
    biases: Any = None,
    lengths: Any = None,
    first: Any = None,
    first_memory: Any = None,
    peepholes: Any = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Tensor]:
    layer = _Layer(x, lengths, ["sigmoid", "tanh", "tanh"], **options)

    def weights_of(direction: int) -> _Weights:
        settings = () if peepholes is None else _parts(select(peepholes, 0, direction), 3)
        return matrices_of(direction)._replace(bias=_summed_bias(biases, direction), settings=settings)

    def cell(activations: Sequence[Activation], step: Step) -> list[Any]:
        (gate, activation, last), (state, memory) = activations, step.states
        sums = [a + b for a, b in zip(step.recalled(state, range(4)), step.given, strict=True)]

        def opened(at: int, memory: Any) -> Any:
            return gate(
                layer.clipped(step, sums[at] if peepholes is None else sums[at] + step.settings[at] * memory)
            )

        entering = opened(0, memory)
        kept = 1 - entering if input_forget else opened(2, memory)
        memory = step.kept(kept * memory + entering * activation(layer.clipped(step, sums[3])))
        return [opened(1, memory) * last(memory), memory]

    return layer.run(cell, weights_of, [first, first_memory])


@operator("LSTM")
def lstm(x: Tensor, weights: Tensor, recurrent: Tensor, *others: Any, **options: Any) -> list[Tensor]:
    return _lstm(x, lambda at: _Weights(*_matrices(weights, recurrent, at), None), *others, **options)


@operator("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(
    x: Tensor, weights: Tensor, recurrent: Tensor, *others: Any, **options: Any
) -> list[Tensor]:
    """The whole input is quantized at once, and the state in each step."""
    if others[1] is not None:  # What lies beyond them would enter the range of the steps.
        raise Unsupported("its sequences have lengths of their own")

    def matrices_of(direction: int) -> _Weights:
        of_input, of_state, *scales = (
            select(each, 0, direction) for each in (weights, recurrent, *others[5:])
        )
        return _Weights(of_input, of_state, None, quantization=(scales[:2], scales[2:]))

    return _lstm(x, matrices_of, *others[:5], **options)
