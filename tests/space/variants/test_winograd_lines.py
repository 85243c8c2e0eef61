"""Winograd's algorithm for convolutions along one dimension."""

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import tirx

import featurize
from tests.space.running import AVX2, AVX512, assert_same, outputs
from tests.space.variants.test_winograd import winograd, with_plain_outputs_infinite, with_value
from tircost import kernels, targets
from tircost.ir.walk import contains, nodes
from tircost.ir.weights import timed_part
from tircost.space.variants import forms

RNG = np.random.default_rng(0)
TAPS, DILATION = 11, 3
X = RNG.standard_normal((2, 650, 17), "float32")
W = RNG.standard_normal((TAPS, 17, 19), "float32") / 14
SPEC = f"conv1d:2x650x17x19,kernel={TAPS},dilation={DILATION},pad=0"


def built(program):
    library = tvm.tirx.build(program, targets.resolve())

    def convolve(x, w):
        """The result is followed by values that must stay."""
        shape = len(x), x.shape[1] - (TAPS - 1) * DILATION, w.shape[-1]
        memory = tvm.runtime.tensor(np.full(2 * np.prod(shape), 7, "float32"))
        library(tvm.runtime.tensor(x), tvm.runtime.tensor(w), memory._create_view(shape))
        found, beyond = memory.numpy().reshape(2, *shape)
        assert (beyond == 7).all()
        return found

    return convolve


def by_definition(x, w):
    windows = sliding_window_view(x.astype("float64"), (TAPS - 1) * DILATION + 1, 1)[..., ::DILATION]
    return np.einsum("nyci,ick->nyk", windows, w.astype("float64"))


@pytest.mark.parametrize(
    ("spec", "target"),
    [
        ("conv1d:1x49x16x16,then=bias+relu,weights=constant", AVX2),
        ("conv1d:1x5x20x16,kernel=4,pad=0", AVX2),
        ("conv1d:3x101x17x19,kernel=5,dilation=7,layout=ncw", AVX512),
        ("conv1d:1x96x16x32,kernel=6,dilation=2,then=bias", AVX512),
    ],
)
def test_any_length_window_and_layout(spec, target):
    kernel = kernels.load(spec)
    assert_same(outputs(winograd(kernel, target, "line"), kernel), outputs(kernel), 2e-5)


@pytest.mark.parametrize("channels", [3, [3, 12], slice(None)])
def test_an_outlier_spoils_only_the_outputs_that_weigh_it(channels):
    convolve = built(winograd(kernels.load(SPEC), AVX2, "line"))
    pruned = with_value(W, np.s_[5, :, :9], 0)
    for value in (1.0, 1e5, -1e9, 3e38, np.inf, np.nan):
        for place in (0, 100, 301, 599, 649):
            x = with_value(X, (1, place, channels), value)
            with np.errstate(all="ignore"):
                found, wanted = convolve(x, pruned), by_definition(x, pruned)
                sizes = by_definition(np.abs(x), np.abs(pruned))
                is_close = np.abs(found - wanted) <= 1e-5 * sizes
            is_same = (found == wanted) | np.isnan(found) & np.isnan(wanted)
            assert (is_close | is_same | (sizes > 3e38) & np.isfinite(wanted)).all(), f"{value} at {place}"


def test_ordinary_inputs_are_not_computed_again():
    convolve = built(with_plain_outputs_infinite(winograd(kernels.load(SPEC), AVX2, "line")))
    dead = X * (np.arange(17) % 4 > 0)
    for x in (
        X,
        np.maximum(X - 0.5, 0),
        X * (np.arange(650) % 7 > 0)[:, None],
        dead,
        1e20 * X,
        0 * X,
        0 * X + 1,
    ):
        assert np.isfinite(convolve(x, W)[:, :-40]).all()
    assert 0 < np.isinf(convolve(with_value(X, (1, 300, 1), 1e6), W)[:, :-40]).mean() < 0.02


def test_threads_share_strips_with_half_of_the_products():
    target = targets.resolve(AVX2, 2)
    program = timed_part(
        winograd(kernels.load("conv1d:1x9600x64x64,kernel=7,dilation=5,weights=constant"), target, "line")
    )
    work = featurize.extract(program, target).query("not untimed").eval("float_mad * executions")
    assert 1 <= work.max() / (9600 * 64 * 64 * 7 / 2) < 1.05
    (strips,) = (loop for loop in nodes(program["main"].body, tirx.For) if loop.kind == tirx.ForKind.PARALLEL)
    for name in ("winograd_in", "winograd_result"):
        assert contains(strips, tvm.s_tir.SBlock, lambda block, name=name: block.name_hint == name)


@pytest.mark.parametrize("options", ["stride=2", "kernel=2", "groups=2", "dtype=float64", "dtype=int8"])
def test_it_leaves_other_convolutions_alone(options):
    assert not any(
        "winograd" in str(each.variant) for each in forms(kernels.load(f"conv1d:1x80x32x32,{options}"), AVX2)
    )
