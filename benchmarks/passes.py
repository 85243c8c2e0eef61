"""Whether the cost model would choose layouts and fusion better than their passes' own counts do.

Each network is built with no trial, as usual and without one pass. The table has its time without the pass over its
usual time, as measured in turns and as predicted. Below 1, the pass should not have applied.

    taskset -c 1 python benchmarks/passes.py FOLDER/*.onnx
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import click
import pandas as pd
from _turns import in_turns

import costmodel
import tircost
from tircost import frontends, predicting, targets
from tircost.compiler.tune_model import model_tasks
from tircost.ir.tir import program_key

PASSES = "layout.put_channels_last", "row_fusion.fuse_rows", "attention_fusion.fuse_attention"


def compare(path: Path, folder: Path) -> Iterator[dict[str, Any]]:
    inputs, target = frontends.load(path, {}, {}).sample_inputs({}, 0), targets.resolve("native", 1)

    def kernels() -> set[int]:
        return {program_key(each.mod) for each in model_tasks(path, target)}

    def built(name: str) -> tuple[Any, float]:
        result = tircost.tune_model(path, target, work_dir=folder / name, trials=0, reuse=False, show=False)
        prediction = predicting.predict_network(path, target, costmodel.Ranker.pretrained(target), {}, {})
        library = result.load()
        return lambda: library(inputs), prediction.time.seconds

    usual_kernels, (usual, usual_seconds) = kernels(), built("usual")
    for name in PASSES:
        with mock.patch(f"tircost.graph.{name}", lambda mod, target: mod):
            if kernels() == usual_kernels:
                continue
            other, seconds = built(name)
        ratios = {"measured": in_turns(other, usual, 1)[0], "predicted": seconds / usual_seconds}
        yield {"network": path.stem, "without": name, **ratios}


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(models: tuple[Path, ...]) -> None:
    rows = []
    for path in models:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(path, Path(folder))
    click.echo(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
