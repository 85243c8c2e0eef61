"""Compiles each kernel's work on its constant weights once, for the kernel's check and for the library alike."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvm import tirx

from tircost.backend import backend_for
from tircost.compiler import linking
from tircost.compiler.objects import ObjectCompiler, ObjectFile
from tircost.ir import weights
from tircost.ir.attributes import TRUSTS_ARGUMENTS
from tircost.measure.host_lowering import on_host
from tircost.measure.host_runs import PACKING_LEVEL, host_target, ready_for_host
from tircost.runtime.loading import load_kernels


class Packing(NamedTuple):
    """The compiled part of a program that runs once. `weights` and `sources` are as in `weights.Split`."""

    library: Path
    symbol: str
    weights: list[int]
    sources: list[int]
    prepared: Sequence[Any]  # The type and the shape of each buffer that it writes.

    def load(self) -> Any:
        return load_kernels(self.library)[self.symbol]


def _kernel(parts: weights.Split) -> tirx.PrimFunc:
    """With none of its own kernel's attributes, so that kernels which differ only in their epilogues share it."""
    func = backend_for(host_target(PACKING_LEVEL)).prepare_build(ready_for_host(on_host(parts.once))["main"])
    return tirx.PrimFunc(func.params, func.body).with_attr(
        {"s_tir": True, "tirx.noalias": True, TRUSTS_ARGUMENTS: True}
    )


def _named(splits: Sequence[weights.Split]) -> dict[str, weights.Split]:
    return {f"packing{at}": each for at, each in enumerate(splits)}


class PackingCompiler:
    def __init__(self, folder: Path, reuse: bool) -> None:
        self._folder, self._compiler = folder, ObjectCompiler(host_target(PACKING_LEVEL), folder, reuse)
        self._libraries: dict[ObjectFile, Path] = {}
        self._used: set[ObjectFile] = set()

    def _linked(
        self, splits: Mapping[str, weights.Split], files: Mapping[str, ObjectFile]
    ) -> dict[str, Packing]:
        if new := set(files.values()) - self._libraries.keys():
            library = Path(tempfile.mkdtemp(dir=self._folder), "packings.so")
            linking.link_files(new, library)
            self._libraries |= dict.fromkeys(new, library)
        return {
            name: Packing(self._libraries[file], file.symbol, parts.weights, parts.sources, parts.prepared)
            for name, parts in splits.items()
            if (file := files.get(name))
        }

    def try_to_compile(self, splits: Sequence[weights.Split]) -> list[Packing | None]:
        """For schedules that are not checked yet. One that does not compile is None."""
        named = _named(splits)
        with self._compiler:
            files = self._compiler.try_to_compile({name: _kernel(each) for name, each in named.items()})
        return list(map(self._linked(named, files).get, named))

    def compile(self, splits: Sequence[weights.Split]) -> list[Any]:
        """As `compiled_packings`."""
        named = _named(splits)
        files = self._compiler.compile({name: _kernel(each) for name, each in named.items()})
        self._used.update(files.values())
        return [each.load() for each in self._linked(named, files).values()]

    def keep(self) -> None:
        """Put those that have served a library into the cache."""
        self._compiler.keep(self._used)
