"""Compiles each kernel of a library to an object file of its own, so that they share the cores and can be cached."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

import tircost.graph.ieee
import tircost.ir.bfloat16  # noqa: F401  A worker needs the operators of both to read a kernel.
from _tircost_base.code_cache import CodeCache
from _tircost_base.progress import progress
from _tircost_base.workers import Worker, map_unordered, usable_cores
from tircost.ir.attributes import COMPACTED, TASK, TRUSTS_ARGUMENTS
from tircost.ir.tir import kernels_of
from tircost.ir.walk import contains, nodes
from tircost.measure.building import lowering
from tircost.measure.kernel_runner import silence
from tircost.measure.worker_calls import GRACE_SECONDS

SYMBOL_PREFIX = "__tvm_ffi_"
_UNDEFINED = re.compile(r" +(?!#dbg)\S.*(\bundef\b|freeze .* poison)")  # An instruction in LLVM's IR.
_BRANCH_WEIGHTS = re.compile(r", !prof !\d+")
_MOST_WORKERS = 8  # Each may take 100 MB, and more would only wait for the largest kernel.


class ObjectFile(NamedTuple):
    path: Path
    symbol: str  # It comes from the kernel's content, and not from its name in one network.


def has_separate_kernels(mod: tvm.IRModule) -> bool:
    """Whether each kernel of a lowered module can be compiled with no other."""
    calls_another = any(contains(func.body, tvm.ir.GlobalVar) for _, func in kernels_of(mod))
    return bool(kernels_of(mod)) and not calls_another and not mod.attrs


def kernels_by_symbol(mod: tvm.IRModule) -> dict[str, tirx.PrimFunc]:
    return {str(func.attrs["global_symbol"]): func for _, func in kernels_of(mod)}


def _named_by_content(name: str, func: tirx.PrimFunc) -> tirx.PrimFunc:
    """The name keeps its words for a profiler. Its numbers, and its task's, differ from one network to the next."""
    func = func.without_attr(TASK)
    content = tvm_ffi.structural_hash(func.without_attr("global_symbol")) % 2**64
    words = re.sub(r"[^A-Za-z_]", "", name)[:64]
    return func.with_attr("global_symbol", f"{words}_{content:016x}")


def _without_branch_weights(module: Any, path: Path) -> Any:
    """TVM gives each test odds of a million to one. Among a ranged kernel's many, its sums may lose their registers."""
    path.write_text(_BRANCH_WEIGHTS.sub("", module.inspect_source("ll")))
    return tvm.runtime.load_module(str(path))


def _compile(func: tirx.PrimFunc, target: tvm.target.Target, file: ObjectFile) -> Any:
    mod, checked = tvm.IRModule({file.symbol: func}), TRUSTS_ARGUMENTS not in func.attrs
    # TVM would take a module's only kernel for its `main`.
    with lowering(mod, target, checked, skipped=["tirx.AnnotateEntryFunc"]) as pipeline:
        module = tirx.build(mod, target, pipeline)
        if COMPACTED in func.attrs:
            module = _without_branch_weights(module, file.path.with_suffix(".ll"))
        module.write_to_file(str(file.path))
    return module


def _uses_unset_registers(module: Any) -> bool:
    """LLVM puts `undef` for scratch memory that it keeps in registers, and that may be read before it is set."""
    lines = (each for each in module.inspect_source("ll").splitlines() if "undef" in each or "freeze" in each)
    return any(_UNDEFINED.match(each) for each in lines)


class _Outcome(Enum):
    COMPILED = auto()
    USES_UNSET_REGISTERS = auto()
    FAILED = auto()


def _compiled_in_worker(kernel: str, target: tvm.target.Target, file: ObjectFile) -> _Outcome:
    silence()
    with suppress(Exception):  # TVM fails with errors of many types.
        is_unset = _uses_unset_registers(_compile(from_json_graph_str(kernel), target, file))
        return _Outcome.USES_UNSET_REGISTERS if is_unset else _Outcome.COMPILED
    return _Outcome.FAILED


class ObjectCompiler(AbstractContextManager["ObjectCompiler"]):
    """Its files stay in `folder`. Its workers end with each `with` block, and start again on use."""

    def __init__(
        self, target: tvm.target.Target, folder: Path, reuse: bool = False, show: bool = False
    ) -> None:
        self._target, self._folder, self._show = target, folder, show
        self._cache = CodeCache("kernels") if reuse else None
        self.workers = [Worker() for _ in range(min(usable_cores(), _MOST_WORKERS))]
        self._kernels: dict[str, tirx.PrimFunc] = {}  # By symbol, each that was asked for.
        self._json = cache(lambda symbol: to_json_graph_str(self._kernels[symbol]))
        self._compiled: set[ObjectFile] = set()
        self._not_kept: set[ObjectFile] = set()
        # Of those that workers have compiled. One from the cache has been checked.
        self.with_unset_registers: set[ObjectFile] = set()

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.close()

    def _file_of(self, name: str, func: tirx.PrimFunc) -> ObjectFile:
        func = _named_by_content(name, func)
        symbol = str(func.attrs["global_symbol"])
        while not tvm_ffi.structural_equal(
            self._kernels.setdefault(symbol, func), func
        ):  # Hashes may collide.
            symbol += "_"
            func = func.with_attr("global_symbol", symbol)
        return ObjectFile(self._folder / f"{symbol}.o", symbol)

    def _is_cached(self, file: ObjectFile) -> bool:
        facts = self._cache and self._cache.get((str(self._target), file.symbol), file.path)
        if not facts:
            return False
        return bool(
            tvm_ffi.structural_equal(from_json_graph_str(facts["kernel"]), self._kernels[file.symbol])
        )

    def _missing(self, files: Iterable[ObjectFile]) -> list[ObjectFile]:
        """The largest come first, so that no core waits for one at the end."""
        self._folder.mkdir(exist_ok=True)
        new = sorted(set(files) - self._compiled)
        self._compiled.update(filter(self._is_cached, new))
        missing = [each for each in new if each not in self._compiled]
        return sorted(missing, key=lambda each: -len(nodes(self._kernels[each.symbol].body, tirx.For)))

    def _note(self, file: ObjectFile) -> None:
        self._compiled.add(file)
        self._not_kept.add(file)

    def _compile_in_workers(self, files: list[ObjectFile], advance: Callable[[int], None]) -> None:
        calls = ((self._json(each.symbol), self._target, each) for each in files)
        for at, outcome in map_unordered(self.workers, _compiled_in_worker, calls, GRACE_SECONDS):
            if outcome is _Outcome.USES_UNSET_REGISTERS:
                self.with_unset_registers.add(files[at])
            if outcome in (_Outcome.COMPILED, _Outcome.USES_UNSET_REGISTERS):
                self._note(files[at])
                advance(1)

    def try_to_compile(self, kernels: Mapping[str, Any]) -> dict[str, ObjectFile]:
        """For kernels that are not checked yet. One that fails, crashes LLVM or takes minutes is left out."""
        files = {name: self._file_of(name, func) for name, func in kernels.items()}
        missing = self._missing(files.values())
        with progress("compiling", len(missing), self._show and bool(missing)) as advance:
            self._compile_in_workers(missing, advance)
        return {name: file for name, file in files.items() if file in self._compiled}

    def compile(self, kernels: Mapping[str, Any]) -> dict[str, ObjectFile]:
        """It raises TVM's error for a kernel that cannot be compiled."""
        files = {name: self._file_of(name, func) for name, func in kernels.items()}
        missing = self._missing(files.values())
        with self, progress("compiling", len(missing), self._show and bool(missing)) as advance:
            if min(len(missing), len(self.workers)) > 1:
                self._compile_in_workers(missing, advance)
            for file in (each for each in missing if each not in self._compiled):
                _compile(self._kernels[file.symbol], self._target, file)
                self._note(file)
                advance(1)
        return files

    def keep(self, files: Iterable[ObjectFile]) -> None:
        """Put those of a library that has passed its comparison into the cache."""
        for file in self._not_kept.intersection(files):
            self._not_kept.remove(file)
            if self._cache:
                facts = {"kernel": self._json(file.symbol)}
                self._cache.put((str(self._target), file.symbol), facts, file.path)
