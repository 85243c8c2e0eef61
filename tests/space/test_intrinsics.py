"""Bytes times bytes: VNNI in any layout, and which of stock's intrinsics are kept."""

from random import Random

import pytest
import tvm
from tvm import te, topi

from tircost import kernels, targets
from tircost.measure import MeasureContext
from tircost.measure.building import compile_kernel
from tircost.measure.checking import verdict_on
from tircost.space.space import Space
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module

X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}


def matmul(weight_shape, read):
    a, b = te.placeholder((6, 32), "uint8"), te.placeholder(weight_shape, "int8", "B")
    k = te.reduce_axis((0, 32))
    c = te.compute(
        (6, 48), lambda i, j: te.sum(a[i, k].astype("int32") * read(b, j, k).astype("int32"), k), "C"
    )
    return as_module(te.create_prim_func([a, b, c]))


def packed_matmul():
    return matmul((3, 8, 16, 4), lambda b, j, k: b[j // 16, k // 4, j % 16, k % 4])


def convolution():
    x, w = te.placeholder((1, 6, 6, 8), "uint8"), te.placeholder((3, 3, 8, 16), "int8", "W")
    func = te.create_prim_func([x, w, topi.nn.relu(topi.nn.conv2d_nhwc(x, w, 1, 1, 1, "int32"))])
    return as_module(func.with_attr("layout_free_buffers", [1]))


KERNELS = {
    "n by k": lambda: matmul((48, 32), lambda b, j, k: b[j, k]),
    "k by n": lambda: matmul((32, 48), lambda b, j, k: b[k, j]),
    "convolution": convolution,
}


@pytest.mark.parametrize("name", KERNELS)
def test_vnni_is_used_whatever_the_weight_s_layout(name, capfd):
    mod, target = KERNELS[name](), targets.resolve(X86 | {"mcpu": "cascadelake"}, 2)
    form = forms(mod, target)[-1].mod
    candidate = next(Space(form, target).random(Random(0)))
    assert "vpdpbusd" in compile_kernel(candidate.mod, target).inspect_source("asm")
    verdict = verdict_on(MeasureContext(mod, target), candidate.schedule, form=form)
    assert verdict.matches or (targets.why_not_here(target) and verdict.words.endswith("it matches"))
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("target", "kernel"),
    [
        (X86 | {"mcpu": "skylake-avx512"}, "n by k"),
        (X86 | {"mcpu": "alderlake"}, "n by k"),
        ({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+dotprod"]}, "k by n"),
        ({"kind": "llvm", "mtriple": "riscv64-linux-gnu", "mattr": ["+v"]}, "matmul:64x64x64,layout=nt"),
    ],
)
def test_an_intrinsic_that_is_wrong_or_does_not_fit_gives_way_to_loops_in_silence(target, kernel, capfd):
    space = Space(
        KERNELS[kernel]() if kernel in KERNELS else kernels.load(kernel), targets.resolve(target, 1)
    )
    assert space.last_resort is None
    assert not any("auto_tensorize" in str(sketch.trace) for sketch in space.sketches)
    assert not capfd.readouterr().err


def test_stock_s_dot_products_are_tried_on_a_weight_that_is_packed_for_them():
    space = Space(packed_matmul(), targets.resolve(X86 | {"mcpu": "cascadelake"}, 1))
    assert any("auto_tensorize" in str(sketch.trace) for sketch in space.sketches)


def test_llvm_still_refuses_stock_s_vnni():
    from tuning_logs import intrinsics

    intrinsics.load()
    if tvm.target.codegen.llvm_version_major() >= 22:
        stock = tvm.s_tir.tensor_intrin.x86.dot_product_16x4_u8i8i32_vnni
        with pytest.raises(Exception, match="vpdpbusd"):
            tvm.tirx.build(as_module(stock), targets.resolve(X86 | {"mcpu": "cascadelake"}))
