"""TVM's tensor intrinsics, without its slow import.

TVM registers them by parsing TVMScript when `tvm.s_tir.tensor_intrin` is imported, which every `TuneContext`
and every builder does. That takes half a minute, most of it in `inspect.stack()`. `load` registers the same
intrinsics from the user's cache, and stands in for the package so that TVM finds it imported already.

TVM has no intrinsics for bfloat16 on tensor cores, so `load` adds those, made by TVM's own generators.
It also adds those of `tensor_cores`.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import orjson

from _tircost_base import cache_folder
from _tircost_base.files import cache_dir, replacing
from _tircost_base.install import require_tvm, tvm_build
from tuning_logs import targets
from tuning_logs.tensor_cores import mma, wgmma

__all__ = ["load"]

_PACKAGE = "tvm.s_tir.tensor_intrin"
_VNNI = "dot_16x4_vnni"
_MODULES = ("dot_product_common", "cuda", "arm_cpu", "x86", "rocm", "hexagon", "riscv_cpu", "metal")

_lock = threading.RLock()
_intrinsics: list[str] = []  # What TVM's modules have registered in this process.
_functions: dict[str, str] = {}  # Global function -> the module that defines it.


class WmmaNames(NamedTuple):
    """The intrinsics of a 16x16x16 product with float32 sums, from and to dynamic shared memory."""

    left: str
    right: str
    product: str
    fill: str = "wmma_fill_16x16x16_f32"
    store: str = "wmma_store_16x16x16_f32_shared_dyn"


def wmma_names(dtype: str, is_right_transposed: bool) -> WmmaNames:
    short, suffix = {"float16": "f16", "bfloat16": "bf16"}[dtype], "_trans" if is_right_transposed else ""
    return WmmaNames(
        f"wmma_load_16x16x16_{short}_a_shared_dyn",
        f"wmma_load_16x16x16_{short}_b{suffix}_shared_dyn",
        f"wmma_sync_16x16x16_{short}{short}f32{suffix}",
    )


def load(target: Any = None) -> None:
    """Register TVM's tensor intrinsics. Call it before any `TuneContext`, build or tensorized replay.

    RISC-V's depend on the length of the vectors, so those are registered only for a `target` that is given.
    A CPU's target spares the making of our own for CUDA.
    """
    require_tvm()
    _load_package()
    _load_bfloat16()
    if "cuda" in str(target) or "llvm" not in str(target):
        _load_tensor_cores()
    _mend_vnni()
    if "riscv" in str(target):
        _load_riscv(targets.text(targets.export(target)))


def _load_bfloat16() -> None:
    """The cache has them too, so they are made only if it was not read."""
    from tvm.s_tir import TensorIntrin

    with _lock:
        if TensorIntrin.get(wmma_names("bfloat16", True).product, allow_missing=True) is not None:
            return
        cuda = import_module(f"{_PACKAGE}.cuda")
        with _registering("cuda"):
            fragment = (16, 16, 16, "bfloat16")
            left = wmma_names("bfloat16", False).left
            TensorIntrin.register(left, *cuda.get_wmma_load_intrin(*fragment, "shared.dyn", False, False))
            for is_transposed in (False, True):
                names = wmma_names("bfloat16", is_transposed)
                TensorIntrin.register(
                    names.right, *cuda.get_wmma_load_intrin(*fragment, "shared.dyn", True, is_transposed)
                )
                TensorIntrin.register(
                    names.product, *cuda.get_wmma_sync_intrin(*fragment, "float32", is_transposed)
                )


@cache
def _load_tensor_cores() -> None:
    from tvm.s_tir import TensorIntrin

    for name, description, implementation in (*mma.intrinsics(), *wgmma.intrinsics()):
        TensorIntrin.register(name, description, implementation, True)


def _mend_vnni() -> None:
    """From version 22, LLVM's vpdpbusd takes its factors as bytes, and TVM still passes words."""
    import tvm

    if tvm.target.codegen.llvm_version_major() >= 22:
        tvm.s_tir.TensorIntrin.register(_VNNI, *_vnni_on_bytes(), True)


@cache
def _vnni_on_bytes() -> tuple[Any, Any]:
    import tvm
    import tvm_ffi

    def on_bytes(call: Any) -> Any:
        if not getattr(call.op, "name", "").endswith("call_llvm_pure_intrin"):
            return call
        instruction, sums, *factors = call.args
        as_bytes = [tvm.tirx.reinterpret("int8x64", each) for each in factors]
        return tvm.tirx.call_intrin("int32x16", call.op.name, instruction, sums, *as_bytes)

    stock = tvm.s_tir.TensorIntrin.get(_VNNI)
    return stock.desc, stock.impl.with_body(tvm_ffi.structural_map(stock.impl.body, (tvm.ir.Call, on_bytes)))


@cache
def _load_riscv(text: str) -> None:
    from tvm.target import Target, codegen

    with _lock, Target(text) as target:
        if target.kind.name == "llvm" and codegen.target_has_features("v", target):
            register = _submodule("riscv_cpu").register_rvv_isa_intrinsics
            with _registering("riscv_cpu"):
                register(target)


def _load_package() -> None:
    import tvm

    with _lock:
        if _PACKAGE in sys.modules:
            return
        spec = find_spec(_PACKAGE)
        assert spec is not None
        package = module_from_spec(spec)
        vars(package)["__getattr__"] = _submodule
        sys.meta_path.insert(0, _Finder)
        sys.modules[_PACKAGE] = tvm.s_tir.tensor_intrin = package
        path = cache_dir() / f"intrinsics-2-tvm-{tvm_build()}.json"
        try:
            _restore(path)
            cache_folder.mark_used(path)
        except Exception:  # Absent or damaged: it is only a cache.
            for name in _MODULES:
                _submodule(name)
            _load_bfloat16()
            with contextlib.suppress(OSError):
                _save(path)


def _submodule(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module {_PACKAGE!r} has no attribute {name!r}")
    return import_module(f"{_PACKAGE}.{name}")


def _save(path: Path) -> None:
    import tvm

    intrinsics = {name: tvm.s_tir.TensorIntrin.get(name) for name in _intrinsics}
    graph = tvm.ir.save_json({name: [each.desc, each.impl] for name, each in intrinsics.items()})
    with replacing(path) as scratch:
        scratch.write_bytes(orjson.dumps(_functions) + b"\n" + graph.encode())


def _restore(path: Path) -> None:
    import tvm
    import tvm_ffi

    functions, graph = path.read_text("utf-8").split("\n", 1)
    for name, (description, implementation) in tvm.ir.load_json(graph).items():
        if tvm.s_tir.TensorIntrin.get(name, allow_missing=True) is None:
            tvm.s_tir.TensorIntrin.register(name, description, implementation)
    for name, module in orjson.loads(functions).items():
        tvm_ffi.register_global_func(name, partial(_call_real, module, name), override=True)


def _call_real(module: str, name: str, *args: Any) -> Any:
    """TVM's C++ calls a few Python functions of these modules, so the first such call imports one."""
    import tvm_ffi

    _submodule(module)
    return tvm_ffi.get_global_func(name)(*args)


@contextlib.contextmanager
def _registering(module: str) -> Iterator[None]:
    """Let one of TVM's modules run quickly, and register again what the cache has registered."""
    import tvm_ffi
    from tvm.s_tir import TensorIntrin
    from tvm.tirx.script.parser import entry

    register_intrinsic, register_function = TensorIntrin.register, tvm_ffi.register_global_func

    def intrinsic(name: str, desc: Any, impl: Any, override: bool = False) -> None:
        _intrinsics.append(name)
        register_intrinsic(name, desc, impl, True)

    def function(name: str, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
        _functions[name] = module
        return register_function(name, f, True)

    with (
        # The parser reads the stack to learn whether a function is in a class, which none of these is.
        patch.object(entry, "inspect", SimpleNamespace(**vars(inspect) | {"stack": list})),
        patch.object(TensorIntrin, "register", staticmethod(intrinsic)),
        patch.object(tvm_ffi, "register_global_func", function),
    ):
        yield


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _lock, _registering(self.name.rpartition(".")[2]):
            super().exec_module(module)


class _Finder:
    """Gives the package's modules our loader, so that a user's own import of one still works."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PACKAGE + ".") else None
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec
