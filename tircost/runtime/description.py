"""The JSON file beside a library. It names the arguments, and its digest ties the two files together."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from _tircost_base.errors import TircostError
from tircost.runtime.sizes import Range, Shape

FORMAT, FORMAT_WITH_RANGES, FORMAT_WITH_STEPS = 1, 2, 3
_READ_BYTES = 1 << 20
# The fields that say how the library is called. The digest covers them, and the library's bytes.
_INTERFACE = ("target", "inputs", "ranges", "outputs", "own_outputs")


@dataclass(frozen=True)
class Description:
    target: dict[str, Any]
    inputs: dict[str, tuple[Shape, str]]  # Shapes and types, in the order of the arguments.
    ranges: dict[str, Range]
    seed_input: str | None  # The input that decides the random numbers.
    outputs: list[str]
    # Whether each output is memory of its own. None for a library that may not be lent its caller's memory.
    own_outputs: list[bool] | None
    kernels: dict[str, dict[str, Any]]  # By symbol: `task`, and the seconds `predicted` and `alone`.
    cpu: dict[str, Any] | None  # The `architecture` and the `features` that the code needs.
    digest: str | None
    interface: bytes

    @property
    def is_cpu(self) -> bool:
        return self.target.get("kind") == "llvm"

    @property
    def threads(self) -> int:
        return max(int(self.target.get("num-cores", 1)), 1) if self.is_cpu else 1


def description_path(library: Path) -> Path:
    return library.with_name(library.name + ".json")


def _interface(fields: Mapping[str, Any]) -> bytes:
    return json.dumps([fields[name] for name in _INTERFACE], sort_keys=True).encode()


def digest_of(interface: bytes, library: BinaryIO) -> str:
    library.seek(0)
    digest = hashlib.sha256(interface)
    while part := library.read(_READ_BYTES):
        digest.update(part)
    return digest.hexdigest()


def stored_range(sizes: Range) -> list[int]:
    return [sizes.low, sizes.high] + [sizes.step] * (sizes.step > 1)


def _format_of(ranges: Mapping[str, list[int]]) -> int:
    """The first that can hold them, so that an earlier release opens what it can."""
    if any(Range(*each).step > 1 for each in ranges.values()):
        return FORMAT_WITH_STEPS
    return FORMAT_WITH_RANGES if ranges else FORMAT


def write_description(library: Path, fields: Mapping[str, Any]) -> None:
    """The format and the digest are added to `fields`."""
    with library.open("rb") as code:
        digest = digest_of(_interface(fields), code)
    stored = {"format": _format_of(fields["ranges"]), **fields, "digest": digest}
    description_path(library).write_text(json.dumps(stored, indent=1))


def _migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the fields that earlier releases did not write, at the values that describe their libraries."""
    absent = dict.fromkeys(["seed_input", "own_outputs", "cpu", "digest"])
    return {"ranges": {}, "kernels": {}, **absent, **stored}


def _parsed(fields: Mapping[str, Any]) -> Description:
    return Description(
        target=dict(fields["target"]),
        inputs={each["name"]: (tuple(each["shape"]), each["dtype"]) for each in fields["inputs"]},
        ranges={name: Range(*ends) for name, ends in fields["ranges"].items()},
        seed_input=fields["seed_input"],
        outputs=list(fields["outputs"]),
        own_outputs=fields["own_outputs"],
        kernels=dict(fields["kernels"]),
        cpu=fields["cpu"],
        digest=fields["digest"],
        interface=_interface(fields),
    )


def read_description(library: Path) -> Description:
    path = description_path(library)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT_WITH_STEPS:
            raise TircostError(f"{path} has format {stored['format']}, from a newer tircost. Upgrade it.")
        return _parsed(_migrated(stored))
    except TircostError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise TircostError(
            f"{path}, which `tircost tune` writes beside the library, is missing or damaged."
        ) from None
