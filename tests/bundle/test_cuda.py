"""CUDA bundles, as far as they go with no GPU."""

import json
import lzma
import shutil
import sys
from math import prod
from pathlib import Path

import pytest

import tuning_logs
from tircost import TircostError, kernels
from tircost.bundle import export_bundle, import_bundle
from tircost.bundle.runner.store import Bundle

H100 = "nvidia/nvidia-h100"
TENSOR_CORES = "matmul:64x64x64,dtype=float16"
TWO_KERNELS = "scatter_nd:64x48x20,concatenate=8"
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")
# It stands in for nvcc, to fail and hang on demand.
FAKE_NVCC = f"""#!{sys.executable} -S
import sys, time
source = open("k.cu").read()
time.sleep(600 * ("HANG" in source))
if "BROKEN" in source:
    sys.exit("k.cu(1): error: it is broken")
open("k.cubin", "w").close()
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda") / "bundle"
    table = export_bundle([*kernels.AWKWARD, TENSOR_CORES], H100, folder, candidates=1)
    return Bundle(folder), table


def only(bundle, name):
    (shard,) = (each for each in bundle.shards() if bundle.workload(each.workload)["name"] == name)
    return shard.candidates[0], json.loads(bundle.code(shard.name))[0]


def test_the_awkward_kernels_and_tensor_cores_export(awkward):
    bundle, table = awkward
    assert list(table["waiting"]) == [1] * (len(kernels.AWKWARD) + 1), table
    entry, source = only(bundle, TENSOR_CORES)
    assert "wmma::mma_sync" in source
    assert entry["launches"][0]["shared_bytes"] > 0


def test_a_plan_has_each_launch_with_its_own_arguments(awkward):
    entry, source = only(awkward[0], TWO_KERNELS)
    assert entry["scratch_bytes"] == [64 * 48 * 4]
    names = ["data", "indices", "updates", "tail", "T_concat", "out_buf"]
    assert len(entry["launches"]) == 3
    for launch in entry["launches"]:
        parameters = source.split(f" {launch['kernel']}(")[1].split(")")[0].split(", ")
        passed = [
            names[each["buffer"]] if "buffer" in each else each["value"] for each in launch["arguments"]
        ]
        # The other parameters are the buffers' offsets.
        assert passed == [each.split()[-1].removesuffix("_ptr") if "*" in each else 0 for each in parameters]
    assert prod(entry["launches"][-1]["grid"] + entry["launches"][-1]["block"]) >= 72 * 48


def test_a_kernel_that_runs_on_the_host_is_refused(cli, tmp_path):
    (tmp_path / "scatter.py").write_text(kernels.load("scatter_nd:8x8x2").script())
    done = cli("bundle", "export", tmp_path / "scatter.py", "--target", H100, "-o", tmp_path / "bundle")
    assert done.returncode == 2
    assert "nothing to export" in done.stderr


@needs_nvcc
@pytest.mark.slow
def test_compile_only_needs_no_gpu_and_reports_resources(run_py, tmp_path):
    export_bundle(["matmul:32x32x32,dtype=float64"], H100, tmp_path, candidates=2)
    done = run_py(tmp_path, "--compile-only")
    assert (done.returncode, done.summary["compiled"], done.summary["ran"]) == (0, 2, 0)
    assert not (tmp_path / "results.jsonl").exists()
    built = [json.loads(path.read_text()) for path in tmp_path.glob("build/sm_90a/*.json")]
    assert len(built) == 2
    assert all(each["kernels"][0]["registers"] > 0 < each["kernels"][0]["shared_bytes"] for each in built)
    assert "No GPU can be used" in run_py(tmp_path, CUDA_VISIBLE_DEVICES="").stderr


@pytest.mark.slow
def test_one_bad_source_does_not_take_its_batch_with_it(run_py, tmp_path):
    bundle = tmp_path / "bundle"
    export_bundle(["einsum:48x80,eq=ij->ji"], H100, bundle, candidates=4)
    (path,) = bundle.glob("candidates/*.code.xz")
    sources = json.loads(lzma.decompress(path.read_bytes()))
    sources[1] += "BROKEN"
    sources[2] += "HANG"
    path.write_bytes(lzma.compress(json.dumps(sources).encode()))
    (tmp_path / "nvcc").write_text(FAKE_NVCC)
    (tmp_path / "nvcc").chmod(0o755)
    done = run_py(bundle, "--compile-only", "--compile-timeout", 2, PATH=str(tmp_path))
    assert (done.returncode, done.summary["compiled"]) == (0, 2)
    assert done.summary["failed"] == {"build_error": 1, "build_timeout": 1}

    (tmp_path / "nvcc").write_text(FAKE_NVCC.replace("BROKEN", "probe"))
    done = run_py(bundle, "--compile-only", PATH=str(tmp_path))
    assert done.returncode == 2
    assert "cannot compile an empty kernel" in done.stderr


def test_a_format_1_bundle_imports(h100_bundle, tmp_path):
    import_bundle(h100_bundle, tmp_path / "log")
    log = tuning_logs.read(tmp_path / "log")
    assert set(log.records["device"]) == {"NVIDIA H100 80GB HBM3"}
    assert log.records["seconds"].between(1e-7, 1e-3).all()
    assert all(schedule is not None for schedule in log.schedules())
    assert all(notes["launches"][0]["registers"] > 0 for notes in log.notes())


def test_imported_results_guide_the_next_round_and_give_the_winner(h100_bundle, cli, tmp_path):
    spec, log = "softmax:128x512", tmp_path / "log"
    table = import_bundle(h100_bundle, log).set_index("workload")
    done = cli("tune", spec, "--target", H100, "--trials", 0, "--work-dir", log, "--json")
    assert json.loads(done.stdout)["seconds"] == pytest.approx(table.loc[spec, "best_seconds"])
    more = export_bundle([spec], H100, h100_bundle, candidates=2, best=True, log=tuning_logs.read(log))
    assert more["added"][0] == 2


def test_the_gpu_corpus_has_each_of_its_kernels():
    folder = Path(__file__).parents[2] / "tuning_logs" / "corpora" / "h200"
    log = tuning_logs.read(folder)
    assert (~log.records["failed"]).sum() >= 5000
    assert {notes["kernel"] for notes in log.notes()} == set((folder / "kernels.txt").read_text().split())
    assert all(schedule is not None for schedule in log.schedules(log.records[::500]))


def test_a_newer_or_damaged_bundle_is_refused(h100_bundle, tmp_path):
    next(h100_bundle.glob("candidates/*.json.xz")).write_bytes(b"half")
    with pytest.raises(TircostError, match="damaged"):
        import_bundle(h100_bundle, tmp_path / "log")
    (h100_bundle / "bundle.json").write_text('{"format": 2}')
    with pytest.raises(TircostError, match="format 2"):
        import_bundle(h100_bundle, tmp_path / "log")
