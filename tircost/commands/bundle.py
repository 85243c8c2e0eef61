"""`tircost bundle export`, `collect` and `import`."""

import shlex
from itertools import islice
from pathlib import Path
from typing import Any

import click

from _tircost_base.errors import TircostError
from _tircost_base.workers import warm_up
from tircost import frontends
from tircost.commands._measuring import SECONDS
from tircost.commands._network import shapes_option
from tircost.commands._output import json_option, note, print_json, print_table
from tircost.commands.features import _bindings

_PATH = click.Path(path_type=Path)


def _say_how_to_run(out: Path) -> None:
    note(f"Copy {out} to the machine with the device, and run: python {shlex.quote(str(out / 'run.py'))}")


@click.group("bundle")
def command() -> None:
    """Time candidates on a machine that has no TVM."""


@command.command("export")
@click.argument("workloads", metavar="WORKLOAD...", nargs=-1, required=True)
@click.option("--target", required=True, help="A CUDA tag such as nvidia/nvidia-h100, native, or JSON.")
@click.option("-o", "--output", "out", required=True, type=_PATH, metavar="DIR", help="The bundle.")
@click.option(
    "--candidates", type=click.IntRange(1), default=128, show_default=True, help="For each workload."
)
@click.option("--best", is_flag=True, help="Export the model's best candidates, not random ones.")
@click.option("--model", type=_PATH, help="Use this model, not the pretrained one. Implies --best.")
@click.option(
    "--log", "logs", multiple=True, type=_PATH, help="Earlier rounds, to learn from and not repeat."
)
@click.option("--cores", type=click.IntRange(1), help="The threads that a CPU kernel uses.")
@click.option(
    "--bind", "bindings", multiple=True, metavar="NAME=SIZE", callback=_bindings, help="A symbolic size."
)
@shapes_option
@click.option("--seed", type=int, default=0, show_default=True, help="Fixes the random choices.")
@click.option("--build-timeout", type=SECONDS, default=20, metavar="S", help="Leave out a slower candidate.")
@json_option
def export(
    workloads: tuple[str, ...],
    target: str,
    out: Path,
    candidates: int,
    best: bool,
    model: Path | None,
    logs: tuple[Path, ...],
    cores: int | None,
    bindings: dict[str, int],
    shapes: dict[str, tuple[int, ...]],
    seed: int,
    build_timeout: float,
    as_json: bool,
) -> None:
    """Write candidates of each WORKLOAD into a self-contained folder.

    A WORKLOAD is a built-in, a TVMScript file, or an ONNX model, which stands for its kernels.
    If DIR is a bundle already, candidates are added until each workload has that many without a result.
    """
    warm_up()
    import tuning_logs
    from tircost.bundle import export_bundle

    ranker = None
    if model is not None:
        from costmodel import Ranker

        ranker = Ranker.load(model)
    chosen: list[Any] = [each for each in workloads if not frontends.for_file(each)]
    for path in filter(frontends.for_file, workloads):
        from tircost.compiler.tune_model import model_tasks

        chosen += model_tasks(path, target, shapes=shapes, bindings=bindings)
    table = export_bundle(
        chosen,
        target,
        out,
        candidates=candidates,
        best=best,
        ranker=ranker,
        log=tuning_logs.read(*logs) if logs else None,
        cores=cores,
        bindings=bindings,
        seed=seed,
        build_timeout=build_timeout,
        show_progress=True,
    )
    if not table["waiting"].any():
        raise TircostError(f"nothing to export. {table['workload'][0]}: {table['note'][0]}.")
    print_json(table) if as_json else print_table(table)
    _say_how_to_run(out)


@command.command("collect")
@click.option("--target", required=True, help="A card such as h100, native, or JSON.")
@click.option("-o", "--output", "out", required=True, type=_PATH, metavar="DIR", help="The bundle.")
@click.option("--kernels", "count", type=click.IntRange(1), default=300, show_default=True)
@click.option(
    "--candidates", type=click.IntRange(1), default=12, show_default=True, help="For each kernel and variant."
)
@click.option("--stock", is_flag=True, help="Draw from MetaSchedule's own search space, as its tuner does.")
@click.option("--cores", type=click.IntRange(1), help="The threads that a CPU kernel uses.")
@click.option("--seed", type=int, default=0, show_default=True, help="Fixes the kernels and the candidates.")
@json_option
def collect(target: str, out: Path, count: int, as_json: bool, **options: Any) -> None:
    """Write a corpus of generated kernels, as `tircost collect` would measure it, into a bundle.

    The same command goes on after a stop, and more --kernels add to it.
    """
    warm_up()
    from tircost import kernels, targets
    from tircost.backend import backend_for
    from tircost.bundle import export_corpus

    generated = kernels.generate(options["seed"], backend_for(targets.resolve(target)).kernel_family)
    table = export_corpus(islice(generated, count), target, out, show_progress=True, **options)
    for row in table[table["note"] != ""].itertuples():
        note(f"{row.workload} is left out: {row.note}.")
    print_json(table) if as_json else click.echo(f"{table['added'].sum()} candidates were added.")
    _say_how_to_run(out)


@command.command("import")
@click.argument("folder", metavar="DIR", type=_PATH)
@click.option(
    "-o", "--output", "log", required=True, type=_PATH, metavar="LOG", help="The database to add to."
)
@click.option("--results", type=_PATH, metavar="FILE", help="The results, if not DIR/results.jsonl.")
@json_option
def import_(folder: Path, log: Path, results: Path | None, as_json: bool) -> None:
    """Add a bundle's results to a tuning log. Results that it has already are not added again."""
    from tircost.bundle import import_bundle

    table = import_bundle(folder, log, results=results, show_progress=True)
    print_json(table) if as_json else print_table(table)
