"""What `tune` and `collect` share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import click

SECONDS = click.FloatRange(0, 1e9, min_open=True)

_OPTIONS = (
    click.option(
        "--target", default="native", show_default=True, help="native, a TVM tag, or a target as JSON."
    ),
    click.option("--time-limit", type=SECONDS, metavar="S", help="Stop this long after the command's start."),
    click.option("--seed", type=int, default=0, show_default=True, help="Fixes the random choices."),
    click.option("--exact-math", is_flag=True, help="Use no approximation and no other algorithm."),
    click.option(
        "--precision",
        type=click.Choice(["bfloat16"]),
        help="Round the float32 operands of contractions to this type. Their sums stay float32.",
    ),
    click.option("--build-timeout", type=SECONDS, metavar="S", help="Give up on a build after this long."),
    click.option("--run-timeout", type=SECONDS, metavar="S", help="Give up on a run after this long."),
    click.option("--rpc", metavar="HOST:PORT", help="Time candidates on the servers of this RPC tracker."),
    click.option("--key", metavar="KEY", help="The device key of those servers."),
    click.option(
        "--linker", metavar="CC", help="A cross compiler that links here, for servers that have none."
    ),
)


def measuring_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def with_timeouts(settings: Any, build_timeout: float | None, run_timeout: float | None) -> Any:
    return replace(
        settings,
        build_timeout=build_timeout or settings.build_timeout,
        run_timeout=run_timeout or settings.run_timeout,
    )
