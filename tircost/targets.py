"""Targets as users name them, and what this machine can run."""

import json
import os
import shlex
import sys
from typing import Any

from _tircost_base import gpus, host_cpu
from _tircost_base.errors import TircostError
from _tircost_base.install import require_tvm
from _tircost_base.targets import cuda_arch, parse, unquoted
from _tircost_base.workers import usable_cores

_LIMITS = ("max_threads_per_block", "max_shared_memory_per_block")
# A bundle times a CUDA graph, which leaves out the launches that TVM's timer counts.
_WITH_LAUNCHES = " (with launches)"


def native_cores() -> int:
    """The fast physical cores that this process may use. TVM shares work evenly, so a slow one holds up all."""
    if sys.platform == "linux":
        return min(usable_cores(), host_cpu.fast_cores(os.sched_getaffinity(0)))
    import psutil

    return psutil.cpu_count(logical=False) or usable_cores()


def gpu_facts(target: Any) -> dict[str, Any] | None:
    """The name, architecture and limits of this machine's GPU of the target's kind, if it has one."""
    import tvm

    device = tvm.device(target.get_target_device_type())
    if not device.exist:
        return None
    facts = {"name": str(device.device_name)} | {name: int(getattr(device, name)) for name in _LIMITS}
    if target.kind.name == "cuda":
        facts["arch"] = cuda_arch(device)
    return facts


def _with_limits(target: Any) -> Any:
    """The limits that a target leaves out are those of this machine's GPU, or else ones that any has."""
    from tvm.target import Target

    options = json.loads(str(target))
    missing = [name for name in _LIMITS if name not in options and name in target.kind.options]
    if not missing:
        return target
    facts = gpu_facts(target)
    if facts is None or facts.get("arch", "") != options.get("arch", "").rstrip("af"):
        shared = 48 * 1024 if "cuda" in target.keys else 16 * 1024
        facts = {"max_threads_per_block": options["max_num_threads"], "max_shared_memory_per_block": shared}
    return Target(options | {name: facts[name] for name in missing})


def resolve(target: Any = "native", cores: int | None = None) -> Any:
    """A Target from `native` or whatever `parse` reads. A CPU's has its `num-cores`, and a GPU's its limits.

    Each public function calls this once. Everything below it takes the Target as it is.
    """
    require_tvm()
    from tvm.target import Target, codegen

    if cores is not None and cores < 1:
        raise TircostError(f"cores must be 1 or more, not {cores}.")
    native = target is None or (
        isinstance(target, str) and unquoted(target).lower() in ("native", "cpu", "host")
    )
    found = Target(host_cpu.options()) if native else parse(target)
    if "gpu" in found.keys:
        found = _with_limits(found)
    elif "cpu" not in found.keys:
        raise TircostError(
            f"a target of kind {found.kind.name} is neither a CPU nor a GPU, so it has no schedules."
        )
    if not is_cpu(found) and found.kind.name != "hexagon":
        if cores is not None and ("gpu" in found.keys or cores > 1):
            raise TircostError(f"cores is for LLVM's CPU targets, and this one is {found.kind.name}.")
        return found
    name, triple = found.attrs.get("mcpu"), found.attrs.get("mtriple") or codegen.llvm_get_system_triple()
    if name and is_cpu(found) and not codegen.llvm_is_valid_cpu(name, triple):
        raise TircostError(f"LLVM knows no CPU {name} for {triple}. Check mcpu, or give its mtriple.")
    cores = cores or found.attrs.get("num-cores") or native_cores()
    return Target(json.loads(str(found)) | {"num-cores": int(cores)})


def same(first: Any, second: Any) -> bool:
    """Whether two targets, as Targets or as their JSON text, differ in nothing but their host and name.

    Two that name different cards are not the same. sm_90a is sm_90, since one card runs both.
    """
    from tvm.target import Target

    def essence(options: dict[str, Any]) -> dict[str, Any]:
        names = ("tag", "model") if gpus.card_name(options) else ("tag",)
        arch = (
            {"arch": options["arch"].rstrip("af")} if options["kind"] == "cuda" and "arch" in options else {}
        )
        return {name: value for name, value in options.items() if name not in (*names, "host")} | arch

    ours, theirs = (json.loads(str(Target(each))) for each in (first, second))
    return essence(ours) == essence(theirs) and not gpus.name_different_cards(ours, theirs)


def is_cpu(target: Any) -> bool:
    return target.kind.name == "llvm"


def cores_of(target: Any) -> int:
    """The threads that a CPU kernel uses; 0 for another device."""
    return max(int(target.attrs.get("num-cores", 1)), 1) if is_cpu(target) else 0


def _why_not_this_gpu(target: Any) -> str | None:
    facts = gpu_facts(target)
    if facts is None:
        return f"this machine has no {target.kind.name} device that TVM can use"
    way_out = f"(--target {target.kind.name} asks the GPU itself)"
    if "arch" in facts and facts["arch"] != str(target.attrs["arch"]).rstrip("af"):
        return f"this machine's {facts['name']} is {facts['arch']}, not {target.attrs['arch']} {way_out}"
    for name in _LIMITS:
        if int(target.attrs.get(name, 0)) > facts[name]:
            return f"this machine's {facts['name']} has a {name} of only {facts[name]} {way_out}"
    return None


def why_not_here(target: Any) -> str | None:
    """Why this machine cannot run the target's kernels, or None if it can."""

    if "gpu" in target.keys:
        return _why_not_this_gpu(target)
    if not is_cpu(target):
        return f"kernels for a target of kind {target.kind.name} cannot be timed here"
    architecture = host_cpu.architecture(target.attrs.get("mtriple"))
    if architecture != host_cpu.architecture():
        return f"this machine cannot run {architecture} code"
    if missing := host_cpu.missing_features(target):
        return f"this machine's CPU lacks the target's {', '.join(missing)}"
    return None


def local_device(target: Any) -> str:
    """The name of the device on which this machine runs the target's kernels. It is an error to have none."""
    import tvm

    if reason := why_not_here(target):
        raise TircostError(
            f"{reason}. Measure on another machine with --rpc or `tircost bundle`, or use --trials 0."
        )
    if not is_cpu(target) and (facts := gpu_facts(target)):
        return facts["name"] + _WITH_LAUNCHES
    return f"{host_cpu.model_name()} ({tvm.target.codegen.llvm_get_system_cpu()})"


def has_device(target: Any) -> bool:
    return "gpu" not in target.keys or gpu_facts(target) is not None


def require_gpu(target: Any, workload: str = "WORKLOAD") -> None:
    """Say how to go on when this machine cannot run the target's kernels."""
    if has_device(target):
        return
    if target.kind.name != "cuda":
        raise TircostError(
            f"this machine has no {target.kind.name} device that TVM can use. Use --rpc, or --trials 0."
        )
    raise TircostError(
        "this machine has no CUDA GPU that TVM can use (`tircost doctor` says what is missing). "
        "To time candidates on another machine, run "
        f"`tircost bundle export {shlex.quote(workload)} --target TARGET "
        "-o DIR`, then `python DIR/run.py` there, and then `tircost bundle import DIR -o LOG` here."
    )
