"""Keeps Python's collector from looking again and again at all that torch, pandas and TVM have imported."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_IMMORTAL_OBJECTS = 5000  # Python 3.12 may count some as frozen by itself.


def _is_frozen() -> bool:
    """Whether the caller has set objects aside, as a server does before it forks. That is then left as it is."""
    return gc.get_freeze_count() > _IMMORTAL_OBJECTS


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and no garbage, and looking for some takes a fifth of their time."""
    was_collecting, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules and not _is_frozen():
            # This makes them old at once, which three collections would do.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A collection of all would take a third of a second."""
    if _is_frozen():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # The next such block would not see this one's garbage.
        gc.unfreeze()
