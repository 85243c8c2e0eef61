"""Seeded random programs and real schedules, against the interpreter in conftest.py."""

import os
import random
from itertools import islice

import pytest
import tvm
from tvm.s_tir import transform as s_tir
from tvm.tirx import transform as tirx

import featurize
from tircost import kernels
from tircost.space.space import Space

PROGRAMS = int(os.environ.get("TIRCOST_RANDOM_PROGRAMS", 120))
HEADER = (
    "@T.prim_func(s_tir=True)\n"
    'def main(A: T.Buffer((9000,), "float32"), B: T.Buffer((40, 12), "float32"),'
    ' C: T.Buffer((6, 5, 8), "float32")):\n'
)
RANKS = {"A": 1, "B": 2, "C": 3}


class Author:
    """Writes TVMScript. Indices may leave their buffers: the counts are of flat offsets all the same."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), 0

    def affine(self, scope):
        chosen = self.rng.sample(scope, self.rng.randint(1, min(len(scope), 3)))
        terms = [
            f"{name} * {self.rng.choice([1, 1, 1, 2, 3, 4, 6, 8, 12, 50, -1, -2, -5])}" for name in chosen
        ]
        return f"({' + '.join(terms)} + {self.rng.choice([0, 0, 0, 1, 2, -1, 7, 4000])})"

    def index(self, scope, depth=2):
        rng = self.rng
        if not depth or rng.random() < 0.55:
            return self.affine(scope) if rng.random() < 0.7 else rng.choice(scope)
        a, b, n = self.index(scope, depth - 1), self.index(scope, depth - 1), rng.choice([2, 3, 4, 6, 8])
        return rng.choice([
            f"({a} // {n})", f"({a} % {n})", f"({a} // {n} * 5 + {a} % {n})", f"({a} % {2 * n} // 2 + {b})",
            f"T.min({a}, {b})", f"T.max({a}, {n})", f"({a} * {rng.choice(scope)})", f"T.truncdiv({a}, {n})",
            f"T.truncmod({a}, {n})", f"T.Select({self.condition(scope, 0)}, {a}, {b})", f"({a} >> 1)",
            f"({a} & {n - 1})", f"({a} ^ {b})", f"({a} // -{n})",
        ])  # fmt: skip

    def condition(self, scope, depth=2):
        rng = self.rng
        if depth and rng.random() < 0.4:
            a, b = self.condition(scope, depth - 1), self.condition(scope, depth - 1)
            return rng.choice([f"({a} and {b})", f"({a} or {b})", f"(not {a})"])
        test = rng.choice(["<", "<", "<=", ">", ">=", "==", "!="])
        return f"({self.index(scope, min(depth, 1))} {test} {rng.choice([0, 1, 2, 3, 5, 9, 20, scope[0]])})"

    def access(self, scope):
        name = self.rng.choice("AABC")
        return f"{name}[{', '.join(self.index(scope) for _ in range(RANKS[name]))}]"

    def value(self, scope):
        loads = [self.access(scope) for _ in range(self.rng.randint(1, 3))]
        if self.rng.random() < 0.3:
            loads.append(
                f"T.if_then_else({self.condition(scope)}, {self.access(scope)}, {self.access(scope)})"
            )
        return " + ".join(loads)

    def body(self, scope, depth):
        return [
            f"    {line}"
            for _ in range(self.rng.choice([1, 1, 1, 2]))
            for line in self.statement(scope, depth)
        ]

    def statement(self, scope, depth):
        rng, luck = self.rng, self.rng.random()
        self.names += 1
        name = f"v{self.names}"
        if not scope or (depth and luck < 0.6):
            bounds = [str(rng.choice([1, 2, 3, 4, 6, 7, 8, 12, 24]))] * 6 + ["2, 9"]
            if scope:
                outer = rng.choice(scope)
                bounds += [f"{outer} % 7 + 1", f"5 - {outer} % 9", f"{outer} % 4, 6"]
            return [f"for {name} in range({rng.choice(bounds)}):", *self.body([*scope, name], depth - 1)]
        if depth and luck < 0.8:
            lines = [f"if {self.condition(scope)}:", *self.body(scope, depth - 1)]
            return lines + (["else:", *self.body(scope, depth - 1)] if rng.random() < 0.5 else [])
        if depth and luck < 0.87:
            return [
                f"{name}: T.let[T.int32] = {self.index(scope)}",
                *self.statement([*scope, name], depth - 1),
            ]
        return [f"{self.access(scope)} = {self.value(scope)}"]


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_programs(seed, check_exact):
    check_exact(tvm.script.from_source(HEADER + "\n".join(Author(seed).body([], 4))))


@pytest.mark.parametrize("seed", range(20))
def test_strides_of_affine_accesses(seed):
    rng = random.Random(seed)
    extents = [rng.choice([1, 2, 5]) for _ in "ijk"]
    rows, columns = ([rng.choice([0, 0, 1, 2, -1, -3]) for _ in "ijk"] for _ in range(2))
    row, column = (
        " + ".join(f"{v} * {c}" for v, c in zip("ijk", each, strict=True)) for each in (rows, columns)
    )
    text = f"    for i, j, k in T.grid(*{extents}):\n        A[0] = B[20 + {row}, 6 + {column}]"
    steps = [abs(r * 12 + c) for r, c, extent in zip(rows, columns, extents, strict=True) if extent > 1]
    found = featurize.accesses(tvm.script.from_source(HEADER + text)).loc[0, 0, "B"]
    assert found.stride == next((step for step in reversed(steps) if step), 0)
    assert found.innermost_stride == (steps[-1] if steps else 0)


CPU = {"kind": "llvm", "mcpu": "znver3", "num-cores": 4}
GPU = {"kind": "cuda", "arch": "sm_80", "max_threads_per_block": 1024, "max_shared_memory_per_block": 49152}
COMPACT = [s_tir.LowerInitBlock, s_tir.PlanAndUpdateBufferAllocationLocation, s_tir.ConvertBlocksToOpaque]
COMPACT += [s_tir.CompactBufferAllocation]


def through(passes, mod):
    for make in passes:
        mod = make()(mod)
    return mod


def candidates(spec, target, count=4):
    space = Space(kernels.load(spec), tvm.target.Target(target))
    return [each.schedule.mod for each in islice(space.random(random.Random(0)), count)]


SPECS = ["conv2d:1x7x7x4x8", "conv2d:1x9x9x3x8,layout=nchw,stride=2", "matmul:12x20x18,then=bias+relu"]


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("spec", [*SPECS, "softmax:6x40"])
@pytest.mark.slow
def test_real_schedules_before_and_after_lowering(spec, target, check_exact):
    lowering = [
        *COMPACT,
        s_tir.UnifyThreadBinding,
        s_tir.LowerOpaqueBlock,
        tirx.FlattenBuffer,
        tirx.VectorizeLoop,
    ]
    mods = candidates(spec, target)
    assert mods
    for mod in mods:
        check_exact(mod["main"], target)
        with tvm.target.Target(target):
            check_exact(through(lowering, mod)["main"], target)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("spec", SPECS)
def test_allocated_buffers_are_as_tvm_compacts_them(spec, target):
    # The walker leaves flat buffers as they are declared.
    flattening = [*COMPACT, s_tir.InjectSoftwarePipeline, s_tir.LowerOpaqueBlock, tirx.FlattenBuffer]
    for mod in candidates(spec, target):
        ours, compacted = (featurize.accesses(each, target) for each in (mod, through(flattening, mod)))
        sizes = [each.allocated_bytes.groupby("buffer").max().to_dict() for each in (ours, compacted)]
        assert sizes[0] == sizes[1], mod.script()
        if len(ours) == len(compacted):  # A pipeline repeats its stores.
            # A flat allocation of one element may have been a 0-dim buffer, and has stride 1 as that does.
            expected = ours.innermost_stride.mask(ours.allocated_bytes == ours.element_bytes, 1)
            assert expected.tolist() == compacted.innermost_stride.tolist(), mod.script()
