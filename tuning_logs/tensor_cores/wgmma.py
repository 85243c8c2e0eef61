"""The functions for Hopper's `wgmma`.

Each is written for one warp, which has 16 rows of the sums. Four neighbouring warps make a warpgroup. Operands in
shared memory lie in panels whose rows have 128 bytes, with each row's eight vectors swizzled as TVM's
`permuted_layout` does it. The registers and the descriptors are laid out as NVIDIA's PTX ISA says.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuning_logs.tensor_cores import functions
from tuning_logs.tensor_cores.functions import FRAGMENT, PTX_TYPES, SUMS, Intrinsic, asm

ROWS, GROUP_WARPS = 16, 4
PANEL = 64  # The elements of a swizzled row, and the depth of an intrinsic.
WIDTHS = (64, 128, 192, 256)  # Of the intrinsics.


def _descriptor(name: str, address: str, panel_bytes: int = 16) -> str:
    """Groups of eight rows are 1,024 bytes apart."""
    fields = f"1ull << 62 | 64ull << 32 | {panel_bytes // 16} << 16"
    return f"  unsigned long long {name} = {fields} | (({address}) & 0x3FFFF) >> 4;\n"


def _along_rows(elements: int, rows: int) -> int:
    """The step of a descriptor over so many elements, in panels of so many rows."""
    return elements // PANEL * rows * 8 + elements % PANEL // 8


def _results(width: int, in_fragments: bool = True) -> str:
    places = (f"d[{at // 8}].x[{at % 8}]" if in_fragments else f"d[{at}]" for at in range(width // 2))
    return ", ".join(f'"+f"({each})' for each in places)


class Product(NamedTuple):
    """`form` says where its left operand and its sums are, and when it has finished.

    - `sync`: in shared memory, and in fragments. It waits only for the product before it, whose operands may then
      be replaced. The left pointer is to the warp's own rows, and the warps lie along `threadIdx.z`.
    - `shared`: in panels of 64 rows in shared memory, and in plain floats, which are ready when it returns.
    - `held`: the same with the left operand in registers. ptxas 13.0 may overwrite those, so no later product can
      have them again.
    """

    dtype: str
    width: int
    is_right_transposed: bool
    depth: int = PANEL
    form: str = "sync"

    @property
    def name(self) -> str:
        shape, layout = f"{ROWS}x{self.width}x{self.depth}", "_trans" * self.is_right_transposed
        return f"wgmma_{self.form}_{shape}_{PTX_TYPES[self.dtype]}{layout}"

    def _step(self, first: int, results: str) -> str:
        """The instruction for 16 terms from this one on. A descriptor counts in 16 bytes."""
        kind, count = PTX_TYPES[self.dtype], self.width // 2
        ahead = _along_rows(first, self.width) if self.is_right_transposed else first * 8
        if self.form == "held":
            left = [f'"r"(((unsigned*)left)[{first // 4 + at}])' for at in range(4)]
            places = f"{{%{count}, %{count + 1}, %{count + 2}, %{count + 3}}}, %{count + 4}, 1, 1, 1"
        else:
            left, places = (
                [f'"l"(left_tile + {_along_rows(first, ROWS * GROUP_WARPS)})'],
                f"%{count}, %{count + 1}, 1, 1, 1, 0",
            )
        sums = ", ".join(f"%{at}" for at in range(count))
        name = f"wgmma.mma_async.sync.aligned.m64n{self.width}k16.f32.{kind}.{kind}"
        operands = ", ".join([*left, f'"l"(right_tile + {ahead})'])
        return asm(f"{name} {{{sums}}}, {places}, {int(not self.is_right_transposed)}", results, operands)

    def _text(self) -> str:
        waits, panel_bytes = self.form != "sync", 16 if self.is_right_transposed else self.depth * 128
        results = _results(self.width, not waits)
        body = _descriptor("right_tile", "(unsigned)__cvta_generic_to_shared(right)", panel_bytes)
        if self.form != "held":
            above = "0" if waits else f"threadIdx.z % {GROUP_WARPS} * {ROWS * 128}"
            body += _descriptor("left_tile", f"(unsigned)__cvta_generic_to_shared(left) - {above}")
        body += asm("fence.proxy.async.shared::cta") + asm("wgmma.fence.sync.aligned", results * waits)
        body += "".join(self._step(first, results) for first in range(0, self.depth, FRAGMENT))
        body += asm("wgmma.commit_group.sync.aligned")
        body += asm(f"wgmma.wait_group.sync.aligned {int(not waits)}", results * waits)
        return functions.source(self.name, "void* left, void* right", body, "float" if waits else SUMS)

    def call(self, sums: Any, first: Any, left: Any, right: Any) -> Any:
        """`first` is the place in `sums` at which its own begin. The others are pointers."""
        from tvm.backend.cuda.op import cuda_func_call

        return cuda_func_call(self.name, sums, first, left, right, source_code=self._text())


def store_name(width: int) -> str:
    return f"wgmma_store_{ROWS}x{width}"


def _store(width: int) -> Intrinsic:
    """The sums go where the operands were, so all warps must first have finished with those."""
    waiting = asm("wgmma.wait_group.sync.aligned 0", _results(width)) + "  __syncthreads();\n"
    return functions.store(store_name(width), width, waiting)


def _product(given: Product) -> Intrinsic:
    width, is_transposed = given.width, given.is_right_transposed

    def place(column: Any, term: Any) -> tuple[Any, ...]:
        return (column, term) if is_transposed else (column // PANEL, term, column % PANEL)

    def call(left: Any, right: Any, sums: Any) -> Any:
        operands = (each.access_ptr("r", ptr_type=given.dtype) for each in (left, right))
        return given.call(sums.data, functions.first_fragment(sums), *operands)

    shape = (width, PANEL) if is_transposed else (width // PANEL, PANEL, PANEL)
    return functions.product(given.name, given.dtype, (ROWS, width, PANEL), shape, place, call)


def intrinsics() -> Iterator[Intrinsic]:
    yield from map(_store, WIDTHS)
    yield from (_product(Product(*each)) for each in itertools.product(PTX_TYPES, WIDTHS, (False, True)))
