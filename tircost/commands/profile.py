"""`tircost profile`."""

import math
from pathlib import Path

import click

from tircost.commands._output import json_option, print_json, print_table


@click.command()
@click.argument("library", type=click.Path(path_type=Path, exists=True, dir_okay=False))
@click.option(
    "--sample-inputs",
    "inputs",
    type=click.Path(path_type=Path),
    metavar="FILE.npz",
    help="Inputs on which it is timed.  [default: random]",
)
@json_option
def command(library: Path, inputs: Path | None, as_json: bool) -> None:
    """Show each kernel's time inside LIBRARY, a network from `tircost tune`, beside its prediction.

    A library is native code: profile only one that you trust.
    """
    from tircost.compiler.profiling import profile
    from tircost.frontends.network import read_arrays
    from tircost.text import duration

    kernels, seconds, has_ranges = profile(library, read_arrays(inputs) if inputs else None)
    if as_json:
        print_json({"library": library, "seconds": seconds, "kernels": kernels})
        return
    in_kernels = (kernels["seconds"] * kernels["calls"]).sum()
    times = ["seconds", "predicted", "alone"]
    kernels[times] = kernels[times].map(lambda each: "-" if math.isnan(each) else duration(each))
    print_table(
        kernels.assign(share=kernels["share"].map("{:.1%}".format)).rename(columns={"seconds": "each call"})
    )
    click.echo(f"\nkernels  {duration(in_kernels)}\nnetwork  {duration(seconds)}")
    if has_ranges:
        click.echo("note     `predicted` and `alone` are for the largest sizes of the library's ranges.")
