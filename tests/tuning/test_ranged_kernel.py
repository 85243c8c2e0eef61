import numpy as np
import pytest
import tvm

import tircost
from tircost.graph.dynamic_shapes import scheduling

RNG = np.random.default_rng(0)
QUICK = {"trials": 0, "cores": 1, "show": False}


def output_of(kernel, shape, *inputs):
    """The output lies inside a larger array, whose rest must stay as it is."""
    size = int(np.prod(shape))
    room = tvm.runtime.tensor(np.full(size + 4096, 7, "float32"))
    kernel(*map(tvm.runtime.tensor, inputs), room._create_view(shape))
    assert (room.numpy()[size:] == 7).all()
    return room.numpy()[:size].reshape(shape)


def test_one_matmul_serves_every_size_of_its_range_and_refuses_others(tmp_path):
    result = tircost.tune("matmul:nx48x20", bindings={"n": "2..45"}, work_dir=tmp_path, **QUICK)
    assert result.rule == "cpu" and result.reason is None and "n=2; n=45" in result.check
    kernel, b = result.build(), RNG.random((20, 48), "float32")
    for n in range(2, 46):
        a = RNG.random((n, 20), "float32")
        np.testing.assert_allclose(output_of(kernel, (n, 48), a, b), a @ b, rtol=1e-5)
    for n in (1, 46):
        with pytest.raises(ValueError, match=r"is for n=2\.\.45"):
            output_of(kernel, (n, 48), RNG.random((n, 20), "float32"), b)


def test_one_convolution_serves_every_width_and_refuses_an_output_of_another(tmp_path):
    spec = "conv2d:1x1xnx4x8,kernel=3,stride=2,pad=1"
    kernel = tircost.tune(spec, bindings={"n": "1..20"}, work_dir=tmp_path, **QUICK).build()
    weights = RNG.random((3, 3, 4, 8), "float32")
    for n in range(1, 21):
        image = RNG.random((1, 1, n, 4), "float32")
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0, 0], [(1, 1), (0, 0)]), 3, 0)[::2]
        right = np.einsum("wct,tcf->wf", windows, weights[1])[None, None]
        np.testing.assert_allclose(output_of(kernel, right.shape, image, weights), right, rtol=1e-5)
    with pytest.raises(ValueError, match="size is not"):
        output_of(kernel, (1, 1, 9, 8), image, weights)


def test_a_program_that_is_right_only_at_the_largest_size_is_refused(tmp_path, monkeypatch):
    def with_a_short_sum(kernel, schedule):
        text = "for i in range(n): B[i] = T.if_then_else(n == 40, T.max(A[i], T.float32(0)), A[i])"
        return tvm.IRModule(
            {
                "main": tvm.script.from_source(
                    "n = T.int32()\n@T.prim_func\n"
                    f"def main(A: T.Buffer((n,), 'float32'), B: T.Buffer((n,), 'float32')):\n    {text}"
                )
            }
        )

    monkeypatch.setattr(scheduling, "program_of", with_a_short_sum)
    with pytest.raises(tircost.TircostError, match="fails its check at n=37"):
        tircost.tune("elementwise:n,then=relu", bindings={"n": range(1, 41)}, work_dir=tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("spec", "bindings", "target", "cause"),
    [
        ("global_pool:1x4xnx8", {"n": "1..9"}, "native", "cannot be tuned for a range of n"),
        ("matmul:nxmx8", {"n": "1..9"}, "native", "size m has no value"),
        ("matmul:nx8x8", {"n": "1..9", "k": "1..4"}, "native", "no symbolic size k"),
        ("matmul:nx8x8", {"n": "9..1"}, "native", "not a range"),
        ("matmul:nx8x8", {"n": "many"}, "native", "whole number or a range"),
        ("matmul:nx8x8", {"n": "1..9"}, "nvidia/nvidia-a100", "is for a CPU"),
    ],
)
def test_a_range_that_cannot_be_served_is_refused_at_once(tmp_path, spec, bindings, target, cause):
    with pytest.raises(tircost.TircostError, match=cause):
        tircost.tune(spec, target, bindings=bindings, work_dir=tmp_path / "run", trials=0)
    assert not (tmp_path / "run").exists()
