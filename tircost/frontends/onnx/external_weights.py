"""Weights that lie in other files than the model's, as arrays that map those files."""

import copy
import math
import mmap
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper

_PLAIN_TYPES = (
    *("FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"),
    *("INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64"),
)


def _place(weight: onnx.TensorProto, folder: Path) -> tuple[Path, int, np.dtype] | None:
    """None for one that onnx is to read itself."""
    is_plain = onnx.TensorProto.DataType.Name(weight.data_type) in _PLAIN_TYPES
    if not (is_plain and external_data_helper.uses_external_data(weight)):
        return None
    place = external_data_helper.ExternalDataInfo(weight)
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(weight.data_type))
    if not place.length or place.length != math.prod(weight.dims) * dtype.itemsize:
        return None
    # By reading its last byte, onnx refuses a file that is too short, or that lies outside the folder.
    last = {"location": place.location, "offset": (place.offset or 0) + place.length - 1, "length": 1}
    entries = [{"key": key, "value": str(value)} for key, value in last.items()]
    probe = onnx.TensorProto(name=weight.name, data_location=weight.data_location, external_data=entries)
    external_data_helper.load_external_data_for_tensor(probe, str(folder))
    return (folder / place.location, place.offset or 0, dtype) if probe.raw_data else None


def mapped(model: onnx.ModelProto, folder: Path) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of the model that needs no other file, and by name the weights that it lacks.

    Reading them into the model, and from there into arrays, would copy each three times.
    """

    @cache
    def content_of(path: Path) -> mmap.mmap:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    model, arrays = copy.deepcopy(model), {}
    for at, weight in reversed(list(enumerate(model.graph.initializer))):
        if place := _place(weight, folder):
            path, offset, dtype = place
            arrays[weight.name] = np.ndarray(tuple(weight.dims), dtype, content_of(path), offset)
            del model.graph.initializer[at]
    onnx.load_external_data_for_model(model, str(folder))
    return model, arrays
