"""`tircost tune`."""

import time
import warnings
from pathlib import Path
from typing import Any

import click

from _tircost_base.files import check_output, replacing
from _tircost_base.workers import warm_up
from tircost import frontends
from tircost.commands._measuring import measuring_options, with_timeouts
from tircost.commands._network import bindings_option, model_options, tune_network
from tircost.commands._output import json_option, note, print_json, printable

SCHEDULE_FILE = "best.py"
_FIELDS = (
    "seconds",
    "gflops",
    "trials",
    "failures",
    "checked",
    "check",
    "stopped_by",
    "reason",
    "rule",
    "variant",
    "relative_error",
)


@click.command()
@click.argument("workload")
@click.option("--work-dir", type=click.Path(path_type=Path), required=True, help="Where the records go.")
@click.option("--cores", type=click.IntRange(1), help="The threads that the kernel will use.  [default: all]")
@click.option(
    "--trials",
    type=click.IntRange(0),
    help="The records that the work directory is to hold; with 0 the model chooses alone.  "
    "[default: 128 a kernel, or no limit with --time-limit]",
)
@click.option(
    "--patience", type=click.IntRange(1), help="Stop after this many trials that gain less than 1%."
)
@click.option(
    "--model", type=click.Path(path_type=Path), help="A cost model, in place of the pretrained one."
)
@bindings_option
@click.option(
    "--reuse/--no-reuse",
    default=None,
    help="Keep winners, kernels and libraries in the cache folder, and use those there.  [default: only for a network]",
)
@model_options
@measuring_options
@json_option
def command(
    workload: str, build_timeout: float | None, run_timeout: float | None, as_json: bool, **options: Any
) -> int:
    """Find a fast schedule for WORKLOAD: a TVMScript file, or a built-in such as matmul:512x512x512.

    For an ONNX model, tune all of its kernels and compile it into a library.

    Ctrl-C stops with the best so far, and the same command goes on from there.
    """
    options["started"] = time.monotonic()
    if not (frontends.for_file(workload) and options["trials"] == 0):  # That may come from the cache.
        warm_up()  # The workers import TVM while this process does.
    if options["reuse"] is None:
        del options["reuse"]
    from tircost.measure import Settings

    options["settings"] = with_timeouts(Settings(), build_timeout, run_timeout)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        if frontends.for_file(workload):
            return tune_network(workload, as_json, options)
        if any([options.pop(name) for name in ("shapes", "inputs", "output")]):
            raise click.UsageError("--input, --sample-inputs and --output are for an ONNX model.")
        stopped_by = _kernel(workload, as_json, options)
    return 130 if stopped_by == "interrupted" else 0


def _is_schedule(path: Path) -> bool:
    """Whether it starts as TVM prints a module, and lies beside the log that it came from."""
    with path.open("rb") as file:
        printed = file.read(64).startswith(b"# from tvm.script import")
    return printed and path.with_name("database_workload.json").exists()


def _kernel(workload: str, as_json: bool, options: dict[str, Any]) -> str:
    from tircost.ir.tir import as_script
    from tircost.text import duration
    from tircost.tuning.display import variant_in_brief
    from tircost.tuning.tuner import tune

    path = options["work_dir"] / SCHEDULE_FILE
    inputs = [workload, *filter(None, [options["model"]])]
    check_output(path, "a schedule that tircost wrote", _is_schedule, inputs)
    result = tune(workload, **options)
    with replacing(path) as scratch:
        scratch.write_text(as_script(result.program) + "\n", "utf-8")
    if as_json:
        facts = {
            "workload": workload,
            "target": str(result.target),
            "work_dir": result.work_dir,
            "schedule": path,
        }
        print_json(facts | {name: getattr(result, name) for name in _FIELDS})
        return result.stopped_by
    speed = f", {result.gflops:.3g} GFLOP/s" if result.gflops > 0 else ""
    lines = [
        f"kernel    {workload}",
        f"time      {duration(result.seconds)}{speed}" if result.seconds > 0 else "time      not measured",
        f"trials    {result.trials} (stopped by: {result.stopped_by})",
        *(f"failed    {count} x {cause}" for cause, count in result.failures.items()),
        *([f"rule      {result.rule}"] if result.rule else []),
        *([f"variant   {variant}"] if (variant := variant_in_brief(result.variant)) else []),
        f"output    {result.check}",
        *(
            [f"error     {result.relative_error:.2g} of the largest value in float32"]
            if options["precision"]
            else []
        ),
        *([f"note      {result.reason}"] if result.reason else []),
        f"schedule  {path}",
    ]
    click.echo("\n".join(map(printable, lines)))
    return result.stopped_by
