"""A library of kernels whose scratch memory does not start at zero. `dirty_scratch.cc` sees to that."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import tvm

from tircost.compiler import linking
from tircost.compiler.objects import SYMBOL_PREFIX, ObjectFile


def link(objects: Mapping[str, ObjectFile], library: Path) -> None:
    linking.link_kernels(objects, Path(__file__).with_suffix(".cc"), library)


@cache
def _opened(library: Path) -> tuple[Any, ctypes.CDLL]:
    return tvm.runtime.load_module(str(library)), ctypes.CDLL(str(library))


def kernel(library: Path, name: str) -> Callable[..., Any]:
    module, symbols = _opened(library)
    return partial(module["tircost_call_dirty"], ctypes.cast(symbols[SYMBOL_PREFIX + name], ctypes.c_void_p))
