"""Neon builds of the CPU rules and variants, run under qemu-user and compared with the unscheduled kernel."""

import re
import shutil
import subprocess
from itertools import accumulate, islice
from pathlib import Path
from random import Random

import numpy as np
import pytest

from tircost import kernels, targets
from tircost.measure import MeasureContext
from tircost.measure.building import compile_kernel
from tircost.measure.reference_runs import compare
from tircost.space.space import Space
from tircost.space.variants import forms
from tircost.tuning.task import at_precision, task_of

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
NEON = {
    "kind": "llvm",
    "mtriple": "aarch64-linux-gnu",
    "mcpu": "cortex-a72",
    "mattr": ["+neon"],
    "num-cores": 2,
}

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(QEMU)),
    reason="it needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("arm") / "driver.o"
    subprocess.run([COMPILER, "-c", Path(__file__).with_name("arm_driver.c"), "-o", path], check=True)
    return path


def outputs_on_arm(module, inputs, driver):
    code, program = driver.with_name("kernel.o"), driver.with_name("kernel")
    module.write_to_file(str(code))
    subprocess.run([COMPILER, "-static", driver, code, "-lm", "-o", program], check=True)
    arrays = inputs.arrays()
    words = [
        ",".join(map(str, ["iuf".index(each.dtype.kind), 8 * each.itemsize, *each.shape])) for each in arrays
    ]
    given = b"".join(each.tobytes() for each in arrays)
    after = subprocess.check_output([QEMU, "-cpu", "max", program, *words], input=given)
    starts = accumulate((each.nbytes for each in arrays), initial=0)
    found = [
        np.ndarray(each.shape, each.dtype, after, start) for each, start in zip(arrays, starts, strict=False)
    ]
    return [each for each, entry in zip(found, inputs.plan, strict=True) if entry["written"]]


@pytest.mark.parametrize(
    "spec",
    [
        "dense:67x53x71,then=bias+gelu",
        "matmul:13x40x36,dtype=int8",
        "conv2d:1x13x13x16x24,layout=nchw,then=bias+relu",
        "depthwise:1x15x15x10,stride=2,layout=nchw",
        "softmax:9x77",
        "transpose:19x45",
    ],
)
@pytest.mark.slow
def test_neon_code_is_right(spec, driver):
    assert re.search(r"\bv\d+\.4s", checked_assembly(kernels.load(spec), targets.resolve(NEON), driver))


@pytest.mark.parametrize(
    ("cpu", "spec", "instruction"),
    [
        ("neoverse-n1", "matmul:13x40x36,dtype=int8", "\tsdot"),
        ("neoverse-v1", "conv2d:1x7x7x9x24,dtype=int8,then=bias,weights=constant", "\tsdot"),
        ("neoverse-v1", "dense:13x40x37,then=bias", "bfdot"),
    ],
)
@pytest.mark.slow
def test_dot_products_are_right(cpu, spec, instruction, driver):
    kernel = at_precision(task_of(spec, None, {}), "bfloat16").mod
    assert instruction in checked_assembly(kernel, targets.resolve(NEON | {"mcpu": cpu}), driver)


def checked_assembly(kernel, target, driver):
    subject, assembly = MeasureContext(kernel, target), ""
    every = forms(subject.mod, target)
    for form in every[1:] or every:
        space = Space(form.mod, target)
        for candidate in (space.first()[0], *islice(space.random(Random(0)), 1)):
            module = compile_kernel(candidate.mod, target, checked=False)
            assembly += module.inspect_source("asm")
            outputs = [outputs_on_arm(module, each, driver) for each in subject.input_sets]
            assert compare(outputs, subject, lambda: False) is None, (form.variant, candidate.point)
    return assembly
