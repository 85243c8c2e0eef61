"""A bundle's files.

bundle.json                 the format's version, the target and the compiler's flags
workloads/ID.json.xz        how to make a kernel's inputs, and a digest of its right outputs
candidates/N-ID.json.xz     a shard: some of that kernel's candidates, each with its trace and launch plan
candidates/N-ID.code.xz     their CUDA sources, or the shared library that holds them
results.jsonl               one line for each candidate that has been tried
"""

from __future__ import annotations

import json
import lzma
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
RESULTS = "results.jsonl"


class BundleError(Exception):
    """Something that the user can mend."""


def unpack(path: Path) -> bytes:
    try:
        return lzma.decompress(path.read_bytes())
    except (OSError, lzma.LZMAError) as error:
        raise BundleError(f"{path} is missing or damaged ({error}). Copy the bundle again.") from None


def _migrated(entry: dict[str, Any]) -> dict[str, Any]:
    """A candidate's entry, with what earlier releases did not write."""
    return {"origin": "random", "rule": None, **entry}


@dataclass
class Shard:
    name: str
    workload: str
    candidates: list[dict[str, Any]]


class Bundle:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        path = self.folder / "bundle.json"
        try:
            self.manifest = json.loads(path.read_text(encoding="utf-8"))
            version = int(self.manifest["format"])
            self.is_cuda = (
                version <= FORMAT and {"cuda": True, "llvm": False}[self.manifest["target"]["kind"]]
            )
        except (FileNotFoundError, NotADirectoryError):
            raise BundleError(f"{self.folder} is not a bundle: it has no bundle.json.") from None
        except (ValueError, KeyError, TypeError, OverflowError):
            raise BundleError(f"{path} is damaged. Copy the bundle again.") from None
        if version > FORMAT:
            raise BundleError(
                f"{path} has format {version}, and this tircost reads {FORMAT}. Upgrade tircost."
            )

    def workload(self, name: str) -> dict[str, Any]:
        return json.loads(unpack(self.folder / "workloads" / f"{name}.json.xz"))

    def shards(self) -> list[Shard]:
        """First shards come before second ones, so that a run cut short still covers every kernel."""
        shards = []
        for path in sorted(self.folder.glob("candidates/[0-9]*.json.xz")):
            name = path.name.split(".")[0]
            entries = [_migrated(entry) for entry in json.loads(unpack(path))]
            shards.append(Shard(name, name.split("-")[1], entries))
        return shards

    def code(self, shard: str) -> bytes:
        return unpack(self.folder / "candidates" / f"{shard}.code.xz")


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    """Results by candidate. A line that a crash tore is no result, and its candidate runs again."""
    results = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            result = json.loads(line)
            timed = "seconds" in result and min(result["seconds"]) >= 0
            if isinstance(result["device"], str) and (timed != isinstance(result.get("cause"), str)):
                results[result["id"]] = result
        except (ValueError, KeyError, TypeError, AttributeError):
            continue
    return results


def append_result(path: Path, result: dict[str, Any]) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + json.dumps(result, separators=(",", ":")).encode() + b"\n")
