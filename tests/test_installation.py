"""The package as a user gets it: its imports, its checks on TVM, the demo and the wheel."""

import json
import os
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_help_imports_no_tvm(command):
    done = subprocess.run(
        [command[0], "-X", "importtime", *command[1:], "--help"], capture_output=True, text=True
    )
    assert "features" in done.stdout and "tvm" not in done.stderr


@pytest.mark.parametrize("name, version", [("apache_tvm_ffi", "0.1.16"), ("apache_tvm", "0.26.0")])
@pytest.mark.parametrize("arguments", [["doctor"], ["features", "matmul:8x8x8"], ["demo"]])
@pytest.mark.slow
def test_a_wrong_version_gets_the_fix(name, version, arguments, command, tmp_path):
    (info := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TIRCOST_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 2
    assert (
        version in done.stderr
        and "pip install apache-tvm==" in done.stderr
        and "Traceback" not in done.stderr
    )


def test_doctor(cli):
    report = json.loads(cli("doctor", "--json").stdout)
    assert (report["native walker"], report["apache-tvm-ffi"], report["problem"]) == (
        "ok",
        "0.1.14.post1",
        None,
    )


def test_the_feature_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_feature_reference.py"))
    assert page["PAGE"].read_text() == page["render"](), "run `make docs`"


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--config-settings=cmake.build-type=None",  # Optimizing the walker would take most of the test.
        "-w",
        tmp_path,
        ROOT,
    ]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("tircost-*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        archive.extractall(site := tmp_path / "site")
    corpora = {path.relative_to(ROOT).as_posix() for path in (ROOT / "tuning_logs" / "corpora").rglob("*.xz")}
    assert corpora and corpora <= sizes.keys()
    assert all(sizes[f"costmodel/pretrained/{name}.model"] < 5e6 for name in ("cpu", "gpu"))

    # -S leaves out the hook by which an editable install would redirect imports to the checkout.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    script = (
        "import featurize.walker, sys, tircost.cli; print(featurize.walker.library()); tircost.cli.main()"
    )
    command = [sys.executable, "-S", "-c", script, "demo", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=tmp_path, check=True)
    library, result = done.stdout.splitlines()
    assert Path(library).is_relative_to(site)
    result = json.loads(result)
    assert len(result["candidates"]) == 128 and result["spearman"] > 0.5
    assert result["lowered"]["spearman"] > 0.5
