"""The tensors that are a module's constants, as memory."""

import math
import mmap
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm

_ALIGNMENT = 64  # TVM's kernels count on it.
_HUGE_PAGE_BYTES = 2**21
_LINE_BYTES, _BLOCK_COLUMNS = 64, 16


def _element_bytes(dtype: Any) -> int:
    """0 for a type whose elements are not whole bytes."""
    kind = tvm.DataType(str(dtype))
    return 0 if kind.bits % 8 or kind.lanes > 1 else kind.bits // 8


def has_bytes(value: Any) -> bool:
    """Whether `bytes_of` takes it."""
    is_here = isinstance(value, tvm.runtime.Tensor) and value.device == tvm.cpu()
    return is_here and _element_bytes(value.dtype) > 0 and 0 not in value.shape


def bytes_of(tensor: Any) -> np.ndarray:
    """A flat view, for reading. numpy knows only some of TVM's types."""
    return np.from_dlpack(
        tensor._create_view((math.prod(tensor.shape) * _element_bytes(tensor.dtype),), "uint8")
    )


def aligned_bytes(count: int, allocate: Callable[[int, str], np.ndarray] = np.empty) -> np.ndarray:
    """numpy asks for huge pages, so that a large array fills several times as fast as one of TVM's."""
    memory = allocate(count + _ALIGNMENT, "uint8")
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + count]


def tensor_over(memory: np.ndarray, shape: Sequence[int], dtype: Any) -> Any:
    """A tensor that shares these aligned bytes."""
    return tvm.runtime.from_dlpack(memory)._create_view(tuple(shape), str(dtype))


def zero_tensor(shape: Sequence[int], dtype: Any) -> Any:
    """For a constant that a kernel writes. What that leaves out, such as padding, goes into the library too."""
    kind = tvm.DataType(str(dtype))
    size = math.prod(shape) * -(-kind.bits * kind.lanes // 8)
    return tensor_over(aligned_bytes(max(size, 1), np.zeros), shape, dtype)


def _copied_as(array: np.ndarray, dtype: Any) -> Any:
    memory = aligned_bytes(array.nbytes)
    copy = memory.view(array.dtype).reshape(array.shape)
    if array.ndim < 2 or array.strides[-1] < _LINE_BYTES:
        copy[...] = array
    else:  # numpy goes along the last axis, whose elements each lie in another line of the cache.
        for start in range(0, array.shape[-1], _BLOCK_COLUMNS):
            copy[..., start : start + _BLOCK_COLUMNS] = array[..., start : start + _BLOCK_COLUMNS]
    return tensor_over(memory, array.shape, dtype)


def copied(array: np.ndarray) -> Any:
    """The array as a tensor."""
    if array.nbytes < _HUGE_PAGE_BYTES or not _element_bytes(array.dtype.name):
        return tvm.runtime.tensor(np.asarray(array, order="C"))
    return _copied_as(array, array.dtype.name)


def shared(array: np.ndarray) -> Any:
    """The same for an array that nothing will change. It is copied only if a tensor cannot lie where it does."""
    is_fit = array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0
    if not is_fit or array.nbytes < _HUGE_PAGE_BYTES or not _element_bytes(array.dtype.name):
        return copied(array)
    # TVM takes nothing that is marked as read-only.
    interface = {"data": (array.ctypes.data, False), "shape": (array.nbytes,), "typestr": "|u1", "version": 3}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return tensor_over(memory, array.shape, array.dtype.name)


def is_mapped(array: np.ndarray) -> bool:
    """Whether it is a view of a file."""
    return is_mapped(array.base) if isinstance(array.base, np.ndarray) else isinstance(array.base, mmap.mmap)


def repeated(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """As `np.resize` of a flat array, in memory that `shared` takes."""
    flat = aligned_bytes(math.prod(shape) * values.itemsize).view(values.dtype)
    for start in range(0, len(flat), max(len(values), 1)):
        flat[start : start + len(values)] = values[: len(flat) - start]
    return flat.reshape(shape)


def transposed(tensor: Any, axes: Sequence[int] | None) -> Any:
    """A copy, of a tensor that `has_bytes`."""
    elements = bytes_of(tensor).view(f"u{_element_bytes(tensor.dtype)}").reshape(tuple(tensor.shape))
    return _copied_as(elements.transpose(axes), tensor.dtype)
