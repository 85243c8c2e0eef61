"""Tells a TVM user which schedule will be fast, and why, before they pay to compile and run it."""

import gc
import sys

import lazy_loader

__version__ = "0.1.0"

# The names in `__init__.pyi` load on first use, so that `tircost --help` imports no TVM.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Imports make many objects and no garbage, and looking for some takes a fifth of their time."""
    was_collecting, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        return _load(name)
    finally:
        if len(sys.modules) > modules and not gc.get_freeze_count():
            # This makes them old at once, which three collections would do.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()
