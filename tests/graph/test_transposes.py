"""Transposes move past the operators that work in any layout."""

from random import Random

import numpy as np
import pytest
import tvm
from tvm import relax

from tircost.graph.transposes import moved_elements, with_fewer_transposes
from tircost.ir.dataflow import bindings_of, is_constant_tensor, shape_of
from tircost.ir.expressions import operator_name

op = relax.op


def module_of(shape, build):
    x, builder = relax.Var("x", relax.TensorType(shape, "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(relax.Tuple(build(builder.emit, x)))
        builder.emit_func_output(result)
    return builder.get()


def sliced(call, x, axes, starts, ends, steps):
    return np.take(x, range(starts[0], ends[0], steps[0]), axes[0])


IN_NUMPY = {
    "permute_dims": lambda call, x: x.transpose(list(map(int, call.attrs.axes))),
    "reshape": lambda call, x, _: x.reshape(shape_of(call)),
    "subtract": lambda call, a, b: a - b,
    "negative": lambda call, x: -x,
    "concat": lambda call, parts: np.concatenate(parts, call.attrs.axis),
    "repeat": lambda call, x: x.repeat(call.attrs.repeats, call.attrs.axis),
    "take": lambda call, x, places: x.take(places, call.attrs.axis),
    "strided_slice": sliced,
    "cumsum": lambda call, x: x.cumsum(call.attrs.axis),
}


def evaluated(mod, x):
    values = {mod["main"].params[0]: x}

    def value_of(node):
        if isinstance(node, relax.Call):
            return IN_NUMPY[operator_name(node).removeprefix("relax.")](node, *map(value_of, node.args))
        if isinstance(node, relax.Tuple):
            return list(map(value_of, node.fields))
        if isinstance(node, tvm.ir.Var):
            return values[node]
        return node.value.numpy() if is_constant_tensor(node) else getattr(node, "value", None)

    for binding in bindings_of(mod["main"]):
        values[binding.var] = value_of(binding.value)
    return value_of(mod["main"].body.body)


def regrouped(shape, rng):
    sizes = [1]
    for size in shape:
        for part in (2, size // 2) if size % 2 == 0 else (size,):
            sizes = (
                [*sizes, part] if rng.random() < 0.6 and len(sizes) < 5 else [*sizes[:-1], sizes[-1] * part]
            )
    return sizes


def random_call(values, rng):
    x = rng.choice(values[-3:])
    shape = shape_of(x)
    axis = rng.randrange(-len(shape), len(shape))
    narrow = [rng.choice((1, size)) for size in shape[rng.randrange(len(shape) + 1) :]]
    alike = rng.choice([each for each in values if shape_of(each) == shape])
    return rng.choice(
        [
            *[lambda: op.permute_dims(x, rng.sample(range(len(shape)), len(shape)))] * 4,
            lambda: op.reshape(x, regrouped(shape, rng)),
            lambda: op.subtract(relax.const(np.arange(np.prod(narrow), dtype="float32").reshape(narrow)), x),
            lambda: op.subtract(x, op.strided_slice(alike, [axis], [0], [1], [1])),
            lambda: op.subtract(x, op.negative(alike)),
            lambda: op.concat([alike, x], axis),
            lambda: op.repeat(x, 2, axis),
            lambda: op.take(x, relax.const([shape[axis] - 1, 0]), axis),
            lambda: op.strided_slice(x, [axis], [0], [shape[axis]], [2]),
            lambda: op.cumsum(x, axis),
        ]
    )()


def test_random_graphs_keep_their_results_and_move_no_more():
    improved = 0
    for seed in range(150):
        rng = Random(seed)

        def build(emit, x, rng=rng):
            values = [x]
            for _ in range(8):
                values.append(emit(random_call(values, rng)))
            rank = values[-1].ty.ndim
            return [emit(op.permute_dims(values[-1], rng.sample(range(rank), rank))), rng.choice(values)]

        shape = rng.choices((1, 2, 3, 4, 6), k=rng.randint(2, 4))
        mod = relax.transform.DeadCodeElimination()(module_of(shape, build))
        found, x = with_fewer_transposes(mod), np.random.default_rng(seed).integers(99, size=shape)
        for ours, theirs in zip(evaluated(found, x), evaluated(mod, x), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
        assert moved_elements(found["main"]) <= moved_elements(mod["main"])
        improved += moved_elements(found["main"]) < moved_elements(mod["main"])
    assert improved > 25


@pytest.mark.parametrize(
    "between",
    [
        lambda x: op.take(x, relax.const([0, 0, 1, 2]), 2),
        lambda x: op.concat([x, op.negative(x)], 1),
        lambda x: op.reshape(op.reshape(x, [1, 8, 15]), [1, 8, 5, 3]),
    ],
)
def test_transposes_on_both_sides_cancel(between):
    def build(emit, x):
        return [emit(op.permute_dims(between(emit(op.permute_dims(x, [0, 3, 1, 2]))), [0, 2, 3, 1]))]

    assert moved_elements(with_fewer_transposes(module_of([1, 3, 5, 8], build))["main"]) == 0


def test_a_batch_that_varies_passes_a_reshape():
    batch = tvm.tirx.Var("batch", "int64")

    def build(emit, x):
        tokens = op.reshape(op.permute_dims(x, [0, 3, 1, 2]), [batch, 8, 15])
        return [emit(op.permute_dims(tokens, [0, 2, 1]))]

    found = with_fewer_transposes(module_of([batch, 3, 5, 8], build))["main"]
    assert [shape_of(each.var) for each in bindings_of(found) if operator_name(each.value)] == [
        [batch, 15, 8]
    ]


@pytest.mark.parametrize("is_sure", [True, False])
def test_sizes_that_vary_pass_a_reshape_only_if_their_runs_always_match(is_sure):
    n = tvm.tirx.Var("n", "int64")
    rows = tvm.tirx.min(n, 8)  # For most n it is 8.

    def build(emit, x):
        first = op.permute_dims(x, [2, 0, 1])
        return [emit(op.permute_dims(op.reshape(first, [8, rows * n] if is_sure else [rows, 8 * n]), [1, 0]))]

    assert (moved_elements(with_fewer_transposes(module_of([rows, n, 8], build))["main"]) == 0) == is_sure


def test_a_transpose_stays_before_what_makes_its_result_larger():
    mod = module_of([4, 8], lambda emit, x: [emit(op.repeat(op.permute_dims(x, [1, 0]), 4, 0))])
    tvm.ir.assert_structural_equal(with_fewer_transposes(mod), relax.transform.CanonicalizeBindings()(mod))


def test_a_value_of_an_earlier_block_is_taken_as_that_block_gave_it():
    x, builder = relax.Var("x", relax.TensorType([4, 8], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            first = builder.emit_output(op.negative(op.permute_dims(x, [1, 0])))
        between = builder.emit(op.cumsum(x, 0))
        with builder.dataflow():
            second = builder.emit_output(op.subtract(op.permute_dims(first, [1, 0]), between))
        builder.emit_func_output(second)
    found, given = with_fewer_transposes(builder.get()), np.arange(32).reshape(4, 8)
    assert relax.analysis.check_well_formed(found)
    np.testing.assert_array_equal(evaluated(found, given), -given - given.cumsum(0))
