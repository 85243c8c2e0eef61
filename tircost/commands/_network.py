"""What commands do with a whole network."""

import math
import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import click

from tircost.commands._output import print_json, print_table, printable
from tircost.frontends import ranges

# As other tools take them too: x=8x32,y=4, or x:[8,32] y:[4], or x[8,32]. A name may hold a colon, as in input:0.
_SHAPE = re.compile(
    r"""\s* (?P<name>[^=]+?) \s* (?:[=:]\s*|(?=\[))
        (?P<sizes> \[[^]]*\] | \([^)]*\) | $
            | \d+(?: \s*[,xX*\N{MULTIPLICATION SIGN}\s]\s*\d+ | \.\.\d+(?::\d+)? )* )
        (?:[,;\s]+|$)""",
    re.VERBOSE,
)
_SUM = re.compile(r"(?=.*[A-Za-z_])\w+(\s*\+\s*\w+)*")
_MOST_UNTUNED = 8  # Kernels that the report names.
_RANGES = "A range is for `tircost tune`."


def _shapes(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    from tircost.kernels.spec import split_sizes

    shapes: dict[str, tuple[Any, ...]] = {}
    for text in map(ranges.tightened, given):
        entries = list(_SHAPE.finditer(text))
        sizes = [tuple(map(ranges.parsed, split_sizes(each["sizes"]))) for each in entries]
        if "".join(each[0] for each in entries) != text or None in chain(*sizes):
            raise click.BadParameter(
                "write an input's name and sizes, as in input_ids=1x64 or input_ids=1x1..512."
            )
        for entry, shape in zip(entries, sizes, strict=True):
            name = entry["name"].strip("'\"")
            if shapes.setdefault(name, shape) != shape:
                raise click.BadParameter(f"{name} is given twice.")
    return shapes


def _bindings(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    bindings: dict[str, Any] = {}
    for text in filter(str.strip, ",".join(given).split(",")):
        name, _, value = map(str.strip, text.partition("="))
        size = ranges.parsed(value)
        if not name or (size is None and not _SUM.fullmatch(value)):
            raise click.BadParameter("write a name and a whole number or a range, as in n=128 or n=1..512.")
        if bindings.setdefault(name, value if size is None else size) not in (size, value):
            raise click.BadParameter(f"{name} is given twice, as {bindings[name]} and as {value}.")
    return bindings


def require_numbers(bindings: dict[str, Any], what: str) -> None:
    for name, size in bindings.items():
        if not isinstance(size, int):
            raise click.UsageError(
                f"{what} needs a whole number for {name}, as in {name}=128, not {size}. {_RANGES}"
            )


bindings_option = click.option(
    "--bind",
    "bindings",
    metavar="NAME=SIZE",
    multiple=True,
    callback=_bindings,
    help="A symbolic size. For tuning it may be a range, as in n=1..512.",
)
shapes_option = click.option(
    "--input",
    "shapes",
    metavar="NAME=AxB",
    multiple=True,
    callback=_shapes,
    help="A model input's shape. A size may be a range, as in 1x1..512, or one with a step, as in 32..640:32.",
)
_OPTIONS = (
    shapes_option,
    click.option(
        "--sample-inputs",
        "inputs",
        type=click.Path(path_type=Path),
        metavar="FILE.npz",
        help="Inputs on which a model is timed and compared.  [default: random]",
    ),
    click.option(
        "-o",
        "--output",
        type=click.Path(path_type=Path),
        metavar="FILE.so",
        help="A model's library.  [default: model.so in the work directory]",
    ),
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def _untuned_lines(calls: dict[str, int]) -> list[str]:
    names = [f"{name} ({count} x)" for name, count in calls.items()]
    if len(names) > _MOST_UNTUNED:
        names[_MOST_UNTUNED - 1 :] = [f"and {len(names) - _MOST_UNTUNED + 1} more"]
    return [f"not tuned    {', '.join(names)}: they have no schedule to find"] if names else []


def _report(result: Any) -> None:
    from tircost.text import duration
    from tircost.tuning.display import variant_in_brief

    def shown(seconds: float) -> str:
        return duration(seconds) if math.isfinite(seconds) else "not measured"

    tasks = result.tasks
    print_table(
        tasks.drop(columns=["reason", "checked", "check"]).assign(
            variant=tasks["variant"].map(variant_in_brief)
        )
    )
    left_out = tasks[(tasks["applied"] < tasks["calls"]) | (tasks["reason"] != "")]
    unchecked = tasks[(tasks["applied"] > 0) & ~tasks["checked"].astype(bool)]
    error = f"{result.max_error:.2g} at most, {result.relative_error:.2g} of the output's largest value"
    if math.isnan(result.max_error):
        error = "not compared"
    if result.matches is False:
        error += ": THE OUTPUTS DIFFER"
    lines = [
        "",
        f"tasks        {len(tasks)} found, {(tasks['reason'] != '').sum()} with no valid candidate",
        f"applied      {(tasks['applied'] > 0).sum()} schedules, to {tasks['applied'].sum()} of "
        f"{tasks['calls'].sum() + sum(result.untuned.values())} kernel calls",
        f"checked      {tasks['checked'].sum()} schedules, each against its unscheduled kernel",
        *(f"unchecked    {row.task}: {row.check}" for row in unchecked.itertuples()),
        *_untuned_lines(result.untuned),
        *(
            f"unscheduled  {row.task}: {row.reason or 'not all calls use it. One that only reshapes needs no kernel'}"
            for row in left_out.itertuples()
        ),
        f"trials       {tasks['trials'].sum()} (stopped by: {result.stopped_by})",
        f"before       {shown(result.seconds_before)}",
        f"after        {shown(result.seconds_after)}",
        f"onnxruntime  {shown(result.onnxruntime_seconds)}",
        f"error        {error}",
        *([f"first at     {result.first_difference}"] if result.first_difference else []),
        *(f"note         {text}" for text in result.notes),
        f"{'rejected' if result.matches is False else 'library':13}{result.library}",
    ]
    click.echo("\n".join(map(printable, lines)))


def tune_network(path: str, as_json: bool, options: dict[str, Any]) -> int:
    """Tune, compile and report, and return the command's exit status."""
    from tircost.compiler.tune_model import tune_model
    from tircost.frontends.network import read_arrays

    options["inputs"] = options["inputs"] and read_arrays(options["inputs"])
    result = tune_model(path, **options)
    print_json(vars(result)) if as_json else _report(result)
    return 130 if result.stopped_by == "interrupted" else int(result.matches is False)
