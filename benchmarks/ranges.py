"""The time of a library for a range of sizes, over that of one built for the size in use, and over onnxruntime's.

Both are built with no trial, checked against onnxruntime, and called in turns. Nothing else may use the core.

    taskset -c 1 python benchmarks/ranges.py minilm.onnx --bind batch_size=1,sequence_length=1..512 \\
        --at sequence_length=16 --at sequence_length=100
"""

import tempfile
from pathlib import Path
from typing import Any

import click
import pandas as pd
from _peers import PEERS
from _turns import in_turns

import tircost
from tircost import frontends
from tircost.commands._network import bindings_option


def library(path: Path, bindings: dict[str, Any], threads: int) -> tircost.CompiledModel:
    with tempfile.TemporaryDirectory() as folder:
        options = {"work_dir": folder, "trials": 0, "cores": threads, "show": False}
        return tircost.tune_model(path, bindings=bindings, **options).load()


def compare(path: Path, ranged: Any, bindings: dict[str, Any], threads: int) -> dict[str, float]:
    fixed, inputs = library(path, bindings, threads), frontends.load(path, {}, bindings).sample_inputs({}, 0)
    ratio, seconds = in_turns(lambda: ranged(inputs), lambda: fixed(inputs), threads, rounds=9)
    over_peer, _ = in_turns(
        lambda: ranged(inputs), PEERS["onnxruntime"](path, inputs, threads), threads, rounds=9
    )
    return {"fixed_ms": seconds * 1e3, "over_fixed": ratio, "over_onnxruntime": over_peer}


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@bindings_option
@click.option("--at", "points", metavar="NAME=SIZE,...", multiple=True, required=True, help="Sizes in use.")
@click.option("--threads", default=1, show_default=True)
def main(model: Path, bindings: dict[str, Any], points: tuple[str, ...], threads: int) -> None:
    ranged, rows = library(model, bindings, threads), []
    for point in points:
        sizes = {name: int(size) for name, size in (each.split("=") for each in point.split(","))}
        rows.append({"sizes": point} | compare(model, ranged, bindings | sizes, threads))
        click.echo(rows[-1], err=True)
    click.echo(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
