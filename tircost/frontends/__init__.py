"""The front ends. Each has `load(source, shapes, bindings)`, which returns a `Network`."""

import os
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from _tircost_base.errors import TircostError
from _tircost_base.install import require_extra, require_tvm
from tircost.frontends import ranges

if TYPE_CHECKING:
    from tircost.frontends.network import Network


class Frontend(NamedTuple):
    """Its module is imported only when it is used, since what it needs may not be installed."""

    module: str  # Its first word is also the name of the extra that installs `needs`.
    needs: tuple[str, ...]
    suffixes: tuple[str, ...]  # Of the files that it reads.
    takes: Callable[[Any], bool]  # Whether it reads a source that has none of the listed suffixes.


def _is_a(package: str, name: str) -> Callable[[Any], bool]:
    """By the class's name, so that nothing is imported to ask."""
    return lambda source: any(
        (kind.__module__.partition(".")[0], kind.__name__) == (package, name) for kind in type(source).__mro__
    )


FRONTENDS = [
    Frontend("relax", (), (), _is_a("tvm", "IRModule")),
    Frontend("torch.network", ("torch",), (), _is_a("torch", "ExportedProgram")),
    Frontend(
        "onnx.network",
        ("onnx", "onnxruntime"),
        (".onnx",),
        lambda source: isinstance(source, str | os.PathLike),
    ),
]


def for_file(source: Any) -> Frontend | None:
    """The front end whose suffix a path has. Any other workload of a command is a kernel."""
    name = os.fspath(source).lower() if isinstance(source, str | os.PathLike) else ""
    if name.endswith(".pt2"):
        raise TircostError(
            f"{source} can hold a pickle, so it is not opened. If you trust it, give torch.export.load's result to "
            "tircost.tune_model."
        )
    return next((each for each in FRONTENDS if name.endswith(each.suffixes)), None)


def _sizes(name: str, shape: Any) -> tuple[Any, ...]:
    """From numbers and ranges, or from text such as 8x32 or 1x1..512."""
    from tircost.kernels.spec import split_sizes

    words = split_sizes(ranges.tightened(shape)) if isinstance(shape, str) else shape
    is_list = isinstance(words, Iterable) and not isinstance(words, range)
    sizes = tuple(map(ranges.parsed, words if is_list else [words]))
    if None in sizes:
        raise TircostError(f"the input {name} must have whole, positive sizes, not {shape!r}.")
    return sizes


def _binding(name: str, value: Any) -> Any:
    """Other text is a sum of sizes."""
    size = ranges.parsed(value)
    if size is None and not isinstance(value, str):
        raise TircostError(f"the size {name} must be whole and positive, or a range, not {value!r}.")
    return value if size is None else size


def is_ranged(shapes: Mapping[str, Any], bindings: Mapping[str, Any]) -> bool:
    """Whether any of the inputs' sizes varies."""
    sizes = [size for name, shape in shapes.items() for size in _sizes(name, shape)]
    sizes += [ranges.parsed(value) for name, value in bindings.items() if name != ranges.COMPUTED]
    return any(isinstance(each, ranges.Range) for each in sizes)


def parsed(shapes: Mapping[str, Any], bindings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both, with numbers and ranges in place of their other spellings."""
    sizes = {name: _sizes(name, shape) for name, shape in shapes.items()}
    return sizes, {name: _binding(name, value) for name, value in bindings.items()}


def digest_of(source: Any) -> str | None:
    """Equal only for sources with the same content. The library of one that has none is not cached."""
    if _is_a("tircost", "Network")(source):
        return source.digest
    is_file = isinstance(source, str | os.PathLike)
    return import_module(f"{__name__}.onnx.content").digest(source) if is_file else None


def load(
    source: Any, shapes: Mapping[str, Any], bindings: Mapping[str, Any], scratch: Path | None = None
) -> "Network":
    """The network may keep its weights in the folder `scratch`. It is then quick to pickle."""
    if _is_a("tircost", "Network")(source):
        return source
    frontend = for_file(source) or next((each for each in FRONTENDS if each.takes(source)), None)
    if frontend is None:
        raise TircostError(
            f"no front end reads a {type(source).__name__}. Give the path of an ONNX file, a Relax IRModule, "
            "or what torch.export.export returns."
        )
    require_extra(frontend.module.partition(".")[0], *frontend.needs)
    require_tvm()
    return import_module(f"{__name__}.{frontend.module}").load(source, *parsed(shapes, bindings), scratch)
