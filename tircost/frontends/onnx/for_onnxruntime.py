"""Copies of a model that onnxruntime can be the reference for. They share its weights."""

from collections.abc import Callable, Iterable
from typing import Any

import onnx
from onnx import helper

from tircost.frontends.onnx.editing import Nodes

_RECURRENT = ("RNN", "GRU", "LSTM")
_BATCHED_INPUTS = (0, 5, 6)  # The data and the first states.
_SWAP, _BATCH_FIRST = [1, 0, 2], [2, 0, 1, 3]


def _changed(message: Any, **fields: Any) -> Any:
    """A copy in which these fields are replaced, and so never copied."""
    return type(message)(**{field.name: value for field, value in message.ListFields()} | fields)


def _without(node: onnx.NodeProto, attribute: str, **fields: Any) -> onnx.NodeProto:
    return _changed(node, attribute=[each for each in node.attribute if each.name != attribute], **fields)


def _replacing(
    model: onnx.ModelProto,
    applies: Callable[[onnx.NodeProto], bool],
    replacement: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]],
) -> onnx.ModelProto:
    if not any(map(applies, model.graph.node)):
        return model
    nodes = [each for node in model.graph.node for each in (replacement(node) if applies(node) else [node])]
    return _changed(model, graph=_changed(model.graph, node=nodes))


def with_float_activations(model: onnx.ModelProto) -> onnx.ModelProto:
    return _replacing(
        model, lambda node: node.op_type == "MatMulNBits", lambda node: [_without(node, "accuracy_level")]
    )


def _has_batch_first(node: onnx.NodeProto) -> bool:
    return node.op_type in _RECURRENT and any(each.name == "layout" and each.i for each in node.attribute)


def _between_transposes(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    before = Nodes(f"{''.join(node.output)}/steps_first")
    inputs = [
        before.add("Transpose", name, perm=_SWAP) if name and at in _BATCHED_INPUTS else name
        for at, name in enumerate(node.input)
    ]
    outputs = [name and f"{name}/steps_first" for name in node.output]
    after = [
        helper.make_node("Transpose", [made], [name], perm=_SWAP if at else _BATCH_FIRST)
        for at, (made, name) in enumerate(zip(outputs, node.output, strict=True))
        if name
    ]
    return [*before.written, _without(node, "layout", input=inputs, output=outputs), *after]


def with_steps_first(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime refuses a recurrent layer whose batch comes first, and ONNX's evaluator ignores `sequence_lens`."""
    return _replacing(model, _has_batch_first, _between_transposes)
