"""`tircost collect`."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import click

from tircost import frontends
from tircost.commands._measuring import measuring_options, with_timeouts
from tircost.commands._network import bindings_option, shapes_option
from tircost.commands._output import json_option, note, print_json, printable


def _counts(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> list[int]:
    words = [word for text in given for word in text.split(",")]
    if not all(word.isdecimal() and int(word) for word in words):
        raise click.BadParameter("write one or more thread counts, such as 1,8.")
    return [int(word) for word in words]


def _kernels(workloads: tuple[str, ...], target: Any, **sizes: Any) -> list[Any]:
    """A model stands for its kernels, which are named after it."""
    if any(sizes.values()) and not any(map(frontends.for_file, workloads)):
        raise click.UsageError("--input and --bind give the sizes of a model, and none is named.")
    found: list[Any] = []
    for workload in workloads:
        if not frontends.for_file(workload):
            found.append(workload)
            continue
        from tircost.compiler.tune_model import model_tasks

        for task in model_tasks(workload, target, **sizes):
            found.append(dataclasses.replace(task, name=f"{Path(workload).name}:{task.name}"))
    return found


@click.command()
@click.argument("specs", nargs=-1, metavar="[WORKLOAD]...")
@click.option(
    "-o", "--output", "--work-dir", "folder", type=click.Path(path_type=Path), required=True, help="The log."
)
@click.option("--kernels", "kernel_count", type=click.IntRange(1), default=300, show_default=True)
@click.option("--candidates", type=click.IntRange(1), default=96, show_default=True, help="For each kernel.")
@click.option(
    "--near-best",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.25,
    show_default=True,
    help="The share of candidates that are neighbours of the fastest.",
)
@click.option(
    "--guided",
    type=click.FloatRange(0, 1),
    default=0.0,
    show_default=True,
    help="The share of candidates that the pretrained model picks, each the best of ten random ones.",
)
@click.option(
    "--thin/--no-thin",
    default=True,
    help="Draw heavily unrolled schedules, which are slow to build, less often.",
)
@click.option(
    "--cores",
    metavar="N[,N...]",
    multiple=True,
    callback=_counts,
    help="Thread counts, which kernels take in turn.  [default: 1 and all]",
)
@click.option(
    "--cold-weights", is_flag=True, help="Also time each candidate with its constant weights in no cache."
)
@click.option("--stock", is_flag=True, help="Draw from MetaSchedule's own search space, as its tuner does.")
@shapes_option
@bindings_option
@measuring_options
@json_option
def command(
    specs: tuple[str, ...],
    folder: Path,
    shapes: dict[str, Any],
    bindings: dict[str, Any],
    build_timeout: float | None,
    run_timeout: float | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Measure a corpus of generated kernels, or of the given ones. The same command goes on after a stop.

    A WORKLOAD is a built-in, a TVMScript file, or an ONNX model, which stands for its kernels.
    """
    started = time.monotonic()
    from tircost.tuning import corpus

    settings = with_timeouts(corpus.SETTINGS, build_timeout, run_timeout)
    given = _kernels(specs, options["target"], shapes=shapes, bindings=bindings)
    summary = corpus.collect(
        folder, specs=given if specs else None, settings=settings, started=started, **options
    )
    for spec, reason in summary.skipped.items():
        note(f"{spec} has no valid schedule: {reason}.")
    if as_json:
        print_json(dataclasses.asdict(summary))
    else:
        click.echo(
            printable(
                f"{folder}: {summary.records} records of {summary.kernels} kernels on {summary.device}; "
                f"{summary.new_records} new, of which {summary.new_failures} failed ({summary.stopped_by})"
            )
        )
    return 130 if summary.stopped_by == "interrupted" else 0
