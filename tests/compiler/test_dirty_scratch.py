"""The library that checks a network's kernels gives them no scratch memory that is zero by luck."""

import numpy as np
import pytest
import tvm

from _tircost_base.workers import Worker
from tircost.compiler.checks import dirty_scratch
from tircost.compiler.objects import ObjectCompiler
from tircost.measure.kernel_runner import set_threads

# Each row sets one element of its scratch buffer, and reads another.
PEEK = """
@T.prim_func(s_tir=True)
def main(places: T.Buffer((2, 2), "int32"), found: T.Buffer((2,), "uint8")):
    for row in T.{loop}(2):
        scratch = T.alloc_buffer(({size},), "uint8")
        scratch[places[row, 0]] = T.uint8(1)
        found[row] = scratch[places[row, 1]]
"""


def peeked(library, places):
    set_threads(2)
    found = tvm.runtime.tensor(np.zeros(2, "uint8"))
    dirty_scratch.kernel(library, "peek")(tvm.runtime.tensor(np.array(places, "int32")), found)
    return found.numpy().tolist()


@pytest.mark.parametrize("loop", ["serial", "parallel"])
@pytest.mark.parametrize("size", [512, 1 << 22], ids=["stack", "heap"])
def test_scratch_that_was_never_set_is_not_zero(loop, size, target, tmp_path):
    kernel = tvm.script.from_source(PEEK.format(loop=loop, size=size), {"T": tvm.script.tirx})
    dirty_scratch.link(ObjectCompiler(target, tmp_path).compile({"peek": kernel}), tmp_path / "peek.so")
    with Worker() as worker:
        assert worker.call(peeked, tmp_path / "peek.so", [[3, 3], [5, size - 9]]) == [1, 77]
        assert worker.call(peeked, tmp_path / "peek.so", [[3, 100], [5, 5]]) == [77, 1]


SUMS = """
@T.prim_func(s_tir=True)
def main(terms: T.Buffer((300, 8)), found: T.Buffer((8,))):
    sums = T.alloc_buffer((8,))
    {start}
    for k in range(300):
        for lane in T.vectorized(8):
            sums[lane] = sums[lane] + terms[k, lane]
    for lane in T.vectorized(8):
        found[lane] = sums[lane]
"""


def test_sums_in_registers_that_have_no_first_value_are_noticed(target, tmp_path):
    """No memory holds them, and a register is often zero too."""
    starts = {"set": "for lane in T.vectorized(8): sums[lane] = 0", "unset": "T.evaluate(0)"}
    kernels = {name: tvm.script.from_source(SUMS.format(start=each)) for name, each in starts.items()}
    with ObjectCompiler(target, tmp_path) as compiler:
        files = compiler.try_to_compile(kernels)
    assert len(files) == 2 and compiler.with_unset_registers == {files["unset"]}
