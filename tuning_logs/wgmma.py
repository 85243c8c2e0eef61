"""Hopper's `wgmma`, as CUDA functions and as the tensor intrinsics that `intrinsics.load` registers.

Each is written for one warp, which has 16 rows of the sums. Four neighbouring warps make a warpgroup. Operands in
shared memory lie in panels whose rows have 128 bytes, with each row's eight vectors swizzled as TVM's
`permuted_layout` does it. The registers and the descriptors are laid out as NVIDIA's PTX ISA says.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

ROWS, GROUP_WARPS = 16, 4
PANEL = 64  # The elements of a swizzled row, and the depth of an intrinsic.
WIDTHS = (64, 128, 192, 256)  # Of the intrinsics.
_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_FRAGMENT = 16
# It is only room for eight registers, which wmma can set to zero.
_SUMS = "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float>"
_FUNCTION = """
__forceinline__ __device__ void {name}({sums}* all, int first, {others}) {{
  {sums}* d = all + first;
{body}}}
"""


def _asm(instruction: str, results: str = "", operands: str = "") -> str:
    return f'  asm volatile("{instruction};" : {results} : {operands} : "memory");\n'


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
        return f"wgmma_{self.form}_{shape}_{_PTX_TYPES[self.dtype]}{layout}"

    def _step(self, first: int, results: str) -> str:
        """The instruction for 16 terms from this one on. A descriptor counts in 16 bytes."""
        kind, count = _PTX_TYPES[self.dtype], self.width // 2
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
        return _asm(f"{name} {{{sums}}}, {places}, {int(not self.is_right_transposed)}", results, operands)

    def _text(self) -> str:
        waits, panel_bytes = self.form != "sync", 16 if self.is_right_transposed else self.depth * 128
        results = _results(self.width, not waits)
        body = _descriptor("right_tile", "(unsigned)__cvta_generic_to_shared(right)", panel_bytes)
        if self.form != "held":
            above = "0" if waits else f"threadIdx.z % {GROUP_WARPS} * {ROWS * 128}"
            body += _descriptor("left_tile", f"(unsigned)__cvta_generic_to_shared(left) - {above}")
        body += _asm("fence.proxy.async.shared::cta") + _asm("wgmma.fence.sync.aligned", results * waits)
        body += "".join(self._step(first, results) for first in range(0, self.depth, _FRAGMENT))
        body += _asm("wgmma.commit_group.sync.aligned")
        body += _asm(f"wgmma.wait_group.sync.aligned {int(not waits)}", results * waits)
        sums = "float" if waits else _SUMS
        return _FUNCTION.format(name=self.name, sums=sums, others="void* left, void* right", body=body)

    def call(self, sums: Any, first: Any, left: Any, right: Any) -> Any:
        """`first` is the place in `sums` at which its own begin. The others are pointers."""
        from tvm.backend.cuda.op import cuda_func_call

        return cuda_func_call(self.name, sums, first, left, right, source_code=self._text())


def store_name(width: int) -> str:
    return f"wgmma_store_{ROWS}x{width}"


def _store_source(width: int) -> str:
    """The sums go where the operands were, so all warps must first have finished with those."""
    body = _asm("wgmma.wait_group.sync.aligned 0", _results(width))
    body += f"""  __syncthreads();
  float* own = (float*)to + threadIdx.x / 4 * pitch + threadIdx.x % 4 * 2;
  #pragma unroll
  for (int at = 0; at < {width // 2}; at += 2) {{
    *(float2*)(own + at / 2 % 2 * 8 * pitch + at / 4 * 8) = make_float2(d[at / 8].x[at % 8], d[at / 8].x[at % 8 + 1]);
  }}
"""
    return _FUNCTION.format(name=store_name(width), sums=_SUMS, others="void* to, int pitch", body=body)


def _first_fragment(sums: Any) -> Any:
    row, column = sums.elem_offset // sums.strides[0], sums.elem_offset % sums.strides[0]
    return row // _FRAGMENT * (sums.strides[0] // _FRAGMENT) + column // _FRAGMENT


def _function(
    buffers: Sequence[tuple[tuple[int, ...], str, str]], updates: bool, body: Any, strided: bool
) -> Any:
    """It writes the last of the buffers, each of which is a shape, a dtype and a scope."""
    from tvm import tirx
    from tvm.script.ir_builder import IRBuilder
    from tvm.script.ir_builder import tirx as T

    with IRBuilder() as builder, T.prim_func(s_tir=True):
        matched = [
            T.match_buffer(
                T.arg("handle", T.handle()),
                shape,
                dtype,
                align=64,
                offset_factor=_FRAGMENT,
                scope=scope,
                strides=[tirx.Var("stride", "int32") for _ in shape] if strided else None,
            )
            for shape, dtype, scope in buffers
        ]
        *read, written = (each[tuple(slice(0, size) for size in each.shape)] for each in matched)
        with T.sblock("root"):
            T.reads(*[written] * updates, *read)
            T.writes(written)
            body(*matched)
    return builder.get()


def _product(given: Product) -> tuple[str, Any, Any]:
    from tvm.script.ir_builder import tirx as T

    dtype, width, is_transposed = given.dtype, given.width, given.is_right_transposed

    def described(left: Any, right: Any, sums: Any) -> None:
        with T.grid(ROWS, width, PANEL) as loops, T.sblock(""):
            i, j, k = T.axis.remap("SSR", loops)
            factor = right[j, k] if is_transposed else right[j // PANEL, k, j % PANEL]
            T.buffer_store(sums, sums[i, j] + left[i, k].astype("float32") * factor.astype("float32"), [i, j])

    def called(left: Any, right: Any, sums: Any) -> None:
        operands = (each.access_ptr("r", ptr_type=dtype) for each in (left, right))
        T.evaluate(given.call(sums.data, _first_fragment(sums), *operands))

    buffers = [
        ((ROWS, PANEL), dtype, "shared.dyn"),
        ((width, PANEL) if is_transposed else (width // PANEL, PANEL, PANEL), dtype, "shared.dyn"),
        ((ROWS, width), "float32", "wmma.accumulator"),
    ]
    return given.name, _function(buffers, True, described, False), _function(buffers, True, called, True)


def _store(width: int) -> tuple[str, Any, Any]:
    from tvm.backend.cuda.op import cuda_func_call
    from tvm.script.ir_builder import tirx as T

    name, source = store_name(width), _store_source(width)

    def described(sums: Any, stored: Any) -> None:
        with T.grid(ROWS, width) as loops, T.sblock("store"):
            i, j = T.axis.remap("SS", loops)
            T.buffer_store(stored, sums[i, j], [i, j])

    def called(sums: Any, stored: Any) -> None:
        place = stored.access_ptr("w", ptr_type="float32"), stored.strides[0]
        T.evaluate(cuda_func_call(name, sums.data, _first_fragment(sums), *place, source_code=source))

    buffers = [((ROWS, width), "float32", scope) for scope in ("wmma.accumulator", "shared.dyn")]
    return name, _function(buffers, False, described, False), _function(buffers, False, called, True)


def intrinsics() -> Iterator[tuple[str, Any, Any]]:
    """Each one's name, description and implementation."""
    yield from map(_store, WIDTHS)
    yield from (_product(Product(*each)) for each in product(_PTX_TYPES, WIDTHS, (False, True)))
