"""Kernels as object files, their check in that form, and the file of weights."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx

from tircost import frontends
from tircost.compiler import pipeline
from tircost.compiler.checks import dirty_scratch, kernel_worker
from tircost.compiler.checks.kernels import KernelChecker
from tircost.compiler.objects import ObjectCompiler
from tircost.compiler.packings import PackingCompiler
from tircost.compiler.weight_file import StandIns
from tircost.graph import memory_sharing
from tircost.graph.constant_folding import fold_transposes
from tircost.ir.attributes import TRUSTS_ARGUMENTS
from tircost.ir.tir import kernels_by_name
from tircost.ir.walk import nodes
from tircost.measure import MeasureContext
from tircost.tuning.winner import Proposal
from tircost.verify.reference import rounding_of

RNG = np.random.default_rng(0)


def module(outputs, shape=(4, 8)):
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(shape, "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(outputs(x))
        builder.emit_func_output(result)
    return builder.get()


def test_weights_are_written_as_tvm_writes_them(target, tmp_path):
    large = RNG.standard_normal((90, 64), "float32")
    nearly = large.copy()
    nearly[0, 1] += 1
    arrays = [large, large.copy(), nearly, large.reshape(64, 90), large[:2], large.astype("float64") > 0]
    constants = [
        relax.const(tvm.runtime.tensor(each)) for each in (*arrays, np.tile(large, 2).astype("bfloat16"))
    ]
    mod = relax.get_pipeline("default_build")(module(lambda x: relax.Tuple([x, *constants])))
    stand_ins = StandIns()
    whole, light = (
        relax.build(each, target, relax_pipeline=None).mod for each in (mod, stand_ins.put_into(mod))
    )
    pack = tvm.get_global_func("runtime.ModulePackImportsToTensor")
    stand_ins.write(light, tmp_path / "weights")
    assert pack(light).shape[0] < large.nbytes
    assert (tmp_path / "weights").read_bytes() == pack(whole).numpy().tobytes()


@pytest.mark.parametrize(
    ("dtype", "axes"), [("float32", None), ("bfloat16", [-1, 0, 1]), ("bool", [0, 2, 1])]
)
def test_a_constant_is_transposed_with_no_kernel(dtype, axes, target):
    values = RNG.integers(0, 3, (2, 3, 5)).astype(dtype)
    mod = fold_transposes(module(lambda _: relax.op.permute_dims(relax.const(values), axes)), target)
    assert "permute_dims" not in mod.script()
    np.testing.assert_equal(nodes(mod["main"], tvm.ir.GenericConst)[0].value.numpy(), values.transpose(axes))


def test_only_kernels_that_get_the_librarys_own_tensors_go_unchecked(target):
    mod = relax.get_pipeline("default_build")(module(lambda x: relax.op.abs(relax.op.negative(x))))
    kernels = kernels_by_name(memory_sharing.trust_own_arguments(mod, target))
    assert [name for name, func in kernels.items() if TRUSTS_ARGUMENTS in func.attrs] == ["tir_abs"]


def test_kernels_with_one_hash_do_not_share_their_code(target, tmp_path, monkeypatch):
    mod = relax.get_pipeline("default_build")(module(lambda x: relax.op.abs(relax.op.negative(x))))
    first, second = kernels_by_name(mod).values()
    monkeypatch.setenv("TIRCOST_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tvm_ffi, "structural_hash", lambda _: 1)
    monkeypatch.setattr("tircost.compiler.objects.usable_cores", lambda: 1)
    earlier = ObjectCompiler(target, tmp_path / "earlier", reuse=True)
    files = earlier.compile({"kernel1": first, "kernel2": second, "kernel3": first})
    assert files["kernel1"] == files["kernel3"] != files["kernel2"]
    earlier.keep(files.values())
    later = ObjectCompiler(target, tmp_path / "later", reuse=True).compile({"kernel": second})["kernel"]
    assert later.symbol == files["kernel1"].symbol
    assert later.path.read_bytes() != files["kernel1"].path.read_bytes()


def test_a_schedule_that_is_wrong_crashes_or_counts_on_zeros_is_not_passed(target, tmp_path, monkeypatch):
    def with_stores(change):
        schedule = tvm.s_tir.Schedule(tvm_ffi.structural_map(task.mod["main"], (tirx.BufferStore, change)))
        return Proposal(task, MeasureContext(task.mod, target), schedule)

    def wrong(store):
        return tirx.BufferStore(store.buffer, store.value * tirx.const(1.001, "float32"), list(store.indices))

    def crashing(store):
        return tirx.SeqStmt([store, tirx.Evaluate(tirx.call_extern("int32", "abort"))])

    def unset(store):

        if store.buffer in set(task.mod["main"].params) or not isinstance(store.value, tirx.FloatImm):
            return store
        return tirx.BufferStore(store.buffer, store.buffer[tuple(store.indices)], list(store.indices))

    weight = relax.const(RNG.standard_normal((8, 8), "float32"))
    network = frontends.load(module(lambda x: relax.op.nn.relu(relax.op.matmul(x, weight))), {}, {})
    mod = pipeline.fuse(network, target)
    (task,) = pipeline.tasks_of(mod, target)
    check = KernelChecker(
        mod,
        target,
        ObjectCompiler(target, tmp_path / "objects"),
        PackingCompiler(tmp_path / "packings", False),
        tmp_path,
        False,
    )
    assert check([with_stores(lambda store: store)])[task].matches
    assert [check([with_stores(each)]) for each in (wrong, crashing, unset)] == [{}, {}, {}]

    # Memory that happens to hold zeros gives the right kernel's outputs.
    lucky = kernel_worker.compile_kernel(task.mod, target)
    monkeypatch.setattr(kernel_worker, "compile_kernel", lambda *_, **__: lucky)
    for name in ("silence", "set_threads"):  # They are for a worker.
        monkeypatch.setattr(kernel_worker.kernel_runner, name, lambda *_: None)
    context, rounding = MeasureContext(task.mod, target), rounding_of(task.mod)
    assert kernel_worker._verdict(context, rounding, task.mod, None)
    assert not kernel_worker._verdict(context, rounding, with_stores(unset).schedule.mod, None)
    # So may registers.
    objects = ObjectCompiler(target, tmp_path / "objects").compile({"lucky": task.mod["main"]})
    dirty_scratch.link(objects, library := tmp_path / "lucky.so")
    for is_unset in (False, True):
        compiled = kernel_worker.Compiled(library, "lucky", None, False, uses_unset_registers=is_unset)
        program = with_stores(unset).schedule.mod if kernel_worker.needs_program(compiled) else None
        verdict = kernel_worker._verdict(context, rounding, program, compiled)
        assert (verdict is None) == is_unset
