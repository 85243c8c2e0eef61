"""Writes a compiled network's library and its description. `tircost.runtime` reads them."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from _tircost_base.errors import TircostError
from _tircost_base.files import check_output, replacing
from tircost.backend import backend_for
from tircost.frontends.network import Network
from tircost.runtime.description import description_path, read_description, stored_range, write_description


def describe(
    library: Path,
    target: Any,
    network: Network,
    own_outputs: list[bool] | None = None,
    kernels: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """With `own_outputs`, the library takes inputs at any address, and those outputs share no memory.

    `kernels` has, by symbol, each scheduled kernel's `task`, its `predicted` seconds and those measured `alone`.
    """
    fields = {
        "target": json.loads(str(target)),
        "inputs": [
            {"name": name, "shape": shape, "dtype": str(dtype)}
            for name, (shape, dtype) in network.inputs.items()
        ],
        "ranges": {name: stored_range(each) for name, each in network.ranges.items()},
        "seed_input": network.seed_input,
        "outputs": network.outputs,
        "own_outputs": own_outputs,
        "kernels": kernels or {},
        **backend_for(target).requirements(target),
    }
    write_description(library, fields)


def _is_ours(library: Path) -> bool:
    try:
        return bool(read_description(library))
    except TircostError:
        return False


def check_destination(library: Path) -> None:
    """Only a library that tircost wrote is replaced, and only its own description."""
    for path in (library, description_path(library)):
        check_output(path, "a model's library from tircost", lambda _: _is_ours(library))


def move(library: Path, destination: Path) -> None:
    """With its description, and so that neither is ever there in part."""
    with replacing(destination) as code, replacing(description_path(destination)) as description:
        shutil.move(library, code)
        shutil.move(description_path(library), description)
