"""What `mma` and `wgmma` share: a warp's sums, and the making of a tensor intrinsic from a CUDA function.

The sums lie in fragments of 16x16. A lane has eight of each, in the order in which NVIDIA's PTX ISA lays them out.
"""

from collections.abc import Callable, Sequence
from typing import Any

FRAGMENT = 16  # The side of the square that one wmma call works on.
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}
# It is only room for eight registers, which wmma can set to zero.
SUMS = "nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float>"

Intrinsic = tuple[str, Any, Any]  # Its name, description and implementation.
Operand = tuple[tuple[int, ...], str, str]  # A buffer's shape, dtype and scope.


def source(name: str, others: str, body: str, sums: str = SUMS) -> str:
    """A function whose first two parameters give `d`, its sums."""
    return f"""
__forceinline__ __device__ void {name}({sums}* all, int first, {others}) {{
  {sums}* d = all + first;
{body}}}
"""


def asm(instruction: str, results: str = "", operands: str = "") -> str:
    return f'  asm volatile("{instruction};" : {results} : {operands} : "memory");\n'


def first_fragment(sums: Any) -> Any:
    pitch = sums.strides[-2]
    return sums.elem_offset // pitch // FRAGMENT * (pitch // FRAGMENT) + sums.elem_offset % pitch // FRAGMENT


def _function(buffers: Sequence[Operand], updates: bool, body: Callable[..., None], strided: bool) -> Any:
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
                offset_factor=FRAGMENT,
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


def product(
    name: str,
    dtype: str,
    sizes: tuple[int, int, int],
    right_shape: tuple[int, ...],
    right_place: Callable[[Any, Any], tuple[Any, ...]],
    call: Callable[[Any, Any, Any], Any],
) -> Intrinsic:
    """Of two operands in shared memory, by its rows, columns and depth. `call` takes those, and then the sums.

    `right_place` gives the indices of the right operand's element for a column and a term. Several rows of
    fragments have a dimension of their own in the sums.
    """
    from tvm.script.ir_builder import tirx as T

    rows, columns, depth = sizes
    is_tall = rows > FRAGMENT

    def described(left: Any, right: Any, sums: Any) -> None:
        with T.grid(*sizes) as loops, T.sblock(""):
            i, j, k = T.axis.remap("SSR", loops)
            term = left[i, k].astype("float32") * right[right_place(j, k)].astype("float32")
            place = (i // FRAGMENT, i % FRAGMENT, j) if is_tall else (i, j)
            T.buffer_store(sums, sums[place] + term, place)

    def called(*buffers: Any) -> None:
        T.evaluate(call(*buffers))

    buffers = [
        ((rows, depth), dtype, "shared.dyn"),
        (right_shape, dtype, "shared.dyn"),
        (
            (rows // FRAGMENT, FRAGMENT, columns) if is_tall else (rows, columns),
            "float32",
            "wmma.accumulator",
        ),
    ]
    return name, _function(buffers, True, described, False), _function(buffers, True, called, True)


def store(name: str, width: int, preamble: str = "") -> Intrinsic:
    """It puts a row of fragments in shared memory."""
    from tvm.backend.cuda.op import cuda_func_call
    from tvm.script.ir_builder import tirx as T

    body = f"""{preamble}  float* own = (float*)to + threadIdx.x / 4 * pitch + threadIdx.x % 4 * 2;
  #pragma unroll
  for (int at = 0; at < {width // 2}; at += 2) {{
    *(float2*)(own + at / 2 % 2 * 8 * pitch + at / 4 * 8) = make_float2(d[at / 8].x[at % 8], d[at / 8].x[at % 8 + 1]);
  }}
"""

    def described(sums: Any, stored: Any) -> None:
        with T.grid(FRAGMENT, width) as loops, T.sblock("store"):
            i, j = T.axis.remap("SS", loops)
            T.buffer_store(stored, sums[i, j], [i, j])

    def called(sums: Any, stored: Any) -> None:
        place, text = stored.access_ptr("w", ptr_type="float32"), source(name, "void* to, int pitch", body)
        T.evaluate(
            cuda_func_call(name, sums.data, first_fragment(sums), place, stored.strides[0], source_code=text)
        )

    buffers = [((FRAGMENT, width), "float32", scope) for scope in ("wmma.accumulator", "shared.dyn")]
    return name, _function(buffers, False, described, False), _function(buffers, False, called, True)
