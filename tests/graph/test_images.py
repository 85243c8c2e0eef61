"""The passes over convolutions and poolings."""

import numpy as np
import pytest

from tests.graph.test_passes import assert_right, compiled, network_of
from tircost.ir.blocks import scratch_buffers
from tircost.ir.tir import signature


def buffers(tasks):
    return {each.name for task in tasks for each in scratch_buffers(task.mod["main"].body)}


@pytest.mark.parametrize("before", ["a = Identity(x)", "a = Conv(x, image)"], ids=["first", "last"])
@pytest.mark.parametrize(
    ("window", "is_in_two_steps"),
    [
        ("kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", True),
        ("kernel_shape=[4,2], strides=[3,1], pads=[0,1,3,0]", True),
        ("kernel_shape=[3,3], dilations=[2,1], pads=[1,1,1,1]", False),
    ],
)
def test_a_max_pool_takes_its_rows_first(window, is_in_two_steps, before, target, tmp_path):
    text = f"(float[2,3,11,9] x) => (y) {{ {before} b = MaxPool<{window}>(a) y = GlobalAveragePool(b) }}"
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    assert ("rows_max" in buffers(tasks)) == is_in_two_steps
    assert_right(network, model, {"x": -np.abs(network.sample_inputs({}, 0)["x"])})


def test_a_nan_reaches_only_the_windows_that_hold_it(target, tmp_path):
    text = "(float[1,1,6,6] x) => (y) { y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x) }"
    x = np.ones((1, 1, 6, 6), "float32")
    x[0, 0, 0, 3] = np.nan
    _, model = compiled(network_of(text, tmp_path), target, tmp_path)
    assert np.argwhere(np.isnan(model({"x": x})["y"][0, 0])).tolist() == [[0, 1], [0, 2]]


@pytest.mark.parametrize(
    ("widths", "rest", "is_taken"),
    [
        ("0,0,0,2,0,0,1,1", "", True),
        ("0,0,0,2,0,0,1,1", ", two", False),
        ("0,0,-1,2,0,0,1,1", "", False),
        ("1,0,0,2,0,0,1,1", "", False),
    ],
    ids=["zeros", "another value", "a crop", "the batch"],
)
def test_a_convolution_takes_the_zeros_that_were_padded_before_it(widths, rest, is_taken, target, tmp_path):
    pad = f"widths = Constant<value=int64[8] {{{widths}}}>() a = Pad(x, widths{rest})"
    text = f"(float[1,3,9,7] x) => (y) {{ {pad} y = Conv<pads=[1,0,0,1], strides=[2,2]>(a, image) }}"
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    assert any(each.name.startswith("pad") or "_pad" in each.name for each in tasks) != is_taken
    assert_right(network, model, network.sample_inputs({}, 0))


@pytest.mark.parametrize(("channels", "is_last"), [(4, False), (32, True)])
def test_only_a_deep_sum_is_worth_converting_its_result(channels, is_last, target, tmp_path):
    def ones(name, *shape):
        sizes = f"{name}s = Constant<value=int64[4] {{{str(shape)[1:-1]}}}>()"
        return f"{sizes} {name} = ConstantOfShape<value=float[1] {{1}}>({name}s) "

    weights = ones("v", 96, channels, 3, 3) + ones("u", 96, channels, 3, 3)
    text = (
        f"(float[1,{channels},6,5] x) => (y, z) {{ {weights} y = Conv<pads=[1,1,1,1]>(x, v) z = Conv(x, u) }}"
    )
    tasks, _ = compiled(network_of(text, tmp_path), target, tmp_path)
    assert {signature(each.mod)[-1][1].index(96) for each in tasks if "conv" in each.name} == {
        3 if is_last else 1
    }


@pytest.mark.parametrize(
    ("shape", "weight", "strides"),
    [("2,8,5", "line", "3"), ("1,16,4,5", "image", "3,3"), ("2,8,3,2,4", "volume", "2,2,1")],
)
def test_a_transposed_convolution_whose_windows_abut_adds_nothing_up(
    shape, weight, strides, target, tmp_path
):
    text = f"(float[{shape}] x) => (y) {{ y = ConvTranspose<strides=[{strides}]>(x, {weight}) }}"
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    assert not any("overlap" in each.name for each in tasks)
    assert_right(network, model, network.sample_inputs({}, 0))


def test_an_image_keeps_its_channels_last_as_it_is_resized_and_joined(target, tmp_path):
    text = """(float[1,3,10,12] x) => (y) {
        a = Conv(x, image) small = Conv<strides=[2,2]>(a, mix)
        scales = Constant<value=float[4] {1,1,2,2}>() resized = Resize<mode="linear">(small, , scales)
        both = Concat<axis=2>(a, resized) b = Conv(both, mix) y = GlobalAveragePool(b) }"""
    network = network_of(text, tmp_path)
    tasks, model = compiled(network, target, tmp_path)
    (joined,) = (each.mod for each in tasks if "concatenate" in each.name)
    assert list(signature(joined)[-1][1]) == [1, 16, 10, 16]
    assert_right(network, model, network.sample_inputs({}, 0))
