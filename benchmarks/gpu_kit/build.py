"""Writes the GPU kit: a folder that needs only a card, its driver, numpy and torch. docs/gpu.md describes it."""

import hashlib
import json
import os
import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import click
import torch
import workloads
from kit import peers

import tircost
from _tircost_base.files import scratch_folder
from _tircost_base.workers import usable_cores
from tircost import TircostError, cuda_install, kernels, targets
from tircost.bundle import export_corpus, native
from tircost.bundle.devices import NVCC_FLAGS
from tircost.bundle.folder import write_runner
from tircost.bundle.runner import nvcc
from tircost.bundle.runner.store import Bundle, BundleError
from tircost.verify.cuda import launch_plan

# A product of float16 is rounded to float16, as torch's is.
KERNELS = (
    "matmul:4096x4096x4096,dtype=float16,then=half",
    "matmul:2048x2048x2048,dtype=float16,layout=nt,then=half",
    "matmul:1576x3072x768,dtype=float16,layout=nt,then=half",
    "matmul:1031x1499x1259,dtype=float16,then=half",
    "matmul:32x4096x4096,dtype=float16,layout=nt,then=half",
    "matmul:1x4096x4096,dtype=float16,layout=nt,then=half",
    "matmul:2048x2048x2048,dtype=bfloat16",
    "matmul:2048x2048x2048",
    "matmul:1576x768x3072,layout=nt",
    "batch_matmul:96x197x197x64,dtype=float16,layout=nt,then=half",
    "conv2d:8x56x56x64x64,dtype=float16,then=half",
    "conv2d:8x56x56x64x64,layout=nchw",
    "attention:32x1024x64",
    "attention:16x2048x128",
    "softmax:4096x1024",
    "layer_norm:8192x1024,dtype=float16",
)
_MOST_BYTES = 50e6
_SOURCE_START = b"\n#ifdef __CUDACC_RTC__"
_RUN_PY = '''"""See `python run.py --help`."""

import sys
from pathlib import Path

from kit.main import main

sys.exit(main(Path(__file__).resolve().parent))
'''


def compile_cubin(source: str, target: Any, cubin: Path) -> None:
    with scratch_folder() as scratch:
        (scratch / "k.cu").write_text(source)
        command = [nvcc.find_nvcc(), "--cubin", f"-arch={target.attrs['arch']}", *NVCC_FLAGS]
        done = subprocess.run([*command, scratch / "k.cu", "-o", cubin], capture_output=True, text=True)
    if done.returncode:
        raise TircostError(f"nvcc refuses it: {next(iter(done.stderr.splitlines()), '')}")


def _digest(*parts: bytes) -> str:
    """A result counts only for the code that gave it."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def add_kernel(spec: str, target: Any, folder: Path, work_dir: Path) -> dict[str, Any]:
    result = tircost.tune(workloads.load(spec, target), target, work_dir=work_dir, trials=0, show=False)
    source, plan = launch_plan.lower(result.program, target, {})
    step = {"id": _digest(spec.encode(), source.encode()), "rule": result.rule, **plan}
    names = {each["kernel"] for each in plan["launches"]}
    renaming = "".join(f"#define {name} {nvcc.symbol(name, step)}\n" for name in sorted(names))
    preamble, bodies = nvcc.split_source(source)
    compile_cubin(preamble + renaming + bodies, target, folder / f"{step['id']}.cubin")
    return step | {"code": f"{step['id']}.cubin", "inputs": kernels.input_plan(result.program)}


def _source_in(library: bytes) -> str:
    """TVM stores it after its length."""
    start = library.index(_SOURCE_START)
    return library[start : start + int.from_bytes(library[start - 8 : start], "little")].decode()


def add_network(name: str, target: Any, folder: Path, work_dir: Path) -> dict[str, Any]:
    module, x = peers.network(name)
    result = tircost.tune_model(
        torch.export.export(module, (x,)), target, work_dir=work_dir, trials=0, show=False
    )
    if result.matches is False:
        raise TircostError(f"its outputs differ, first at {result.first_difference}.")
    source = _source_in(result.library.read_bytes())
    (folder / name).mkdir()
    shutil.copyfile(result.library, folder / name / "model.so")
    compile_cubin(source, target, folder / name / "model.cubin")
    return {"id": _digest(name.encode(), source.encode()), "rule": None}


def add_records(target: Any, folder: Path, specs: list[str], candidates: int, seed: int) -> None:
    """A bundle that is compiled already, since the card's machine may have no nvcc."""
    export_corpus(
        specs, target, folder, candidates=candidates, seed=seed, build_timeout=5, show_progress=True
    )
    bundle = Bundle(folder)
    compiler = nvcc.Compiler(bundle, str(target.attrs["arch"]), timeout=120)
    batches = [
        (each, batch)
        for each in bundle.shards()
        for batch in nvcc.batches(each, [*range(len(each.candidates))])
    ]
    with ThreadPoolExecutor(usable_cores()) as pool:
        for (shard, batch), outcomes in zip(
            batches, pool.map(lambda each: compiler.compile(*each), batches), strict=True
        ):
            for at, outcome in zip(batch, outcomes, strict=True):
                compiler.keep(shard.candidates[at], outcome)
    with zipfile.ZipFile(folder / "build.zip", "w", zipfile.ZIP_LZMA) as archive:
        for path in (folder / "build").glob("*/*"):
            archive.write(path, path.relative_to(folder))
    shutil.rmtree(folder / "build")


def add_runtime(kit: Path) -> None:
    libraries = native.runtime_libraries(targets.resolve("native"))
    (kit / "runtime").mkdir()
    for path in [*libraries, libraries[-1].with_name("libtvm_runtime_cuda.so"), *_cuda_runtime()]:
        shutil.copyfile(path, kit / "runtime" / path.name)


def _cuda_runtime() -> list[Path]:
    """The one that TVM's wheel links against, for a machine whose torch is built for another CUDA."""
    homes = [os.environ.get("CUDA_HOME"), Path(nvcc.find_nvcc()).resolve().parents[1], "/usr/local/cuda"]
    return [path for home in homes if home for path in Path(home).glob("lib*/libcudart.so.13")][:1]


def add_card(kit: Path, target: Any, wanted: list[tuple[str, str]]) -> Path:
    folder, steps = kit / str(target.attrs["arch"]).rstrip("af"), []
    if folder.exists():
        raise TircostError(f"two of the cards are {folder.name}, and a kit holds one of each architecture.")
    folder.mkdir()
    for kind, name in wanted:
        click.echo(f"{folder.name}: {name}", err=True)
        try:
            with scratch_folder() as work_dir:
                step = (add_kernel if kind == "kernel" else add_network)(name, target, folder, work_dir)
        except TircostError as error:  # That is a result too, and no reason to go without the others.
            click.echo(f"  not built: {error}", err=True)
            step = {"id": _digest(name.encode()), "rule": None, "failure": f"not built: {error}"}
        steps.append({"kind": kind, "name": name, **step})
    cuda = int((cuda_install.nvcc_version() or "0").partition(".")[0])
    (folder / "card.json").write_text(
        json.dumps({"target": json.loads(str(target)), "cuda": cuda, "steps": steps})
    )
    return folder


@click.command(help=__doc__)
@click.argument("kit", type=click.Path(path_type=Path))
@click.argument("cards", nargs=-1, required=True)
@click.option("--kernel", "specs", multiple=True, default=KERNELS, help="In place of the usual ones.")
@click.option(
    "--network",
    "networks",
    multiple=True,
    default=("encoder", "classifier"),
    type=click.Choice([*peers.NETWORKS]),
)
@click.option(
    "--record-kernels", default=32, show_default=True, help="Generated kernels to collect records of."
)
@click.option("--record-flops", default=5e9, help="The most of each.")
@click.option("--candidates", default=16, show_default=True, help="Of each of those.")
@click.option("--seed", default=0, show_default=True, help="Another one gives other records.")
def main(
    kit: Path,
    cards: tuple[str, ...],
    specs: tuple[str, ...],
    networks: tuple[str, ...],
    record_kernels: int,
    record_flops: float,
    candidates: int,
    seed: int,
) -> None:
    if kit.exists():
        raise click.UsageError(f"{kit} exists, and may hold results. Remove it, or name another folder.")
    os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"  # A library holds source, also where there is a GPU.
    wanted = [*(("kernel", each) for each in specs), *(("network", each) for each in networks)]
    generated = list(islice(kernels.generate(seed, "gpu", max_flops=record_flops), record_kernels))
    with scratch_folder() as scratch:
        try:
            nvcc.find_nvcc()
            for target in [targets.resolve(card) for card in cards]:
                folder = add_card(scratch, target, wanted)
                if generated:
                    add_records(target, folder / "records", generated, candidates, seed)
        except (TircostError, BundleError) as error:
            raise click.UsageError(str(error)) from None
        add_runtime(scratch)
        write_runner(scratch)
        shutil.copytree(
            Path(peers.__file__).parent, scratch / "kit", ignore=shutil.ignore_patterns("__pycache__")
        )
        (scratch / "run.py").write_text(_RUN_PY)
        shutil.copytree(scratch, kit)
    kit.chmod(0o755)
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    if size > _MOST_BYTES:
        raise click.ClickException(f"{kit} has {size / 1e6:.0f} MB, which is over 50. Name fewer cards.")
    click.echo(f"{kit} has {size / 1e6:.1f} MB. Copy it to the machine with the card, and run its run.py.")


if __name__ == "__main__":
    main()
