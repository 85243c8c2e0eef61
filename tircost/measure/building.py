"""Compiling a candidate, under a time limit that ends the process: nothing else can interrupt LLVM."""

import contextlib
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

import tvm
from tvm.support import cc, tar

from tircost.backend import backend_for
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.tir import kernels_of

# Code that is not to be optimized needs none of these, and they take half of its lowering.
_TIDYING = ("s_tir.HoistIfThenElse", "s_tir.RenormalizeSplitPattern", "tirx.RemoveNoOp")


@contextlib.contextmanager
def limited(seconds: float, cpu_time: bool) -> Iterator[None]:
    """End this process if the block outlasts `seconds`; 0 is no limit.

    Where one thread does the work, count its CPU time, so that a busy machine does not turn into timeouts.
    """
    timer = signal.ITIMER_PROF if cpu_time else signal.ITIMER_REAL
    signal.setitimer(timer, seconds)
    try:
        yield
    finally:
        signal.setitimer(timer, 0)


@contextlib.contextmanager
def lowering(
    mod: tvm.IRModule, target: tvm.target.Target, checked: bool = True, skipped: Sequence[str] = ()
) -> Iterator[str]:
    """The back end's options for this module are in force. It gives the name of the pipeline to build with.

    Without `checked`, the code that checks arguments is left out: it is half of a small kernel's build.
    """
    backend, config = backend_for(target), {"tirx.disable_assert": not checked}
    for _, func in kernels_of(mod):
        config |= backend.build_config(func)
    tidying = _TIDYING if target.attrs.get("opt-level") == 0 else ()
    with tvm.transform.PassContext(config=config, disabled_pass=[*skipped, *tidying]):
        yield backend.tir_pipeline()


def compile_kernel(mod: tvm.IRModule, target: tvm.target.Target, checked: bool = True) -> tvm.runtime.Module:
    mod = rewrite_kernels(mod, backend_for(target).prepare_build)
    with target, lowering(mod, target, checked) as pipeline:
        return tvm.tirx.build(mod, target, pipeline)


def export(
    mod: tvm.IRModule, target: tvm.target.Target, stem: Path, timeout: float, linker: str | None
) -> Path:
    """Write the kernel as object files that its loader will link, or as a library if there is a `linker`."""
    path = stem.with_suffix(".so" if linker else ".tar")
    with limited(timeout, cpu_time=True):
        module = compile_kernel(mod, target, checked=False)
        module.export_library(str(path), fcompile=cc.cross_compiler(linker) if linker else tar.tar)
    return path
