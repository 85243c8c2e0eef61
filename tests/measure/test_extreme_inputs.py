"""Faults that only extreme inputs show, and differences that they must not be blamed for."""

import textwrap

import numpy as np
import pytest
import tvm
from tvm import te, topi

from tircost import kernels
from tircost.bundle import reference as bundle_reference
from tircost.bundle.runner.inputs import make_inputs
from tircost.measure import MeasureContext
from tircost.measure.host_runs import PlainKernel
from tircost.verify.integer_widths import widened
from tircost.verify.reference import Reference, Request, rounding_of
from tuning_logs.store.writer import as_module


def kernel(parameters, body):
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return as_module(tvm.script.from_source(f"@T.prim_func(s_tir=True)\ndef main({parameters}):\n{body}"))


def differences(right, other, target):
    """How each output of `other` differs, were the rest right. One build then serves many cases."""
    subject, rounding = MeasureContext(right, target), rounding_of(right)
    sets, plain = subject.input_sets, PlainKernel(right, 0, rounding)
    reference = Reference(right, target, sets, [np.inf] * len(sets), rounding)
    reference.prepare(plain)
    requests = [Request(each) for each in sets]
    wanted, found = plain(requests), PlainKernel(other, 0, rounding)(requests)

    def with_one(at):
        return [[*good[:at], theirs[at], *good[at + 1 :]] for good, theirs in zip(wanted, found, strict=True)]

    return [reference.difference(with_one(at), plain) for at in range(len(wanted[0]))]


def maps(values):
    outputs = ", ".join(f"B{at}: T.Buffer((32, 64))" for at in range(len(values)))
    stores = "".join(
        f"\n    B{at}[i, j] = {value.replace('@', 'A[i, j]')}" for at, value in enumerate(values)
    )
    return kernel(f"A: T.Buffer((32, 64)), {outputs}", f"for i, j in T.grid(32, 64):{stores}")


FAULTS = {
    "a NaN is lost": ("T.Select(@ < 0.0, 0.0, @)", "T.Select(@ > 0.0, @, 0.0)"),
    "infinity is clamped": ("@", "T.Select(@ > T.max_value('float32'), T.max_value('float32'), @)"),
    "a mask is cut short": ("@", "T.Select(@ < -1e30 and @ > T.float32('-inf'), -1e30, @)"),
    "large values saturate": ("@", "T.Select(@ > 65504.0 and @ < 1e30, 65504.0, @)"),
    "tiny values vanish": ("@", "T.Select(T.abs(@) < 1e-8, 0.0, @)"),
    "exp flushes normal floats": ("T.exp(@)", "T.Select(@ < -85.0, 0.0, T.exp(@))"),
    "a quotient is not exact": ("T.ceil(@ / 7.0)", "T.ceil(@ * 0.14285715)"),
    "a root of a negative number": ("T.sqrt(@)", "T.sqrt(T.abs(@))"),
}


def test_each_fault_shows_only_with_extreme_inputs(target):
    groups = [list(FAULTS)[:-1], list(FAULTS)[-1:]]  # A root makes its argument's ordinary values positive.
    for names in groups:
        right, wrong = (maps([FAULTS[name][side] for name in names]) for side in (0, 1))
        found = dict(zip(names, differences(right, wrong, target), strict=True))
        assert [name for name, words in found.items() if ", with " not in str(words)] == []


def test_a_mask_is_tried_on_the_scores_that_it_is_added_to(target):
    def masked(mask):
        body = f"for i, j in T.grid(32, 8):\n    B[i, j] = T.exp(A[i, j] + {mask})"
        return kernel("A: T.Buffer((32, 8)), M: T.Buffer((8,)), B: T.Buffer((32, 8))", body)

    forgetful = masked("T.Select(M[j] < -1e30, 0.0, M[j])")
    assert "special inputs" in differences(masked("M[j]"), forgetful, target)[0]


def test_what_the_kernel_leaves_undefined_is_excused_and_no_more(target):
    def reductions(backwards, fault=0):
        x = te.placeholder((32, 16), name="x")
        y = topi.flip(x, 1) if backwards else x
        rows = topi.add(topi.max(y, 1), te.compute((32,), lambda i: (i == 31).astype("float32") * fault))
        place = topi.argmax(y, 1, select_last_index=backwards)
        place = te.compute((32,), lambda i: (15 - place[i] if backwards else place[i]) % 17)
        # Partial sums of these overflow in one order, and cancel in another.
        huge = topi.sum(topi.multiply(y, tvm.tirx.const(3e29, "float32")), 1)
        return as_module(te.create_prim_func([x, rows, topi.min(y, 1), place, huge]))

    right = reductions(False)
    assert differences(right, reductions(True), target) == [None] * 4
    assert differences(right, reductions(True, 0.01), target)[0].startswith("1 of 32")


def test_the_sine_of_a_huge_angle_may_be_any_and_that_of_a_small_one_may_not(target):
    def wave(angle):
        body = f"for i in range(200000):\n    B[i] = T.pow(T.sin({angle}), 2.0)"
        return kernel("A: T.Buffer((200000,)), B: T.Buffer((200000,))", body)

    right = wave("A[i] * 3.0")
    assert differences(right, wave("A[i] * 3.0000002"), target) == [None]
    assert "extreme" in differences(right, wave("T.Select(T.abs(A[i]) < 50.0, A[i] * 3.0, A[i])"), target)[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_type_has_a_reference_and_a_probe(dtype, target):
    def largest(backwards):
        x = te.placeholder((8, 16), dtype, "x")
        y = topi.erf(topi.flip(x, 1) if backwards else x)
        return as_module(te.create_prim_func([x, topi.max(y * y, 1)]))

    assert differences(largest(False), largest(True), target) == [None]


WORDS = "W: T.Buffer((8,), '{}'), table: T.Buffer((16,)), B: T.Buffer((8,), '{}')"


@pytest.mark.parametrize(
    ("dtype", "value", "result", "high"),
    [
        ("uint32", "T.Cast('float32', W[i] >> T.uint32(28))", "float32", 2**32 - 1),
        ("int32", "table[(W[i] >> i * 4) & 15]", "float32", 2**31 - 1),
        ("uint64", "W[i] * W[i] + W[i]", "uint64", 2**64 - 1),
        ("int64", "T.max(W[i], T.int64(0))", "int64", 2**63 - 1),
        ("int32", "W[i] * W[i]", "int32", 2**15 - 1),
        ("int32", "T.Cast('float32', W[i])", "float32", 127),
        ("int32", "table[W[i]]", "float32", 15),
        ("int32", "table[T.truncmod(W[i], 16)]", "float32", 16),
        ("int32", "1 << W[i]", "int32", 7),
    ],
)
def test_an_integer_fills_every_bit_that_does_no_harm(dtype, value, result, high):
    func = kernel(WORDS.format(dtype, result), f"for i in range(8):\n    B[i] = {value}")["main"]
    plan = widened(func, kernels.input_plan(func))
    assert plan[0]["high"] == high
    assert kernels.make_arrays(plan)[0].dtype == dtype


def test_a_dropped_nibble_shows_in_a_check_and_in_a_bundle(target):
    def unpacked(word):
        value = f"T.Cast('float32', ({word} >> T.Cast('uint32', i * 4)) & T.uint32(15))"
        return kernel(WORDS.format("uint32", "float32"), f"for i in range(8):\n    B[i] = {value}")

    right = unpacked("W[i]")
    assert differences(right, unpacked("(W[i] & T.uint32(0x0FFFFFFF))"), target)[0].startswith("1 of 8")
    assert make_inputs(bundle_reference.describe("unpack", right)["inputs"])[0].max() > 2**31


def test_a_float_that_steers_an_access_stays_ordinary(target):
    body = "for i in range(8):\n    B[i] = A[T.Cast('int32', at[i] * 3.0 + 4.0)]"
    sets = MeasureContext(
        kernel("A: T.Buffer((8,)), at: T.Buffer((8,)), B: T.Buffer((8,))", body), target
    ).input_sets
    data, places = (np.concatenate([each.array(position) for each in sets]) for position in (0, 1))
    assert np.isnan(data).any() and (np.abs(places) <= 1).all()
