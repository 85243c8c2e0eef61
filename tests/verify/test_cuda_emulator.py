"""The emulator gives CUDA's results, and names what CUDA leaves undefined."""

import re
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te

from tircost import TircostError, targets
from tircost.measure import MeasureContext
from tircost.verify.cuda import compiling, emulation, launch_plan, program, sampling
from tircost.verify.cuda.runtime import Fault
from tircost.verify.cuda.translation import translate
from tircost.verify.verdict import Unchecked

SOURCE = Path(__file__).with_name("faulty_kernels.cu").read_text()
X = np.random.default_rng(0).integers(-8, 8, 384).astype("float32")
ROWS, SQUARE = X[:128].reshape(2, 64), X[:256].reshape(16, 16)
# Blocks, threads and the right output.
KERNELS = {
    "reverse": (2, 64, ROWS[:, ::-1]),
    "pipeline": (2, 64, ROWS[:, ::-1] + np.roll(ROWS, -1, 1) * (np.arange(64) % 2 == 0)),
    "total": (2, 64, ROWS.sum(keepdims=True)),
    "product": (1, 32, SQUARE @ X[256:].reshape(16, 8)),
    "fragments": (1, 32, SQUARE @ SQUARE.T),
}


@pytest.fixture(scope="module", autouse=True)
def compiled_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "kernel_library", cache(compiling.kernel_library))
        yield


def run(name, flaw, blocks, threads, like, x=X):
    launch = {"kernel": name, "grid": [blocks, 1, 1], "block": [threads, 1, 1], "shared_bytes": 512}
    launch["arguments"] = [{"buffer": 0}, {"buffer": 1}, {"dtype": "int32", "value": flaw}]
    arguments = [x, np.zeros_like(like)]
    return program.Program(SOURCE, {"launches": [launch], "scratch_bytes": []}, arguments, [1]).run(
        arguments
    )[0]


@pytest.mark.parametrize("name", KERNELS)
def test_a_right_kernel_gives_its_result(name):
    np.testing.assert_array_equal(run(name, 0, *KERNELS[name]), KERNELS[name][2])


@pytest.mark.parametrize(
    ("name", "flaw", "words"),
    [
        ("reverse", 1, "a race: .* of tile"),
        ("reverse", 2, "a race: .* of tile"),
        ("reverse", 3, "write is out of bounds, at byte 256 of tile"),
        ("reverse", 4, "out of the bounds of own"),
        ("reverse", 5, "which is an input, is written"),
        ("reverse", 6, "not aligned to 16"),
        ("reverse", 7, "different barriers"),
        ("reverse", 8, "while another block writes it"),
        ("reverse", 9, "at byte 512 of argument 1, which has 512, in thread 63 of block .1"),
        ("pipeline", 1, "before the wait"),
        ("pipeline", 2, "before the wait"),
        ("pipeline", 3, "before the wait"),
        ("pipeline", 4, "stages is read (before the wait|with no barrier)"),
        ("total", 1, "while another block writes it"),
        ("total", 2, "sums is written with no barrier since another thread wrote it"),
        ("total", 3, "waits for a lane that never reaches it"),
        ("product", 1, "a race: .* of tiles"),
        ("product", 2, "not aligned to 16"),
        ("product", 3, "only some lanes of a warp run mma.sync"),
        ("fragments", 1, "a race: .* of tile"),
        ("fragments", 2, "stride of 24 bytes"),
        ("fragments", 3, "do not make the same wmma calls"),
    ],
)
def test_a_fault_is_named(name, flaw, words):
    with pytest.raises(Fault, match=words):
        run(name, flaw, *KERNELS[name])


def test_a_launch_beyond_every_gpu_s_limits_is_a_fault():
    with pytest.raises(Fault, match="no GPU can launch"):
        run("total", 0, 1, 2048, X)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_floats_of_16_bits_round_as_numpy_s_do(dtype):
    with np.errstate(all="ignore"):
        exact = np.arange(1 << 16, dtype="uint16").view(dtype).astype("float32")
        ties = exact / 2 + np.roll(exact, 1) / 2
        x = np.concatenate(
            [exact, ties, np.nextafter(ties, np.inf), np.linspace(65500, 65563, 64, dtype="f")]
        )
        found = run("rounding", dtype is not np.float16, len(x) // 64, 64, x, x)
        np.testing.assert_array_equal(found, x.astype(dtype).astype("float32"))


def test_what_it_lacks_is_refused_and_never_skipped(monkeypatch):
    with pytest.raises(Unchecked, match=r"does not know the PTX instruction tcgen05\.fence"):
        translate(SOURCE.replace("cp.async.commit_group", "tcgen05.fence::after_thread_sync"))
    with pytest.raises(Unchecked, match=r"cannot compile it: .*__nanosleep"):
        compiling.kernel_library("void f() { __nanosleep(1); }")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TircostError, match=r"needs g\+\+"):
        compiling.kernel_library("")


def chain(launches):
    """Row sums, and then the reversed sums plus one: a block of the second launch needs other blocks of the first."""
    x, k = te.placeholder((1000, 8), name="x"), te.reduce_axis((0, 8))
    stages = [te.compute((1000,), lambda i: te.sum(x[i, k], k), "sums")]
    stages += [te.compute((1000,), lambda i: stages[0][(999 - i + 300) % 1000] + 1, "shifted")][
        : launches - 1
    ]
    kernel = tvm.IRModule({"main": te.create_prim_func([x, stages[-1]])})
    schedule = tvm.s_tir.Schedule(kernel)
    for each in stages:
        blocks, threads = schedule.split(schedule.get_loops(each.op.name)[0], [None, 32])
        schedule.bind(blocks, "blockIdx.x")
        schedule.bind(threads, "threadIdx.x")
    target = targets.resolve("a100")
    return *launch_plan.lower(schedule.mod, target, {}), MeasureContext(kernel, target).input_sets[:1]


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(emulation, "_WHOLE_STEPS", 0)
    monkeypatch.setattr(emulation, "_SAMPLE_STEPS", 0)


@pytest.mark.usefixtures("all_are_large")
def test_a_sample_brings_the_blocks_of_earlier_launches_that_it_needs():
    source, plan, sets = chain(2)
    ((sample,),) = emulation.outputs_of_source(source, plan, sets)
    arguments = sets[0].arrays()
    right = np.roll(arguments[0].sum(1)[::-1], 300) + 1
    assert {0, 999} < set(sample.places) and len(sample.places) < 100
    np.testing.assert_allclose(sample.values, right[sample.places], atol=1e-5)
    selection = sampling.select(program.Program(source, plan, arguments, [1]), arguments, 1)
    assert len(selection.blocks[0]) < 10


@pytest.mark.usefixtures("all_are_large")
def test_a_block_outside_the_sample_cannot_hide_a_stray_or_missing_write():
    source, plan, sets = chain(1)

    def in_block_17(statement):
        return re.sub(r"(__global__.*\{\n)", rf"\1  if (blockIdx.x == 17) {{\n{statement}\n}}\n", source)

    with pytest.raises(Fault, match=r"out of bounds.* of block \(17,"):
        emulation.outputs_of_source(in_block_17("sums_ptr[-1] = 0;"), plan, sets)
    ((sample,),) = emulation.outputs_of_source(in_block_17("return;"), plan, sets)
    assert set(sample.places) == {*range(32), *range(17 * 32, 18 * 32), *range(992, 1000)}
