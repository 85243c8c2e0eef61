"""Links a compiled network and its weights into a shared library."""

import platform
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm.support import cc

from _tircost_base.files import scratch_folder
from tircost.compiler.freed_memory import WORTH_GIVING_BACK, give_back_memory
from tircost.compiler.objects import SYMBOL_PREFIX, ObjectFile
from tircost.compiler.weight_file import StandIns

_NO_DIGEST = "-Wl,--build-id=none"  # The description has one, and this would take half of the time.
_ASSEMBLY = """
.section {section},"a"
.balign 64
.globl {symbol}
.type {symbol},%object
{symbol}: .incbin "{path}"
.size {symbol},.-{symbol}
.section .note.GNU-stack,""
"""


def links_directly(linker: str | None) -> bool:
    """Whether the weights and the kernels go to this machine's linker as files, and not through TVM's exporter."""
    return not linker and sys.platform == "linux"


def _weights_as_assembly(module: Any, stand_ins: StandIns, prefix: str, folder: str | Path) -> str:
    """TVM would make them a constant in LLVM, which takes several times as long."""
    weights, source = Path(folder, "weights.bin"), Path(folder, "weights.s")
    stand_ins.write(module, weights)
    if weights.stat().st_size > WORTH_GIVING_BACK:  # The assembler and the linker each hold them too.
        give_back_memory()
    source.write_text(
        _ASSEMBLY.format(
            # The large section lies beyond all that code has to reach with 32 bits.
            section=".lrodata" if platform.machine() == "x86_64" else ".rodata",
            symbol=prefix + tvm.get_global_func("runtime.ModuleImportsBlobName")(),
            path="".join(f"\\{byte:03o}" for byte in bytes(weights)),
        )
    )
    return str(source)


def _kernel_files(objects: Mapping[str, ObjectFile], folder: Path) -> list[str]:
    """The object files, and a linker script that gives each kernel its name in this network."""
    script = folder / "names.ld"
    script.write_text(
        "".join(
            f'"{SYMBOL_PREFIX}{name}" = "{SYMBOL_PREFIX}{objects[name].symbol}";\n'
            for name in sorted(objects)
        )
    )
    return [str(script), *sorted({str(each.path) for each in objects.values()})]


def link_files(objects: Iterable[ObjectFile], path: Path) -> None:
    """A library in which each has its own symbol."""
    cc.create_shared(str(path), sorted(str(each.path) for each in objects))


def link_kernels(objects: Mapping[str, ObjectFile], source: Path, path: Path) -> None:
    """A library of these kernels, by name, and of one file of C++."""
    with scratch_folder() as folder:
        cc.create_shared(str(path), [*_kernel_files(objects, folder), str(source)])


def link_objects(executable: Any, stand_ins: StandIns, objects: Mapping[str, ObjectFile], path: Path) -> None:
    """For an executable that has no code of its own."""
    with scratch_folder() as folder:
        weights = _weights_as_assembly(executable.mod, stand_ins, "", folder)
        cc.create_shared(str(path), [*_kernel_files(objects, folder), weights], [_NO_DIGEST])


def link(executable: Any, stand_ins: StandIns, path: Path, linker: str | None) -> None:
    def pack(module: Any, _is_system_lib: bool, prefix: str, folder: str) -> str:
        return _weights_as_assembly(module, stand_ins, prefix, folder)

    if links_directly(linker):
        executable.export_library(str(path), fpack_imports=pack)
    else:
        executable.export_library(str(path), fcompile=linker and cc.cross_compiler(linker))
