"""Tails, crowded cache sets and streams, on nests whose values can be worked out by hand."""

import numpy as np
import pytest
import tvm
from tvm.s_tir import Schedule

import featurize
from featurize.features import CPU_DETAIL_COLUMNS
from tircost import kernels

ZEN3, ZEN5 = ({"kind": "llvm", "mcpu": each, "num-cores": 1} for each in ("znver3", "znver5"))


def tiled(rows, columns, depth=64, tile=(6, 2, 8)):
    schedule = Schedule(kernels.load(f"matmul:{rows}x{columns}x{depth}"))
    i, j, k = schedule.get_loops("C")
    (band, row), (panel, vector, lane) = (
        schedule.split(i, [None, tile[0]]),
        schedule.split(j, [None, *tile[1:]]),
    )
    schedule.reorder(panel, band, k, row, vector, lane)
    for loop in (panel, band):
        schedule.annotate(loop, "pragma_loop_partition_hint", 1)
    schedule.unroll(row)
    schedule.unroll(vector)
    schedule.vectorize(lane)
    return schedule


def main_store(program, target=ZEN3):
    rows = featurize.extract(program, target)
    return rows.loc[rows.work.idxmax()]


def script(shape, *lines):
    head = f"@T.prim_func(s_tir=True)\ndef main(A: T.Buffer({shape}, 'float32'), B: T.Buffer((4096,), 'float32')):\n"
    return tvm.script.from_source(
        head + "".join(f"{'    ' * (at + 1)}{line}\n" for at, line in enumerate(lines))
    )


def column_sums(pitch, rows=64):
    return script((rows, pitch), "for j in range(128):", f"for i in range({rows}):", "B[j] = B[j] + A[i, j]")


def test_whole_tiles_have_no_tail():
    row = main_store(tiled(24, 48))
    assert (row.ragged_loops, row.vector_tail, row.tail_moves, row.tail_waits) == (0, 0, 0, 0)
    assert (row.tile_use, row.smallest_tile, row.peeled_code) == (1, 12, 12)


def test_ragged_rows_and_vectors_are_counted():
    """20 rows end in a tile of 2. 39 columns are 5 vectors, and the last panel has only the one of 7 lanes."""
    row = main_store(tiled(20, 39))
    assert (row.ragged_loops, row.vector_tail, row.vector_tail_share) == (3, 7, 1 / 5)
    assert row.tile_use == pytest.approx(20 / 24 * 39 / 48)
    assert row.smallest_tile == 2 * 7 / 8
    assert row.tail_moves == pytest.approx((3 - 7 / 8) / 5)  # 4, 2 and 1 lanes.
    # A quarter of the tiles lack 4 of 8 sums, and a third lack 2.
    assert row.tail_waits == pytest.approx((4 / 4 + 2 / 3) / (12 * row.tile_use))


def test_rows_a_page_apart_crowd_one_set():
    crowded, spread = main_store(column_sums(1024)), main_store(column_sums(1040))
    assert (crowded.body_ways, spread.body_ways, crowded.hot_loop_way_fill) == (64, 1, 64 / 8)
    # Each of a line's 16 elements fetches it again.
    misses = [row.l1_read_miss_rate * row.estimated_ns * 3.2 for row in (crowded, spread)]
    assert misses == pytest.approx([128 * 64, 128 * 64 / 16])
    assert main_store(column_sums(1024), ZEN5).hot_loop_way_fill == 64 / 12


def test_streams_are_the_rows_that_take_turns():
    def row_sums(rows):
        loops = f"for o, k in T.grid({1024 // rows}, 512):", f"for i in T.unroll({rows}):"
        return main_store(
            script((1024, 512), *loops, f"B[o * {rows} + i] = B[o * {rows} + i] + A[o * {rows} + i, k]")
        )

    few, many = row_sums(4), row_sums(32)
    assert [few.miss_streams, many.miss_streams] == pytest.approx([4, 32], rel=0.02)
    assert few.miss_stride == pytest.approx(4, rel=0.02)
    assert few.l1_read_start_rate < few.l1_read_miss_rate / 16
    assert many.l1_read_start_rate == pytest.approx(many.l1_read_miss_rate)


@pytest.mark.parametrize("offset, share", [(0, 0), (8, 0), (4, 1 / 4), (1, 7 / 16)])
def test_a_shifted_vector_straddles_lines(offset, share):
    loops = "for i in range(512):", "for j in T.vectorized(8):"
    row = main_store(script((4112,), *loops, f"B[i * 8 + j] = A[i * 8 + j + {offset}]"))
    assert row.split_load_rate * row.estimated_ns * 3.2 == pytest.approx(512 * share)
    assert row.split_store_rate == 0


def test_each_kind_of_cpu_keeps_its_number():
    """Stored models know them by these."""
    names = {"x86-64": 0, "znver1": 1, "znver3": 2, "znver4": 3, "znver5": 4, "sapphirerapids": 7}
    kernel = kernels.load("matmul:8x8x8")
    assert {name: main_store(kernel, {"kind": "llvm", "mcpu": name}).cpu_kind for name in names} == names


def test_they_are_zero_on_a_gpu_and_finite_for_an_empty_loop():
    assert not featurize.extract(tiled(20, 39), "nvidia/nvidia-a100")[CPU_DETAIL_COLUMNS].to_numpy().any()
    empty = script((8,), "for i, j in T.grid(4, 0):", "B[j] = A[j]")
    assert np.isfinite(featurize.extract(empty, ZEN3)[CPU_DETAIL_COLUMNS].to_numpy()).all()
