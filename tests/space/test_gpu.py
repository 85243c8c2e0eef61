from itertools import islice
from random import Random

import pytest
import tvm
from tvm.s_tir import meta_schedule as ms

from tircost import kernels, targets
from tircost.backend import backend_for
from tircost.measure.checking import check
from tircost.space.rules import stock
from tircost.space.rules.gpu import tile_limits
from tircost.space.space import Space

H100 = tvm.target.Target("nvidia/nvidia-h100")


def space_of(spec):
    return Space(kernels.load(spec, target=H100), H100, [stock.Stock()])


@pytest.mark.parametrize(
    ("spec", "exact"),
    [
        ("matmul:256x512x384", True),
        ("conv2d:1x28x28x64x32,stride=2,layout=nchw", True),
        ("conv2d:4x16x16x320x256,kernel=1,layout=nchw,dtype=float16", False),
    ],
)
def test_tile_sizes_reject_what_tvm_rejects_and_nothing_else(spec, exact, monkeypatch):
    monkeypatch.setattr(tile_limits, "_MAX_ACCUMULATOR_BYTES", 2**40)  # TVM has no such limit.
    space, rng = space_of(spec), Random(0)
    limits = [sketch.admits for sketch in space.sketches]
    admitted = [space.sample(rng) for _ in range(6)]
    for sketch in space.sketches:
        sketch.admits = lambda decisions: True
    # Neighbours of admitted points lie close to the limits.
    neighbours = (space.mutate(rng.choice(admitted), rng) for _ in range(10_000))
    refused = list(islice((each for each in neighbours if not limits[each.sketch](each.decisions)), 12))
    assert [space.replay(point) for point in refused] == [None] * 12
    assert sum(space.replay(point) is not None for point in admitted) >= (6 if exact else 3)


def test_a_tile_far_beyond_the_registers_is_rejected():
    sketch = space_of("matmul:256x256x8").sketches[0]
    rest = ((8, 1, 1), 0, 0, 0)
    assert sketch.admits(((1, 1, 16, 4, 4), (1, 1, 16, 4, 4), *rest))
    assert not sketch.admits(((1, 1, 8, 8, 4), (1, 1, 8, 8, 4), *rest))


@pytest.mark.parametrize(
    "spec", ["sparse_dense:32x128x96", "sparse_dense_padded:32x128x96", "scatter_nd:64x48x20,concatenate=8"]
)
def test_stock_rules_still_fail_on_sparse_and_bound_kernels(spec, monkeypatch):
    assert next(space_of(spec).random(Random(0)))
    monkeypatch.setattr(stock, "_gpu_generator", lambda mod: ms.space_generator.PostOrderApply())
    space, rng = space_of(spec), Random(0)
    assert not space.sketches or not any(space.replay(space.sample(rng)) for _ in range(3))


def test_tensor_cores_still_need_storage_rewrite_turned_off():
    candidates = list(islice(space_of("matmul:128x128x128,dtype=float16").random(Random(0)), 3))
    for candidate in candidates:
        with tvm.transform.PassContext(config=backend_for(H100).build_config(candidate.mod["main"])):
            tvm.tirx.build(candidate.mod, H100)
    with pytest.raises(Exception, match="Check failed"):
        for candidate in candidates:
            tvm.tirx.build(candidate.mod, H100)


@pytest.mark.skipif(targets.has_device(H100), reason="this machine has a GPU")
def test_tune_with_no_gpu_says_how_to_use_a_bundle(cli, tmp_path):
    done = cli("tune", "matmul:64x64x64", "--target", "nvidia/nvidia-h100", "--work-dir", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "tircost bundle export matmul:64x64x64 --target" in done.stderr


@pytest.mark.parametrize(
    ("spec", "is_padded"),
    [
        ("matmul:67x71x73,dtype=float64,then=bias+relu", True),
        ("conv2d:1x7x7x5x3,layout=nchw", True),
        ("softmax:7x11", False),
    ],
)
@pytest.mark.slow
def test_dlight_s_schedules_take_any_size_and_stock_replays_them(spec, is_padded):
    target = targets.resolve("a100")
    kernel = kernels.load(spec, target=target)
    best = Space(kernel, target).first()[0]
    steps = best.schedule.trace.as_json()
    assert (best.rule, any(step[0] == "PadEinsum" for step in steps[0])) == ("dlight", is_padded)
    replayed = tvm.s_tir.Schedule(kernel)
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(steps, replayed)
    assert check(kernel, replayed, target).matches
