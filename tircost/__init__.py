"""Tells a TVM user which schedule will be fast, and why, before they pay to compile and run it."""

import lazy_loader

from _tircost_base.garbage import importing

__version__ = "0.1.0"

# The names in `__init__.pyi` load on first use, so that `tircost --help` imports no TVM.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with importing():
        return _load(name)
