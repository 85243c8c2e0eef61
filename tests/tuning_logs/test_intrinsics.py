import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import tuning_logs

CACHED_START = """
import sys
from tuning_logs import intrinsics

intrinsics.load()
import tvm
from tvm.s_tir import TensorIntrin, meta_schedule

meta_schedule.TuneContext()
for name in ("wmma_fill_16x16x16_f32", "dot_16x4_vnni", "dot_4x4_i8i8s32_sdot"):
    TensorIntrin.get(name)
assert not [name for name in sys.modules if name.startswith("tvm.s_tir.tensor_intrin.")]

from tvm.s_tir.tensor_intrin.x86 import VNNI_DOT_16x4_INTRIN

TensorIntrin.get(VNNI_DOT_16x4_INTRIN)
try:
    tvm.get_global_func("tirx.tensor_intrin.register_rvv_isa_intrinsics")(tvm.target.Target("llvm"), True)
except RuntimeError as error:
    assert "`v` extension" in str(error)
    print("called")
"""


@pytest.mark.slow
def test_a_cached_start_parses_nothing_and_own_imports_still_work():
    def run(code):
        root = Path(tuning_logs.__file__).parent.parent
        return subprocess.run(
            [sys.executable, "-c", code], cwd=root, check=True, stdout=subprocess.PIPE
        ).stdout

    from _tircost_base.files import cache_dir

    if not any(cache_dir().glob("intrinsics-*")):
        run("from tuning_logs import intrinsics; intrinsics.load()")
    assert run(CACHED_START) == b"called\n"


def test_tvm_still_needs_the_workaround():
    from tvm.s_tir.meta_schedule import tune_context
    from tvm.tirx.script.parser import entry

    assert "import tvm.s_tir.tensor_intrin" in inspect.getsource(tune_context)
    assert "inspect.stack()" in inspect.getsource(entry.prim_func)
