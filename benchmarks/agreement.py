"""How often a language model at a lower precision picks the token that it picks in float32, beside the peers.

    python benchmarks/agreement.py nets/distilgpt2.onnx      # from `models/export.py`; it needs transformers

The text is the Apache licence. Its first passages calibrate int8, and the others are scored. `error` is the root mean
square distance of the logits from the quantized model's exact ones, as a share of theirs. For int8, exact is ONNX's
reference evaluator in float64. For int4 it is onnxruntime with no optimization and float activations, and for bfloat16
the float32 model.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
import pandas as pd
import transformers
from _peers import PEERS
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import tircost
from tircost import frontends
from tircost.frontends.onnx import quantizing

_CALIBRATING = 4


def _passages(tokenizer: str, tokens: int) -> list[dict[str, np.ndarray]]:
    text = " ".join(Path(__file__).parents[1].joinpath("LICENSE").read_text().split())
    ids = transformers.AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids
    return [{"x": each} for each in np.reshape(ids[: len(ids) // tokens * tokens], (-1, 1, tokens))]


def _logits(run: Callable[[Any], Any], passages: list[Any]) -> np.ndarray:
    return np.concatenate([np.array(run(each)) for each in passages])


class LayerNormalization(OpRun):
    """Over the last axis. The evaluator's own rounds to float32."""

    def _run(self, x: Any, scale: Any, bias: Any, epsilon: float, **_: Any) -> tuple[Any]:
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return (normal * scale + bias,)


def _in_float64(path: Path) -> Callable[[Any], Any]:
    """A value next to a tie goes to either side in float32, so no runtime's own result can stand for the exact one."""
    model = onnx.load(path)
    attributes = [each for node in model.graph.node for each in node.attribute]
    for tensor in (*model.graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor).astype("float64")
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for each in attributes:
        if each.name == "to" and each.i == onnx.TensorProto.FLOAT:
            each.i = onnx.TensorProto.DOUBLE
    # Its evaluator has the quantizing operators only from opset 19 on.
    evaluator = ReferenceEvaluator(model.graph, opsets={"": 19}, new_ops=[LayerNormalization])
    return lambda inputs: evaluator.run(["y"], inputs)[0]


def _rows(
    path: Path, precision: str, passages: list[Any], tokens: np.ndarray, folder: Path
) -> list[dict[str, Any]]:
    own = precision if precision == "bfloat16" else None
    result = tircost.tune_model(
        path, work_dir=folder / precision, trials=0, cores=1, precision=own, show=False
    )
    network, library = frontends.load(path, {}, {}), result.load()
    plain = network._probe(network._model)
    exact = _logits(_in_float64(path) if precision == "int8" else lambda inputs: plain(inputs)["y"], passages)
    found = {"exact": exact, "tircost": _logits(lambda inputs: library(inputs)["y"], passages)}
    for name, peer in PEERS.items() if own is None else ():
        inputs = {"x": passages[0]["x"].copy()}
        call = peer(path, inputs, 1)

        def run(passage: Any, inputs: Any = inputs, call: Any = call) -> Any:
            inputs["x"][...] = passage["x"]
            return call()[0]

        found[name] = _logits(run, passages)
    return [
        {
            "precision": precision,
            "runtime": name,
            "same_token": np.mean(logits.argmax(-1) == tokens),
            "error": np.linalg.norm(logits - exact) / np.linalg.norm(exact),
        }
        for name, logits in found.items()
    ]


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.option("--tokenizer", default="distilbert/distilgpt2", show_default=True)
def main(model: Path, tokenizer: str) -> None:
    network = frontends.load(model, {}, {})
    passages = _passages(tokenizer, network.shapes["x"][1])
    scored, rows = passages[_CALIBRATING:], []
    tokens = _logits(lambda inputs: network.evaluate(inputs)["y"], scored).argmax(-1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths = {"int8": folder / "int8.onnx", "int4": folder / "int4.onnx", "bfloat16": model}
        quantizing.write_int8(model, paths["int8"], passages[:_CALIBRATING])
        quantizing.write_int4(model, paths["int4"])
        for precision, path in paths.items():
            rows += _rows(path, precision, scored, tokens, folder)
            click.echo(f"{precision} is done", err=True)
    click.echo(pd.DataFrame(rows).to_string(index=False, float_format="{:.4f}".format))


if __name__ == "__main__":
    main()
