import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.lib.stride_tricks import sliding_window_view
from tvm import te, tirx, topi

import featurize
from tests.space.running import AVX2, AVX512, assert_same, outputs
from tircost import kernels, targets
from tircost.ir.tir import signature
from tircost.ir.walk import contains, nodes
from tircost.ir.weights import timed_part
from tircost.space.space import Space
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 17, 10, 11), "float32")
W = RNG.standard_normal((19, 17, 3, 3), "float32") / 12


def winograd(kernel, target, side=4):
    """The rule's first guess for that form."""
    (form,) = (each for each in forms(kernel, target) if each.variant == f"winograd-{side}")
    assert signature(form.mod) == signature(kernel)
    (guess,) = Space(form.mod, target).first()
    assert guess.rule == "cpu"
    return guess.mod


def padded_convolution():
    x, w = te.placeholder(X.shape), te.placeholder(W.shape)
    return as_module(te.create_prim_func([x, w, topi.nn.conv2d_nchw(x, w, 1, 1, 1)]))


def built(program):
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        library = tvm.tirx.build(program, targets.resolve())

    def convolve(x, w):
        y = tvm.runtime.empty((len(x), len(w), *x.shape[2:]), "float32")
        library(tvm.runtime.tensor(x), tvm.runtime.tensor(w), y)
        return y.numpy()

    return convolve


def by_definition(x, w):
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.einsum("nchwij,kcij->nkhw", sliding_window_view(padded, (3, 3), (2, 3)), w.astype("float64"))


def with_value(array, place, value):
    changed = array.copy()
    changed[place] = value
    return changed


def hostile_inputs():
    for value in (1e4, -1e6, 1e9, 3e38, np.inf, np.nan):
        for row, column in [(0, 0), (3, 5), (4, 4), (5, 6), (6, 7), (9, 10)]:
            yield f"a pixel of {value} at {row},{column}", with_value(X, (1, 3, row, column), value), W
        yield f"a weight of {value}", np.maximum(X / 8, 0), with_value(W, (18, 2, 0, 1), value)
    yield "a large region", with_value(X, np.s_[..., :5], 1e6 * X[..., :5]), W
    yield "a pixel among zeros", with_value(0 * X, (0, 16, 5, 5), 1e9), W
    yield "an overflow in the transform", X * 3e37, W / 8
    corner = with_value(0 * W, np.s_[..., 0, 0], W[..., 0, 0])
    yield "a pixel that its tile gives no weight", with_value(X, (0, 0, 3, 3), 1e9), corner


@pytest.mark.parametrize(
    ("target", "side"), [(targets.resolve(AVX512, 2), 4), (AVX2, 2)], ids=["4x4 on threads", "2x2"]
)
def test_an_outlier_spoils_only_the_outputs_whose_window_holds_it(target, side, monkeypatch):
    monkeypatch.setattr("tircost.space.variants.winograd._MOST_EXTRA_PRODUCTS", 4)
    convolve = built(winograd(padded_convolution(), target, side))
    for name, x, w in [("ordinary values", X, W), *hostile_inputs()]:
        with np.errstate(all="ignore"):
            found, wanted = convolve(x, w), by_definition(x, w)
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(found[~finite], wanted[~finite], err_msg=name)
        found, wanted = np.where(finite, found, 0), np.where(finite, wanted, 0)
        assert (abs(found - wanted) <= 1e-4 * abs(wanted).max(axis=1, keepdims=True)).all(), name


def with_plain_outputs_infinite(program):
    def marking(block):
        if block.name_hint != "plain_out":
            return block
        store = tirx.BufferStore(block.body.buffer, tirx.const(np.inf, "float32"), block.body.indices)
        return tvm.s_tir.SBlock(block.iter_vars, [], block.writes, block.name_hint, store)

    func = program["main"]
    return as_module(func.with_body(tvm_ffi.structural_map(func.body, (tvm.s_tir.SBlock, marking))))


def test_ordinary_inputs_are_not_computed_again():
    convolve = built(with_plain_outputs_infinite(winograd(padded_convolution(), AVX2)))
    pixels = RNG.integers(0, 256, X.shape).astype("float32")
    for x in (X, np.maximum(X - 0.5, 0), pixels, 1e20 * X, 1e-20 * X, 0 * X, 0 * X + 1):
        assert np.isfinite(convolve(x, W)).all()
    again = np.isinf(convolve(with_value(X, (1, 0, 1, 1), 1e6), W))
    assert again[1, :, :4, :4].all() and again.sum() == len(W) * 16


def test_it_takes_an_epilogue_and_constant_weights():
    kernel = kernels.load("conv2d:1x4x8x16x16,pad=0,then=bias+relu,weights=constant")
    assert len(forms(kernel, AVX512, exact_math=True)) == 1
    assert_same(outputs(winograd(kernel, AVX512, 2), kernel), outputs(kernel), 2e-5)


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_it_works_in_strips_with_a_quarter_of_the_products(target):
    program = timed_part(winograd(kernels.load("conv2d:1x48x48x64x64,layout=nchw,weights=constant"), target))
    work = (
        featurize.extract(program, target).query("not untimed").eval("float_mad * executions").sort_values()
    )
    assert work.iloc[-1] == 48 * 48 * 64 * 64 * 9 / 4 and work.iloc[:-1].sum() < work.iloc[-1] / 5
    strips = program["main"].body.block.body.seq[-1]
    assert contains(strips, tvm.s_tir.SBlock, lambda block: "half_in" in block.name_hint)


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_threads_share_the_squares_too(target):
    program = winograd(kernels.load("conv2d:2x28x28x64x64,weights=constant"), targets.resolve(target, 2))
    threaded = [loop for loop in nodes(program["main"].body, tirx.For) if loop.kind == tirx.ForKind.PARALLEL]
    assert contains(threaded, tvm.s_tir.SBlock, lambda block: block.name_hint == "winograd_guard")


@pytest.mark.parametrize("options", ["stride=2", "dilation=2", "kernel=5", "groups=2", "dtype=float64"])
def test_it_leaves_other_convolutions_alone(options):
    assert len(forms(kernels.load(f"conv2d:1x8x8x32x32,{options}"), AVX2)) == 1
