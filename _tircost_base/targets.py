"""Targets as people type them."""

import ast
import json
import re
import shlex
from contextlib import suppress
from functools import cache
from typing import Any

from _tircost_base import gpus, host_cpu
from _tircost_base.errors import TircostError
from _tircost_base.install import require_tvm

_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019\u2013\u2014", "\"\"''--")
_LISTS = ("mattr", "keys", "libs", "cl-opt")
# As a triple starts, and as LLVM lists it, where the two differ.
_ARCHITECTURES = (
    (r"x86_64h|amd64", "x86_64"),
    (r"i[3-6]86", "i386"),
    (r"arm64e?", "aarch64"),
    (r"(arm|thumb)v\d[\w.]*", "arm"),
    (r"ppc64(le)?", "powerpc64"),
)
_OLDEST_CUDA = "sm_75"  # CUDA 13 compiles for nothing older, and TVM's default is sm_50.
_WITH_OWN_INSTRUCTIONS = ("sm_90", "sm_100")


def unquoted(text: str) -> str:
    """Without the spaces and quotes that come along when text is pasted, or that a shell left on."""
    text = text.translate(_QUOTES).strip().lstrip("\ufeff")
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


@cache
def _short_names() -> dict[str, str]:
    """`h100` and `rtx3070` for NVIDIA's tags, and likewise for others, where that names one tag."""
    from tvm.target import list_tags

    tags: dict[str, list[str]] = {}
    for tag in map(str, list_tags()):
        for name in {gpus.short_name(tag), gpus.short_name(tag.rpartition("/")[2])}:
            tags.setdefault(name, []).append(tag)
    return {name: found[0] for name, found in tags.items() if len(found) == 1}


def _from_flags(text: str) -> dict[str, Any]:
    """The form that older TVMs took: `llvm -mcpu=skylake -num-cores 4`."""
    kind, *words = shlex.split(re.sub(r"\s*([=,])\s*", r"\1", text))
    options: dict[str, Any] = {"kind": kind.lower()}
    while words:
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        if not equals:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        name = name.replace("num_cores", "num-cores")
        if name in _LISTS:
            options[name] = [*options.get(name, ()), *value.split(",")]
        else:
            options[name] = int(value) if value.isdecimal() else value
    return options


def _of_card(gpu: gpus.Gpu) -> dict[str, Any]:
    """As TVM's tags are. It refuses a tag that it does not know, so `model` names the card, in logs too."""
    return {
        "kind": "cuda",
        "keys": ["cuda", "gpu"],
        "model": gpu.name,
        "arch": gpu.arch + ("a" if gpu.arch in _WITH_OWN_INSTRUCTIONS else ""),
        "max_shared_memory_per_block": 48 * 1024,
        "max_threads_per_block": 1024,
        "thread_warp_size": 32,
        "registers_per_block": 65536,
        "l2_cache_size_bytes": gpu.l2_kib * 1024,
    }


def _options(text: str) -> Any:
    """A tag, or a target's options."""
    from tvm.target import Target, codegen

    if text.startswith("{"):
        with suppress(ValueError):
            return json.loads(text)
        return ast.literal_eval(text)  # As Python prints a dict, or with a comma at the end.
    name = text.lower()
    if arch := re.fullmatch(r"(?:cuda[ :/-]+)?sm[_-]?(\d+[af]?)", name):
        return {"kind": "cuda", "arch": f"sm_{arch[1]}"}
    if re.split(r"\s", name)[0] in Target.list_kinds():
        return _from_flags(text)
    if tag := _short_names().get(gpus.short_name(name)):
        return tag
    if gpu := gpus.named(text):
        return _short_names().get(gpus.short_name(gpu.name)) or _of_card(gpu)
    if name == "native" or codegen.llvm_is_valid_cpu(name, codegen.llvm_get_system_triple()):
        return {"kind": "llvm", "mcpu": name}
    return text


def cuda_arch(device: Any) -> str:
    return "sm_" + str(device.compute_version).replace(".", "")


def _of_local_gpu(device: Any) -> dict[str, Any]:
    """Its architecture, with `wgmma` on Hopper, and its name if the table has it."""
    arch, gpu = cuda_arch(device), gpus.named(str(device.device_name))
    model = {"model": gpu.name} if gpu and gpu.arch == arch else {}
    return {"arch": "sm_90a" if arch == "sm_90" else arch} | model


def _require_architecture(triple: str) -> None:
    """TVM crashes on a triple whose architecture its LLVM lacks."""
    from tvm.target import codegen

    name = triple.partition("-")[0]
    family = next((each for pattern, each in _ARCHITECTURES if re.fullmatch(pattern, name)), name)
    if family not in codegen.llvm_get_targets():
        raise ValueError(f"LLVM knows no architecture {name}")


def _completed(options: dict[str, Any]) -> dict[str, Any]:
    import tvm

    options = {
        name: value.split(",") if name in _LISTS and isinstance(value, str) else value
        for name, value in options.items()
    }
    if isinstance(options.get("host"), dict):
        options["host"] = _completed(options["host"])
    if options.get("mtriple") and options.get("kind") == "llvm":
        _require_architecture(str(options["mtriple"]))
    if options.get("mcpu") == "native":
        host = host_cpu.options()
        options["mcpu"] = host["mcpu"]
        if mattr := [*host.get("mattr", ()), *options.get("mattr", ())]:
            options["mattr"] = list(dict.fromkeys(mattr))
    if options.get("kind") == "cuda" and "arch" not in options:
        if gpu := gpus.named(str(options.get("model", ""))):
            return _of_card(gpu) | options
        return (_of_local_gpu(tvm.cuda()) if tvm.cuda().exist else {"arch": _OLDEST_CUDA}) | options
    return options


def parse(target: Any, error: type[TircostError] = TircostError) -> Any:
    """The Target of a tag or its short name, JSON text, a dict, the older form with flags, or a Target."""
    require_tvm()
    from tvm.target import Target

    try:
        options = _options(unquoted(target)) if isinstance(target, str) else target
        if isinstance(options, dict):
            options = _completed(options)
        made = options if isinstance(options, Target) else Target(options)
        # TVM forgets a tag that it is given as text. With no size of cache, nothing else names the card.
        is_nameless = made.kind.name == "cuda" and "l2_cache_size_bytes" not in made.attrs
        return (
            Target({"tag": options}) if is_nameless and isinstance(options, str) and "/" in options else made
        )
    except Exception as problem:  # TVM refuses a target with errors of several types.
        cause = (str(problem).strip().splitlines() or [type(problem).__name__])[0][:120]
        raise error(
            f"{target!r} is not a target ({cause}). Give native, a card such as h200, one of TVM's tags, or JSON "
            'such as {"kind": "llvm", "mcpu": "znver3"}.'
        ) from None
