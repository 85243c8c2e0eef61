"""Quantized copies of an ONNX model, such as onnxruntime's tools write, to see what they would gain."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tircost.frontends.network import Arrays

_BLOCK, _MIDDLE_STEP = 32, 8
_FIRST_OPSET = 13  # With a scale for each filter.


def write_int8(
    path: str | os.PathLike[str], output: Path, samples: Iterable[Arrays], activations: str = "QUInt8"
) -> None:
    """A QDQ model with int8 weights and a scale for each filter. Its activations are calibrated on the samples."""
    from onnxruntime import quantization

    quantization.quant_pre_process(Path(path), output, skip_symbolic_shape=True)
    model, left = onnx.load(output), iter(samples)
    if any(not each.domain and each.version < _FIRST_OPSET for each in model.opset_import):
        model = onnx.version_converter.convert_version(model, _FIRST_OPSET)
    # As onnxruntime advises, only a transformer's matmuls are quantized.
    has_convolutions = any(node.op_type == "Conv" for node in model.graph.node)
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # It gives advice to the root logger.
    try:
        quantization.quantize_static(
            model,
            output,
            SimpleNamespace(get_next=lambda: next(left, None)),
            op_types_to_quantize=None if has_convolutions else ["MatMul", "Gemm"],
            per_channel=True,
            activation_type=quantization.QuantType[activations],
        )
    finally:
        logging.disable(before)


def _in_blocks(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bytes of two steps each, and scales that take each block's largest magnitude to the lowest step."""
    blocks = rows.reshape(len(rows), -1, _BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -_MIDDLE_STEP
    steps = np.clip(np.rint(blocks / np.where(scales, scales, 1)) + _MIDDLE_STEP, 0, 15).astype("uint8")
    return steps[..., ::2] | steps[..., 1::2] << 4, scales[..., 0].astype("float32")


def _rows_of_weights(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]) -> np.ndarray | None:
    """One for each column of the result, if the node is a plain matmul by a matrix that has whole blocks."""
    if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in weights:
        return None
    options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    matrix = numpy_helper.to_array(weights[node.input[1]])
    is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
    if not is_plain or matrix.ndim != 2 or matrix.dtype != "float32":
        return None
    rows = matrix if options.get("transB") else matrix.T
    return None if rows.shape[1] % _BLOCK else rows


def write_int4(path: str | os.PathLike[str], output: Path) -> None:
    """Each matmul by constant weights becomes a `MatMulNBits` in blocks of 32, which allows int8 activations."""
    model = onnx.load(path, format="protobuf")
    weights, nodes = {each.name: each for each in model.graph.initializer}, []
    for node in model.graph.node:
        if (rows := _rows_of_weights(node, weights)) is None:
            nodes.append(node)
            continue
        result, bias = node.output[0], [name for name in node.input[2:] if name]
        names, product = [f"{result}/steps", f"{result}/scales"], f"{result}/product" if bias else result
        weights |= dict(zip(names, map(numpy_helper.from_array, _in_blocks(rows), names), strict=True))
        sizes = {"N": rows.shape[0], "K": rows.shape[1], "block_size": _BLOCK, "accuracy_level": 4}
        nodes.append(
            helper.make_node(
                "MatMulNBits", [node.input[0], *names], [product], None, None, "com.microsoft", **sizes
            )
        )
        nodes += [helper.make_node("Add", [product, *bias], [result])] if bias else []
    graph = helper.make_graph(
        nodes, model.graph.name, model.graph.input, model.graph.output, weights.values()
    )
    opsets = {"com.microsoft": 1} | {each.domain: each.version for each in model.opset_import}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    quantized = helper.make_model(
        graph, opset_imports=imports, ir_version=model.ir_version, functions=model.functions
    )
    onnx.save(quantized, output, save_as_external_data=True, location=f"{output.name}.data")
