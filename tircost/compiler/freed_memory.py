"""Returns to the system the memory that a build has let go."""

import ctypes
import gc
from contextlib import suppress

WORTH_GIVING_BACK = 2**25  # Fewer bytes are not worth a collection of garbage.


def give_back_memory() -> None:
    """TVM's mutators lie in cycles with their modules, and glibc keeps what was freed for later."""
    gc.collect()
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
