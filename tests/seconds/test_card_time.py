"""The parts of `card_ns`, on kernels whose answer is known, and what the shipped GPU model makes of them."""

import itertools
import random

import numpy as np
import pytest
from tvm.s_tir import Schedule

import featurize
from costmodel import Ranker
from costmodel.data import inputs
from featurize.features.card_time import CARD_CAUSES
from featurize.formula_compiler import compute
from featurize.frames import batches
from tircost import kernels, targets
from tircost.space.rules.stock import Stock
from tircost.space.space import Space

LARGE = "matmul:4096x4096x4096,layout=nt,dtype=float16"


def largest(program, target, name):
    """Of a step that is no column of the frame."""
    return compute(next(batches(program, target, None)).statements, (name,))[0].max()


def tiled(rows, columns, size=1024):
    """A matmul in which each of a block's 64 threads sums a tile of its own."""
    schedule = Schedule(kernels.load(f"matmul:{size}x{size}x{size}"))
    i, j, k = schedule.get_loops("C")
    (i0, i1, i2), (j0, j1, j2) = schedule.split(i, [None, 8, rows]), schedule.split(j, [None, 8, columns])
    schedule.reorder(i0, j0, i1, j1, k, i2, j2)
    schedule.bind(schedule.fuse(i0, j0), "blockIdx.x")
    schedule.bind(threads := schedule.fuse(i1, j1), "threadIdx.x")
    schedule.reverse_compute_at(schedule.cache_write("C", 0, "local"), threads)
    return schedule


def guess(kernel, card):
    return Space(kernels.load(kernel), targets.resolve(card)).first(1)[0].schedule


@pytest.fixture(scope="module")
def on_tensor_cores():
    space = Space(kernels.load(LARGE), targets.resolve("a100"))
    return [each.schedule for each in (*space.first(1), *itertools.islice(space.random(random.Random(0)), 7))]


def test_a_tile_too_large_to_unroll_lies_in_memory():
    assert [largest(tiled(side, side), "a100", "sums_in_memory") for side in (8, 32)] == [0, 1]
    shares = [featurize.extract(tiled(side, side), "a100").card_spills_share.max() for side in (8, 32)]
    assert shares[0] == 0 and shares[1] > 0.1


def test_the_causes_add_up_and_a_cpu_has_none():
    rows = featurize.extract(tiled(8, 8), "l4")
    np.testing.assert_allclose(rows[[f"card_{cause}_share" for cause in CARD_CAUSES]].sum(axis=1), 1)
    on_cpu = featurize.extract(kernels.load("matmul:8x8x8"))
    assert on_cpu.card_ns.equals(on_cpu.estimated_ns)
    assert "rate.card_ns" in inputs.input_names(rows)
    assert not [name for name in inputs.input_names(on_cpu) if "card_" in name]


def test_a_kernel_that_reads_its_rows_three_times_fetches_them_once():
    program, moved = guess("softmax:8192x4096", "a100"), 2 * 4 * 8192 * 4096
    for card in ("a100", "l4"):
        least_ns = moved / featurize.machine(card).gpu.bandwidth
        assert 1 < featurize.extract(program, card).card_ns.sum() / least_ns < 1.4


def test_an_operand_that_the_l2_cache_cannot_hold_comes_again_for_each_wave():
    program, operand_bytes = tiled(8, 8, size=2048), 4 * 2048**2
    assert largest(program, "b200", "memory_bytes") < operand_bytes / 10
    assert largest(program, "rtx3070", "memory_bytes") > 3 * operand_bytes


def test_tensor_cores_run_at_their_cards_rate(on_tensor_cores):
    """The faster they are, the more the fetches count. On an H100, wmma took 3.2 times the peak's time."""
    for card, (least, most) in {"a100": (1, 1.8), "rtx3090": (1, 1.4), "h200": (2, 3.2)}.items():
        rows = featurize.extract(on_tensor_cores, card).groupby("candidate")[["card_ns", "peak_ns"]].sum()
        assert least < (rows.card_ns / rows.peak_ns).min() < most


def test_a_pipelined_fetch_is_asynchronous_with_or_without_a_padding(on_tensor_cores):
    assert [largest(on_tensor_cores[0], card, "is_async") for card in ("a100", "t4")] == [1, 0]
    padded = guess("conv2d:8x30x30x128x128,dtype=float16,layout=nhwc", "a100")
    assert (largest(padded, "a100", "joined_lanes"), largest(padded, "a100", "awaited_fetch")) == (8, 0)


@pytest.mark.parametrize("card", ["a100", "l40s", "h200"])
def test_the_shipped_model_puts_large_tiles_on_tensor_cores_first(on_tensor_cores, card):
    plain = Space(kernels.load(LARGE), targets.resolve("sm_60"), [Stock()]).random(random.Random(0))
    plain = [each.schedule for each in itertools.islice(plain, 2)]
    ranker = Ranker.pretrained(card)
    scores = ranker.predict(on_tensor_cores, card)
    assert scores.min() > ranker.predict(plain, card).max()
    assert featurize.extract(on_tensor_cores[scores.argmax()], card).blocks.max() <= (4096 // 128) ** 2
