"""`tircost predict`."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tircost import frontends
from tircost.commands._network import bindings_option, require_numbers, shapes_option
from tircost.commands._output import json_option, note, print_json, print_table, printable


@click.command()
@click.argument("workload")
@click.option("--target", default="native", show_default=True, help="native, a TVM tag, or a target as JSON.")
@click.option("--cores", type=click.IntRange(1), help="The threads that the kernel will use.  [default: all]")
@shapes_option
@bindings_option
@click.option("--cold", is_flag=True, help="A kernel's weights come from main memory.")
@click.option(
    "--precision",
    type=click.Choice(["bfloat16", "int8", "int4"]),
    help="Say what this would gain: bfloat16 as in `tune`, or a quantized copy of an ONNX model.",
)
@click.option("--exact-math", is_flag=True, help="Use no approximation and no other algorithm.")
@click.option(
    "--model", type=click.Path(path_type=Path), help="A cost model, in place of the pretrained one."
)
@click.option("--seed", type=int, default=0, show_default=True, help="Fixes the random choices.")
@json_option
def command(
    workload: str,
    target: Any,
    cores: int | None,
    shapes: dict[str, Any],
    bindings: dict[str, int],
    cold: bool,
    precision: str | None,
    model: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Say how long WORKLOAD will take, and run nothing: a built-in, a TVMScript file or an ONNX model.

    A kernel that has a schedule is priced as it is. Any other gets the one that `tune --trials 0` would choose.
    """
    import costmodel
    from costmodel.learning import local_model
    from costmodel.seconds import rates
    from tircost import predicting, targets

    is_network = frontends.for_file(workload)
    if shapes and not is_network:
        raise click.UsageError("--input is for an ONNX model. Give a kernel's sizes with --bind.")
    if not is_network:
        require_numbers(bindings, "A single kernel")
    if cold and is_network:
        raise click.UsageError(
            "--cold is for a kernel. A network's weights are as cold as their size makes them."
        )
    if precision in predicting.QUANTIZED and not is_network:
        raise click.UsageError(f"--precision {precision} is for an ONNX model. A built-in takes dtype=int8.")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        target = targets.resolve(target, cores)
        ranker = costmodel.Ranker.load(model) if model else costmodel.Ranker.pretrained(target)
        facts = {"workload": workload, "target": str(target), "calibrated": bool(rates.of(target).device)}

        def predict(precision: str | None) -> Any:
            if is_network:
                return predicting.predict_network(
                    workload, target, ranker, shapes, bindings, precision, **options
                )
            return predicting.predict_kernel(workload, target, ranker, bindings, cold, precision, **options)

        prediction = predict(precision)
        if precision:
            before = predict(None).time.seconds
            facts |= {
                "precision": precision,
                "seconds_before": before,
                "speedup": before / prediction.time.seconds,
            }
        (_show_network if is_network else _show_kernel)(prediction, facts, as_json)
    is_measured = facts["calibrated"] or (not model and local_model.find(target))
    if not is_measured and rates.kind_of(target) == rates.kind_of(targets.resolve("native")):
        note("This is for a typical CPU of its kind. `tircost calibrate` measures this one.")


def _time_lines(time: Any, facts: dict[str, Any]) -> list[str]:
    from costmodel.explanation.formatting import format_amount

    lines = [f"time        {time.interval}"]
    if "precision" in facts:
        before = format_amount(facts["seconds_before"], "seconds")
        lines.append(
            f"gain        {facts['speedup']:.2f} times as fast in {facts['precision']}: it is {before} without"
        )
    causes = [f"{'' if at else 'by cause':12}{line}" for at, line in enumerate(time.lines)]
    return [*lines, *([f"note        {time.note}"] if time.note else []), *causes]


def _show_kernel(kernel: Any, facts: dict[str, Any], as_json: bool) -> None:
    from costmodel.explanation.result import advice_lines

    time = kernel.time
    if as_json:
        schedule = {"schedule": "the model's" if kernel.scheduled else "its own", "variant": kernel.variant}
        written = {
            "as_written": asdict(kernel.as_written),
            "advice": [each.to_dict() for each in kernel.advice],
        }
        print_json(facts | asdict(time) | schedule | written)
        return
    lines = [f"kernel      {facts['workload']}", *_time_lines(time, facts)]
    if kernel.scheduled:
        variant = f", as the variant {kernel.variant}" if kernel.variant else ""
        lines += [f"schedule    the model's choice{variant}", f"as written  {kernel.as_written.interval}"]
    if kernel.advice:
        lines += ["", *advice_lines(kernel.advice, "it, as written," if kernel.scheduled else "it")]
    click.echo("\n".join(map(printable, lines)))


def _show_network(network: Any, facts: dict[str, Any], as_json: bool) -> None:
    from costmodel.explanation.formatting import format_amount

    if as_json:
        print_json(facts | asdict(network.time) | {"kernels": network.kernels, "unpriced": network.unpriced})
        return
    table = network.kernels.assign(share=network.kernels["share"].map("{:.1%}".format))
    for name in ("seconds", "low", "high"):
        table[name] = table[name].map(lambda seconds: format_amount(seconds, "seconds"))
    table["note"] = table["note"].str.removesuffix(network.time.note).str.removesuffix("; ")
    empty = [name for name in ("variant", "note") if not table[name].fillna("").any()]
    print_table(table.drop(columns=empty).rename(columns={"seconds": "each call"}))
    unpriced = [
        f"left out    {name}, called {calls} x: it is no kernel" for name, calls in network.unpriced.items()
    ]
    click.echo("\n".join(map(printable, ["", *_time_lines(network.time, facts), *unpriced])))
