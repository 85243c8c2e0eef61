"""What the cost model adds to a network: its time, and that after trials, over the time with the rule's first guesses.

    taskset -c 1 python benchmarks/choices.py FOLDER/*.onnx --trials 64

The libraries are timed in turns. Estimates choose each kernel's variant in all of them.
"""

import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import click
import pandas as pd
from _turns import in_turns

import tircost
from tircost import frontends
from tircost.tuning.form_tuner import FormTuner


def compare(path: Path, trials: int, folder: Path) -> dict[str, Any]:
    inputs = frontends.load(path, {}, {}).sample_inputs({}, 0)

    def built(name: str, trials: int = 0) -> Any:
        result = tircost.tune_model(
            path, work_dir=folder / name, trials=trials, cores=1, reuse=False, show=False
        )
        library = result.load()
        return lambda: library(inputs), len(result.tasks)

    with mock.patch.object(FormTuner, "choose", lambda self, count, hurry: self.space.first(count)):
        guessed, kernels = built("guess")
    row = {"network": path.stem, "model": in_turns(built("model")[0], guessed, 1)[0]}
    if trials:
        row["trials"] = in_turns(built("trials", trials * kernels)[0], guessed, 1)[0]
    return row


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--trials", default=0, help="For each kernel, on average.")
def main(models: tuple[Path, ...], trials: int) -> None:
    rows = []
    for path in models:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(compare(path, trials, Path(folder)))
        click.echo(rows[-1], err=True)
    click.echo(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
