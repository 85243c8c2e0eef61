"""Winograd's algorithm on bytes gives the plain sums, bit for bit."""

import numpy as np
import pytest
import tvm
from tvm import te, topi

from tests.space.variants.test_algorithms import AVX2, AVX512, best_guess, variants
from tests.space.variants.test_dot_products import ZEN5, run_here
from tircost import kernels
from tircost.graph.small_weights import _clamping as clamping
from tircost.ir import weights
from tircost.measure import MeasureContext
from tircost.measure.checking import verdict_on
from tircost.space.space import Space
from tuning_logs.store.writer import as_module


def convolution(channels, data="uint8", height=5, width=6, filters=19):
    x, w = (
        te.placeholder((2, height + 2, width + 2, channels), data),
        te.placeholder((3, 3, channels, filters), "int8"),
    )
    return as_module(te.create_prim_func([x, w, topi.nn.conv2d_nhwc(x, w, 1, 0, 1, "int32")]))


@pytest.mark.parametrize(("target", "data", "channels"), [(AVX2, "uint8", 257), (AVX512, "int8", 17)])
def test_the_largest_bytes_give_exact_sums(target, data, channels):
    form = variants(convolution(channels, data), target, exact_math=True)["winograd-int16"]
    rng, ends = np.random.default_rng(0), np.iinfo(data)
    x = rng.choice([ends.min, ends.max, 3], (2, 7, 8, channels)).astype(data)
    w = rng.choice([-128, 127, 5], (3, 3, channels, 19)).astype("int8")
    x[0], w[..., 0] = ends.max, -128
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int), (3, 3), (1, 2))
    found = run_here(best_guess(form, target), x, w, np.zeros((2, 5, 6, 19), "int32"))
    np.testing.assert_array_equal(found, np.einsum("nhwcij,ijck->nhwk", windows, w))


def test_it_is_not_offered_where_sums_could_wrap_or_bytes_multiply_faster():
    assert "winograd-int16" not in variants(convolution(258))
    assert "winograd-int16" not in variants(convolution(16), ZEN5)


def test_weights_of_seven_bits_allow_more_channels():
    kernel = convolution(512)["main"]
    assert "winograd-int16" in variants(as_module(clamping(kernel, {kernel.params[1]})))


@pytest.mark.parametrize("layout", [pytest.param("nchw", marks=pytest.mark.slow), "nhwc"])
def test_constant_weights_are_transformed_once(layout):
    kernel = kernels.load(f"conv2d:1x6x7x16x32,layout={layout},dtype=int8,then=bias,weights=constant")
    form = variants(kernel)["winograd-int16"]
    schedule = Space(form, AVX2).first()[0].schedule
    each_call = weights.split(schedule.mod).each_call
    assert "winograd_weights" not in each_call.script()
    assert "vpmaddwd" in tvm.tirx.build(each_call, AVX2).inspect_source("s")
    assert verdict_on(MeasureContext(kernel, AVX2), schedule, form=form).matches
