"""Opens a private copy of a library, once the copy is known to be whole.

The system's loader gives the open library again for a path that it has seen, and it maps the file, so that writing
over the file changes running code. A copy has neither fault, and is the very thing whose digest was compared.
"""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from _tircost_base.errors import TircostError
from tircost.runtime import elf, weights
from tircost.runtime.description import Description, description_path, digest_of
from tircost.text import first_line

_OPEN_FILES = "/proc/self/fd/"
_COPY_BYTES = 1 << 20
_copies = itertools.count()


def _unique_path(descriptor: int) -> str:
    """Descriptors are used again, so the path also spells a serial number, in steps that lead nowhere."""
    steps = "".join("./" if digit == "0" else ".//" for digit in f"{next(_copies):b}")
    return f"{_OPEN_FILES}{steps}{descriptor}"


@contextmanager
def _private_file() -> Iterator[tuple[Any, str]]:
    """An empty file, and its path. One in memory needs no folder that may be written to and run from."""
    descriptor = None
    if hasattr(os, "memfd_create") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            descriptor = os.memfd_create("tircost-library")
    if descriptor is None:
        with tempfile.NamedTemporaryFile(prefix=f"tircost-{next(_copies)}-") as file:
            yield file, file.name
    else:
        with open(descriptor, "w+b") as file:
            yield file, _unique_path(descriptor)


def _require_whole(library: Path, copy: BinaryIO, description: Description) -> None:
    if description.digest is None:
        if elf.is_cut_short(copy):
            raise TircostError(f"{library} is cut short. Copy it again.")
    elif digest_of(description.interface, copy) != description.digest:
        raise TircostError(
            f"{library} does not match {description_path(library).name}: one of them is damaged, "
            "or they are from different builds. Copy both again."
        )


@contextmanager
def _private_copy(library: Path) -> Iterator[tuple[Any, str]]:
    with library.open("rb") as original, _private_file() as (copy, path):
        shutil.copyfileobj(original, copy, _COPY_BYTES)
        copy.flush()
        yield copy, path


def _opened(path: str) -> Any:
    """Unlike `load_module`, it does not keep the library for the life of the process."""
    import tvm_ffi

    return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")


def load_kernels(library: Path) -> Any:
    """TVM's module for a library of kernels that was just built, in a folder that may not be run from."""
    with _private_copy(library) as (_, path):
        return _opened(path)


def _module(copy: BinaryIO, path: str) -> Any:
    found = weights.find(copy, path) if path.startswith(_OPEN_FILES) else None
    executable = None if found is None else found.take_executable(copy)
    module = _opened(path)
    if found is not None:
        found.release(copy)
    if executable is None:
        return module
    executable.import_module(module)
    return executable


def load_library(library: Path, description: Description) -> Any:
    """TVM's module for it. The library is unloaded when the module and its functions are gone."""
    if library.suffix == ".rejected":
        raise TircostError(f"{library} was rejected, since its outputs are wrong.")
    try:
        with _private_copy(library) as (copy, path):
            _require_whole(library, copy, description)
            module = _module(copy, path)
            if not module.implements_function("vm_load_executable"):
                raise TircostError(f"{library} is not a compiled network.")
            return module
    except TircostError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise TircostError(f"{library} cannot be loaded: {first_line(error)}") from None
