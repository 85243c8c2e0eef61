"""Trains a pretrained model again from the corpus."""

from dataclasses import replace
from pathlib import Path

import click
import pandas as pd

import tuning_logs
from costmodel import Dataset, Ranker
from costmodel.learning import provenance
from costmodel.learning.provenance import CPU_KINDS, PRETRAINED, target_fields
from featurize.cpus import typical
from tuning_logs.store.log import GROUP

_CORPUS = Path(tuning_logs.__file__).with_name("corpora")
# How a kernel's time follows the probe's, as the slope between their logarithms.
SENSITIVITY = 0.85
# The probe's seconds while no other tenant shares the core: on the fastest host, and on a typical one.
_QUIET_PROBES = {"AMD EPYC (znver3)": (8.1e-6, 8.1e-6), "AMD EPYC (znver5)": (4.8e-6, 5.9e-6)}
# Where `tircost calibrate` found a machine of the corpus to differ from its entry in `cpus.toml`.
# They are for a typical host's clock.
_MEASURED_RATES = {
    "sapphirerapids": {
        "ghz": 2.98,
        "multiply_adds": 1.84,
        "loads": 1.43,
        "issue": 0.95,
        "call": 9.9,
        "l3_kib": 100_000.0,
        "l2_gbs": 137.0,
        "l3_gbs": 28.0,
        "memory_gbs": 19.0,
    },
    "znver5": {
        "ghz": 3.46,
        "loads": 1.9,
        "issue": 1.23,
        "call": 6.3,
        "l2_gbs": 114.0,
        "l3_gbs": 89.0,
        "memory_gbs": 19.0,
    },
}


def undisturbed_seconds(log: tuning_logs.Log) -> pd.Series:
    """The records' times at the speed of a typical host's core that is left alone."""
    probes = pd.Series([notes.get("probe") for notes in log.notes()], log.records.index, float)
    usual = probes.groupby([log.records[name] for name in GROUP]).transform("median")
    quiet = (
        pd.DataFrame(_QUIET_PROBES, ["fastest", "typical"])
        .T.reindex(log.records["device"])
        .set_axis(probes.index)
    )
    pace = (usual.clip(lower=quiet["fastest"]) / quiet["typical"]).fillna(1)
    return log.records["seconds"] / pace**SENSITIVITY


def _cpu_model(data: Dataset, show_progress: bool) -> Ranker:
    from costmodel.pretrained import stacking  # It needs torch.

    ranker, examples = Ranker(), data.examples()
    ranker.inputs, ranker.trained_on = data.inputs, provenance.of_dataset(data, examples)
    ranker._stages, ranker._time_model = stacking.fit(
        examples, data.inputs, ranker.trained_on, ranker.seed, show_progress
    )
    return ranker


def trained(log: tuning_logs.Log, show_progress: bool = False) -> Ranker:
    """A model for typical machines of the kinds in the log, so that a calibration of any of them applies."""
    data = Dataset.of(log, show_progress=show_progress)
    data = replace(data, records=data.records.assign(seconds=undisturbed_seconds(log).to_numpy()))
    is_cpu = target_fields(log.records["target"].iloc[0])["kind"] in CPU_KINDS
    ranker = _cpu_model(data, show_progress) if is_cpu else Ranker().fit(data, show_progress=show_progress)
    time_model = ranker._time_model
    assert time_model is not None
    cpus = {
        kind: replace(typical(kind), **rates)
        for kind, rates in _MEASURED_RATES.items()
        if kind in time_model.kinds
    }
    ranker._time_model = replace(time_model, devices=[], corpus_cpus=cpus)
    return ranker


def _cuda_logs(folder: Path) -> list[Path]:
    """The MetaSchedule databases under a folder that hold only CUDA records."""
    pairs = sorted({file.parent for file in folder.rglob("database_workload.json*")})
    return [
        pair for pair in pairs if tuning_logs.read(pair).records.target.str.contains('"kind":"cuda"').all()
    ]


def _corpus(name: str) -> list[Path]:
    """The corpus folders that a model learns from: `cpu*` or all others. `*-test` is kept for scoring."""
    folders = [
        each
        for each in sorted(_CORPUS.iterdir())
        if each.is_dir() and not each.name.endswith(("-test", "__pycache__"))
    ]
    return [each for each in folders if each.name.startswith("cpu") == (name == "cpu")]


@click.command()
@click.argument("name", type=click.Choice(["cpu", "gpu"]))
@click.option(
    "--public",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of public logs. The GPU model learns from its CUDA ones too.",
)
def main(name: str, public: Path | None) -> None:
    """Train the CPU or the GPU model, and replace the one that ships."""
    logs = _corpus(name) + (_cuda_logs(public) if public and name == "gpu" else [])
    ranker = trained(tuning_logs.read(*logs), show_progress=True)
    ranker.save(path := PRETRAINED / f"{name}.model")
    click.echo(f"{path}: {ranker}, {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
