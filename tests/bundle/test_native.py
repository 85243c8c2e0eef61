"""The whole round trip, for real, on this machine's CPU."""

import json
import lzma
import shutil
import subprocess

import pytest

import tuning_logs
from tircost.bundle import export_bundle, export_corpus, import_bundle
from tircost.bundle.runner.store import Bundle, read_results
from tircost.ir.tir import program_key

DENSE = "dense:16x32x24"  # Its weight may change layout, so that the timed code is not the checked code.
SCALED = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((32,), "bfloat16"), scale: T.float32, B: T.Buffer((32,), "float32")):
    for i in range(32):
        with T.sblock("B"):
            v = T.axis.spatial(32, i)
            B[v] = T.Cast("float32", A[v]) * scale
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "bundle"
    export_bundle([DENSE], "native", folder, candidates=5, cores=1)
    return folder


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "a bundle")


def results(bundle):
    return read_results(bundle / "results.jsonl")


def test_results_become_a_log_that_stock_tvm_opens(bundle, run_py, cli, tmp_path):
    from tvm.s_tir.meta_schedule.database import JSONDatabase

    done = run_py(bundle)
    assert done.returncode == 0, done.stderr
    assert done.summary == {"candidates": 5, "compiled": 5, "ran": 5, "failed": {}, "left": 0}
    (row,) = json.loads(cli("bundle", "import", bundle, "-o", tmp_path / "log", "--json").stdout)
    assert (row["workload"], row["added"], row["failed"]) == (DENSE, 5, 0)

    log = tuning_logs.read(tmp_path / "log")
    assert log.records["seconds"].between(1e-8, 1e-2).all()
    assert set(log.records["device"]) == {result["device"] for result in results(bundle).values()} != {""}
    exported_keys = [entry["key"] for entry in Bundle(bundle).shards()[0].candidates]
    assert [program_key(schedule.mod) for schedule in log.schedules()] == exported_keys
    assert len(JSONDatabase(work_dir=str(tmp_path / "log"))) == 5

    again = import_bundle(bundle, tmp_path / "log")
    assert (again["added"][0], again["already"][0], len(tuning_logs.read(tmp_path / "log"))) == (0, 5, 5)


def test_a_corpus_has_guesses_and_variants_and_resumes(run_py, tmp_path):
    folder, spec = tmp_path / "corpus", "softmax:8x64"
    added = [export_corpus([spec], "native", folder, candidates=2, cores=1)["added"][0] for _ in range(2)]
    assert added[0] >= 4 and added[1] == 0
    assert run_py(folder).summary["ran"] == added[0]
    assert all(len(each["seconds"]) == 2 for each in results(folder).values())
    import_bundle(folder, tmp_path / "log")
    notes = tuning_logs.read(tmp_path / "log").notes()
    assert {(each["kernel"], each["origin"]) for each in notes} == {(spec, "guess"), (spec, "random")}
    assert 0 < sum("variant" in each and "original" in each for each in notes) < len(notes)


def test_with_no_right_outputs_a_candidate_must_agree_with_the_first(bundle, run_py):
    (path,) = bundle.glob("workloads/*")
    workload = json.loads(lzma.decompress(path.read_bytes()))
    del workload["outputs"]
    path.write_bytes(lzma.compress(json.dumps(workload).encode()))
    (path,) = bundle.glob("candidates/*.json.xz")
    entries = json.loads(lzma.decompress(path.read_bytes()))
    entries[3]["checked"] = entries[3]["timed"] | {"sources": [0, 9, 2]}  # Its weights are all zero.
    path.write_bytes(lzma.compress(json.dumps(entries).encode()))
    assert run_py(bundle).summary["failed"] == {"wrong_output": 1}


@pytest.mark.slow
def test_rounds_never_repeat_a_candidate(bundle, run_py, cli, tmp_path):
    export = ("bundle", "export", DENSE, "--target", "native", "--cores", 1, "--json", "--candidates")
    log = tmp_path / "log"
    assert json.loads(cli(*export, 5, "-o", bundle).stdout)[0]["added"] == 0
    run_py(bundle)
    import_bundle(bundle, log)
    # The same seed in a new folder, then the model's picks in the first one.
    for folder, more in ((tmp_path / "second", ()), (bundle, ("--best",))):
        assert json.loads(cli(*export, 2, "-o", folder, "--log", log, *more).stdout)[0]["added"] == 2
        assert run_py(folder).summary["failed"] == {}
        assert import_bundle(folder, log)["added"][0] == 2
    merged = tuning_logs.read(log)
    assert len({program_key(schedule.mod) for schedule in merged.schedules()}) == 9
    assert [notes["origin"] for notes in merged.notes()] == ["random"] * 7 + ["model"] * 2


def test_scalars_bfloat16_and_index_buffers_reach_the_kernel(run_py, tmp_path):
    (tmp_path / "scaled.py").write_text(SCALED)
    workloads = [tmp_path / "scaled.py", "scatter_nd:16x8x5", "sparse_dense:8x16x16", "pad_layout:5x7"]
    export_bundle(workloads, "native", tmp_path / "bundle", candidates=1, cores=1)
    assert run_py(tmp_path / "bundle").summary["ran"] == 4


def test_a_run_resumes_after_a_torn_line(bundle, run_py):
    assert run_py(bundle, "--first", 3).summary["ran"] == 3
    path = bundle / "results.jsonl"
    *whole, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(whole) + last[:30])
    assert run_py(bundle).summary["ran"] == 5
    assert path.read_bytes().startswith(b"".join(whole))
    assert len(path.read_bytes().splitlines()) == 6


def test_a_run_in_which_nothing_ran_fails(bundle, run_py):
    done = run_py(bundle, "--time-limit", 0.001)
    assert (done.returncode, done.summary["ran"], done.summary["left"]) == (1, 0, 5)


@pytest.mark.slow
def test_a_crash_a_hang_or_a_wrong_output_costs_one_candidate(bundle, run_py, tmp_path):
    (shard,) = Bundle(bundle).shards()
    bodies = ["*(volatile int*)8 = 1;", "for (;;);", ""]
    (tmp_path / "bad.c").write_text(
        "".join(
            f"int __tvm_ffi_{entry['checked']['symbol']}() {{ {body} return 0; }}\n"
            for entry, body in zip(shard.candidates, bodies, strict=False)
        )
    )
    subprocess.run(["cc", "-shared", "-fPIC", "bad.c", "-o", "bad.so"], cwd=tmp_path, check=True)
    folder = bundle / "candidates"
    shutil.move(folder / f"{shard.name}.code.xz", folder / f"0001-{shard.workload}.code.xz")
    (folder / f"{shard.name}.code.xz").write_bytes(lzma.compress((tmp_path / "bad.so").read_bytes()))
    for number, entries in enumerate((shard.candidates[:3], shard.candidates[3:])):
        (folder / f"000{number}-{shard.workload}.json.xz").write_bytes(
            lzma.compress(json.dumps(entries).encode())
        )

    done = run_py(bundle, "--timeout", 2)
    assert (done.returncode, done.summary["ran"]) == (0, 2)
    import_bundle(bundle, tmp_path / "log")
    records = tuning_logs.read(tmp_path / "log").records
    assert list(records["failed"]) == [True, True, True, False, False]
    assert [cause.split(":")[0] for cause in records["cause"][:3]] == [
        "run error",
        "run timeout",
        "wrong output",
    ]
    assert "SIGSEGV" in records["cause"][0]


def test_a_machine_that_does_not_fit_blames_no_candidate(bundle, run_py):
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["target"]["num-cores"] = 4096
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    done = run_py(bundle)
    assert (done.returncode, results(bundle)) == (2, {})
    assert "4096 cores" in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("export", DENSE, "--target", "nvidia/nvidia-a100", "-o", "{bundle}"), "another target"),
        (("export", DENSE, "--target", "native", "-o", "{bundle}/runner"), "not empty"),
        (("export", DENSE, "--target", '{{"kind": "metal"}}', "-o", "{new}"), "CUDA or CPU"),
        (("export", "pad_layout:nx8", "--target", "native", "-o", "{new}"), "bindings for: n"),
        (("export", "pad_layout:nx8", "--bind", "n", "--target", "native", "-o", "{new}"), "n=128"),
        (("import", "{bundle}", "-o", "{new}"), "has no results"),
        (("import", "{bundle}/runner", "-o", "{new}"), "not a bundle"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(bundle, cli, tmp_path, args, message):
    done = cli("bundle", *(arg.format(bundle=bundle, new=tmp_path / "new") for arg in args))
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
    assert not (tmp_path / "new").exists()
