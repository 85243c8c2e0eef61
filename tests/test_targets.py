import platform

import pytest
import tvm

import featurize
import tircost
from _tircost_base import host_cpu
from tircost import TircostError, targets
from tircost.search.strategy import Effort

SKYLAKE = {"kind": "llvm", "mcpu": "skylake"}
SPELLINGS = [
    (
        SKYLAKE,
        ["llvm -mcpu=skylake", "LLVM --mcpu skylake", "llvm -mcpu = skylake\n", "skylake", str(SKYLAKE)],
    ),
    (SKYLAKE, ['\'{"kind": "llvm", "mcpu": "skylake",}\'', "{\u201ckind\u201d: 'llvm', 'mcpu': 'skylake'}"]),
    (
        {"kind": "llvm", "mtriple": "arm64-linux-gnu", "mattr": ["+neon", "+dotprod"], "num-cores": 4},
        ["llvm -mtriple=arm64-linux-gnu -mattr=+neon, +dotprod -num-cores 4"],
    ),
    ("nvidia/nvidia-h100", ["h100", " H100 ", "NVIDIA H100", "nvidia/h100", '"nvidia/nvidia-h100"']),
    ("nvidia/geforce-rtx-3070", ["RTX 3070", "rtx3070", "NVIDIA GeForce RTX 3070"]),
    ({"kind": "cuda", "arch": "sm_80"}, ["cuda -arch=sm_80", "sm_80", "SM80", "cuda:sm_80"]),
]


@pytest.mark.parametrize(("clean", "typed"), [(clean, each) for clean, typed in SPELLINGS for each in typed])
def test_a_target_as_typed_is_the_clean_one(clean, typed):
    assert targets.same(targets.resolve(typed), targets.resolve(clean))
    assert featurize.machine(typed) == featurize.machine(clean)


AVX2 = "sse sse2 pni ssse3 sse4_1 sse4_2 popcnt avx avx2 bmi1 bmi2 f16c fma abm movbe sse4a"
AVX512 = f"{AVX2} avx512f avx512bw avx512cd avx512dq avx512vl avx512_vnni"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's flags")
@pytest.mark.parametrize(
    ("name", "flags", "options", "runs", "does_not_run"),
    [
        ("generic", "sse sse2", {"mcpu": "x86-64"}, "x86-64", "x86-64-v2"),
        ("generic", AVX2, {"mcpu": "x86-64-v3"}, "znver3", "x86-64-v4"),
        ("k8", AVX2, {"mcpu": "x86-64-v3"}, "haswell", "alderlake"),
        ("generic", AVX512, {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]}, "cascadelake", "icelake-server"),
    ],
)
def test_a_cpu_that_llvm_does_not_know_goes_by_its_flags(
    name, flags, options, runs, does_not_run, monkeypatch
):
    monkeypatch.setattr(tvm.target.codegen, "llvm_get_system_cpu", lambda: name)
    monkeypatch.setattr(host_cpu, "cpuinfo", lambda field: flags if field == "flags" else "")
    for spelling in ("native", "llvm -mcpu=native"):
        assert targets.same(targets.resolve(spelling, 1), targets.resolve({"kind": "llvm"} | options, 1))
    assert [targets.why_not_here(targets.resolve(each)) for each in ("native", runs)] == [None, None]
    assert "lacks" in targets.why_not_here(targets.resolve(does_not_run))


def test_native_in_any_case():
    assert targets.same(targets.resolve(" Native "), targets.resolve())


@pytest.mark.parametrize(
    "bad", ["", "h10", "llvm -mtriple=vax", "llvm -mcpu=zen99", "{'kind': }", "ext_dev", 5]
)
def test_a_mistake_gets_one_line(bad):
    with pytest.raises(TircostError) as refusal:
        targets.resolve(bad)
    assert "\n" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore:the pretrained model")
@pytest.mark.parametrize(
    "target", [*sorted(tvm.target.Target.list_kinds()), "llvm -mtriple=riscv64-linux-gnu -mattr=+v"]
)
@pytest.mark.slow
def test_each_kind_of_target_gives_a_checked_schedule_or_a_refusal(target, tmp_path):
    options = {"work_dir": tmp_path, "trials": 0, "effort": Effort(first=2, generations=0)}
    if target in ("composite", "ext_dev", "test", "trn"):
        with pytest.raises(TircostError, match="neither a CPU nor a GPU"):
            tircost.tune("matmul:8x8x32,layout=nt", target, **options)
    else:
        assert tircost.tune("matmul:8x8x32,layout=nt", target, **options).checked


@pytest.mark.parametrize("target", ["c", "hexagon", "opencl", "raspberry-pi/4b-aarch64"])
def test_a_target_that_cannot_be_timed_here_is_refused(target, cli, tmp_path):
    if targets.why_not_here(targets.resolve(target)) is None:
        pytest.skip("this machine runs it")
    done = cli("tune", "matmul:8x8x8", "--target", target, "--trials", 1, "--work-dir", tmp_path)
    assert (done.returncode, done.stderr.count("\n"), "--trials 0" in done.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    ("cpus", "files", "cores"),
    [
        (range(4), {}, 4),
        (
            range(4),
            {f"system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 2},{n % 2 + 2}" for n in range(4)},
            2,
        ),
        ([0, 2], {f"system/cpu/cpu{n}/topology/thread_siblings_list": "0,2" for n in (0, 2)}, 1),
        (range(8), {"cpu_atom/cpus": "2-6,7"}, 2),
        ([4, 5, 6], {"cpu_atom/cpus": "2-7"}, 3),
        (
            range(4),
            {f"system/cpu/cpu{n}/cpu_capacity": c for n, c in enumerate(["380", "870", "870", "1024"])},
            3,
        ),
    ],
)
def test_only_fast_physical_cores_count(cpus, files, cores, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_cpu.fast_cores(cpus, tmp_path) == cores
