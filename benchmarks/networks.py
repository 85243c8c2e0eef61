"""Our time over onnxruntime's and OpenVINO's on whole networks, each an ONNX file with fixed shapes.

`tune_model` checks each library's outputs against onnxruntime's. Each peer and the library are then called from Python
on the same arrays, in turns. OpenVINO is left out unless it is installed. Nothing else may use the cores.
`models/export.py` writes the networks of the docs.

    taskset -c 1 python benchmarks/networks.py FOLDER/*.onnx                    # no trial
    taskset -c 1 python benchmarks/networks.py FOLDER/*.onnx --minutes 4
    python benchmarks/networks.py FOLDER/*.onnx --minutes 4 --threads 2
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from _peers import PEERS
from _turns import in_turns

import costmodel
import tircost
from tircost import frontends, predicting, targets


def compare(
    path: Path, minutes: float, threads: int, folder: Path, predict: bool, precision: str | None
) -> dict[str, Any]:
    budget = {"time_limit": 60 * minutes} if minutes else {"trials": 0}
    row: dict[str, Any] = {"network": path.stem}
    for build in ("build_s",) if minutes else ("build_s", "again_s"):
        start = time.monotonic()
        result = tircost.tune_model(
            path, work_dir=folder / build, cores=threads, precision=precision, show=False, **budget
        )
        row[build] = time.monotonic() - start
    if result.matches is False:
        raise click.ClickException(f"the outputs of {path} differ, first at {result.first_difference}")
    library, inputs = result.load(), frontends.load(path, {}, {}).sample_inputs({}, 0)
    for name, peer in PEERS.items():
        row[name], theirs = in_turns(
            lambda: library(inputs), peer(path, inputs, threads, precision), threads, rounds=9
        )
    seconds = row[name] * theirs
    row |= {
        "faster_peer": max(map(row.get, PEERS)),
        "our_ms": seconds * 1e3,
        "trials": result.tasks.trials.sum(),
    }
    if predict:
        target = targets.resolve("native", threads)
        guess = predicting.predict_network(
            path, target, costmodel.Ranker.pretrained(target), {}, {}, precision
        )
        row["predicted_over_measured"] = guess.time.seconds / seconds
    return row | {"error": f"{result.relative_error:.0e}", "matches": result.matches}


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--minutes", default=0.0, help="Of tuning. With none, each network is built twice.")
@click.option("--threads", default=1, show_default=True)
@click.option(
    "--predict", is_flag=True, help="Also compare `tircost predict`'s latency with the measured one."
)
@click.option("--precision", type=click.Choice(["bfloat16"]), help="For tircost and OpenVINO.")
def main(
    models: tuple[Path, ...], minutes: float, threads: int, predict: bool, precision: str | None
) -> None:
    rows = []
    for path in models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TIRCOST_CACHE_DIR"] = folder  # No earlier winner or calibration counts.
            rows.append(compare(path, minutes, threads, Path(folder), predict, precision))
        click.echo(rows[-1], err=True)
    table = pd.DataFrame(rows)
    click.echo(table.to_string(index=False, float_format="{:.2f}".format))
    for name in (*PEERS, "faster_peer"):
        click.echo(
            f"{name}: geometric mean {np.exp(np.log(table[name]).mean()):.2f}, worst {table[name].max():.2f}"
        )


if __name__ == "__main__":
    main()
