"""The libraries that a compiled network is timed beside, each as a call on the same arrays."""

import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import onnxruntime


def _onnxruntime(
    path: Path, inputs: dict[str, Any], threads: int, precision: str | None = None
) -> Callable[[], Any]:
    """It has no lower precision."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, inputs)


def _forbids_int8_activations(path: Path) -> bool:
    nodes = [each for each in onnx.load(path).graph.node if each.op_type == "MatMulNBits"]
    levels = (next((each.i for each in node.attribute if each.name == "accuracy_level"), 0) for node in nodes)
    return any(each != 4 for each in levels)


def _openvino(
    path: Path, inputs: dict[str, Any], threads: int, precision: str | None = None
) -> Callable[[], Any]:
    """Unless it is told otherwise, it computes in bfloat16 on a CPU that has it.

    With VNNI it also quantizes the activations of a matmul by 4-bit weights, whatever the model allows.
    """
    sys.modules["openvino.tools.ovc"] = None  # Its converter reports each import to Intel, and is not needed.
    import openvino

    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if precision else "f32",
        "ENABLE_CPU_PINNING": False,
    }
    if _forbids_int8_activations(path):
        options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0
    request = openvino.Core().compile_model(str(path), "CPU", options).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)


PEERS = {"onnxruntime": _onnxruntime} | ({"openvino": _openvino} if find_spec("openvino") else {})
