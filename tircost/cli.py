"""The `tircost` command: finds its subcommands, and turns a user's mistake into one line."""

import atexit
import gc
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

import click

import tircost
from _tircost_base.errors import TircostError
from tircost import commands


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__) if module.name[0] != "_"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return import_module(f"tircost.commands.{cmd_name}").command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tircost.__version__)
def group() -> None:
    """Find fast TVM schedules, and see why they are fast."""


def _refuse(message: str) -> NoReturn:
    click.echo("tircost: " + " ".join(message.split("\n")), err=True)
    sys.exit(2)


@dataclass
class _Refusing:
    """An import hook. A None in `sys.modules` would do the same, but scipy takes that for a module."""

    names: list[str]

    def find_spec(self, name: str, *_: object) -> None:
        if name in self.names:
            raise ModuleNotFoundError(f"this command does not load {name}", name=name)


def _hurry(command: Sequence[str]) -> None:
    """Start and end sooner, in a process that is the command's own.

    If they are installed, TVM imports torch and xgboost imports scikit-learn. Each takes a second or more.
    """
    unused = ("torch", "sklearn") if "tune" in command else ("torch",)
    sys.meta_path.insert(0, _Refusing([name for name in unused if find_spec(name)]))
    if "tune" in command:  # It leaves no file open, and Python would collect garbage three times as it ends.
        atexit.register(gc.freeze)


def main(args: Sequence[str] | None = None) -> NoReturn:
    if args is None:
        _hurry(sys.argv[1:2])
    try:
        status = group.main(args, prog_name="tircost", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _refuse(error.format_message())
    except TircostError as error:
        _refuse(str(error))
    except click.Abort:
        sys.exit(130)
    except OSError as error:
        _refuse(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else str(error))
    sys.exit(status or 0)
