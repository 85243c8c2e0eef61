"""Returns to the system the memory that a build has let go."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

WORTH_GIVING_BACK = 2**25  # Fewer bytes are not worth a collection of garbage.


def give_back_memory() -> None:
    """TVM's mutators lie in cycles with their modules, and glibc keeps what was freed for later."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_only_new_objects() -> Iterator[None]:
    """A collection would otherwise look at all that torch, pandas and TVM have imported, for a third of a second."""
    if gc.get_freeze_count():  # The caller does this too, and is to say when it ends.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # The next build would not see this one's garbage.
        gc.unfreeze()
