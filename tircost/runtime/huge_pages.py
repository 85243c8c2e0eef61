"""Moves a library's weights into huge pages, on Linux 6.1 or later.

Each call reads all of them. In pages of 4 kB, it waits again and again for the address of the next page.
"""

import ctypes
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MAPS = Path("/proc/self/maps")
_PAGE_BYTES = 2**21
_MADV_COLLAPSE = 25


def _are_on_request() -> bool:
    """Otherwise the system gives them unasked, or its administrator has turned them off."""
    with suppress(OSError):
        has_usual_size = int((_SETTINGS / "hpage_pmd_size").read_text()) == _PAGE_BYTES
        return has_usual_size and "[madvise]" in (_SETTINGS / "enabled").read_text()
    return False


def _allocated() -> list[range]:
    """The addresses of the process's memory that no file backs."""
    found = []
    for line in io.BytesIO(_MAPS.read_bytes()):  # A file's name may hold a carriage return.
        addresses, access, _, _, _, *name = line.split()
        if access == b"rw-p" and name in ([], [b"[heap]"]):
            found.append(range(*(int(each, 16) for each in addresses.split(b"-"))))
    return found


def _new_pages(before: list[range], after: list[range]) -> Iterator[int]:
    for span in set(after) - set(before):
        earlier = [each for each in before if each.start < span.stop and span.start < each.stop]
        for start in range(span.start + -span.start % _PAGE_BYTES, span.stop - _PAGE_BYTES + 1, _PAGE_BYTES):
            if not any(start in each and start + _PAGE_BYTES <= each.stop for each in earlier):
                yield start


@contextmanager
def in_huge_pages() -> Iterator[None]:
    """For the memory that the block allocates. TVM does not say where it has put the weights."""
    if not (_are_on_request() and _MAPS.exists()):
        yield
        return
    before = _allocated()
    yield
    advise = ctypes.CDLL(None).madvise
    for start in _new_pages(before, _allocated()):
        # It changes no content, and a page for which it fails stays as it is.
        advise(ctypes.c_void_p(start), ctypes.c_size_t(_PAGE_BYTES), _MADV_COLLAPSE)
