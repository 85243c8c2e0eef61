"""A warp's product by `ldmatrix` and `mma.sync`, from sm_80 on. Unlike wmma, it can read rows that are swizzled.

TVM's `permuted_layout` moves each vector of a row: by the row's number among eight, or by half of that where rows
have 64 bytes. The eight rows of an `ldmatrix` then share no bank, although they lie with no gap. Each operand must
begin at a multiple of 128 bytes.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuning_logs.tensor_cores import functions
from tuning_logs.tensor_cores.functions import FRAGMENT, PTX_TYPES, Intrinsic, asm

DEPTH = 32  # Of an intrinsic. It is also the shortest row that can be swizzled.
SHAPES = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32))  # Of a warp's sums.
STORE = "mma_store_16x16"
_PARAMETERS = "void* left, void* right, int left_pitch, int right_pitch, int sums_pitch"


def _loads(operand: str, count: int, row: str, vector: str, is_along_rows: bool) -> str:
    """Of an operand's fragments for the terms from `k` on. A lane names a `row` of them, and a `vector` of that."""
    pitch = f"{operand}_pitch"
    down, along = (f"{FRAGMENT} * at", "k") if is_along_rows else ("k", f"{FRAGMENT} * at")
    load = asm(
        f"ldmatrix.sync.aligned.m8n8.x4{'' if is_along_rows else '.trans'}.shared.b16 {{%0, %1, %2, %3}}, [%4]",
        ", ".join(f'"=r"({operand}_words[at][{word}])' for word in range(4)),
        '"r"(address)',
    )
    return f"""  unsigned {operand}_words[{count}][4];
  #pragma unroll
  for (int at = 0; at < {count}; ++at) {{
  unsigned address = (unsigned)__cvta_generic_to_shared({operand}) + 2 * (({row}) * {pitch} + 8 * ({vector}) + {along});
  address = (address ^ threadIdx.x % 8 / ({pitch} % 64 ? 2 : 1) * 16) + 2 * {down} * {pitch};
{load}  }}
"""


class Product(NamedTuple):
    dtype: str
    rows: int
    columns: int
    is_right_transposed: bool

    @property
    def name(self) -> str:
        layout = "_trans" * self.is_right_transposed
        return f"mma_swizzled_{self.rows}x{self.columns}x{DEPTH}_{PTX_TYPES[self.dtype]}{layout}"

    def _multiplications(self) -> str:
        """An instruction makes eight columns, so a fragment takes two."""
        kind = PTX_TYPES[self.dtype]
        sums = ", ".join(
            f'"+f"(d[i * sums_pitch / {FRAGMENT} + j / 2].x[j % 2 * 4 + {at}])' for at in range(4)
        )
        left = [f'"r"(left_words[i][{at}])' for at in range(4)]
        right = [f'"r"(right_words[j / 2][j % 2 * 2 + {at}])' for at in range(2)]
        name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
        places = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
        return f"""  #pragma unroll
  for (int i = 0; i < {self.rows // FRAGMENT}; ++i) {{
  #pragma unroll
  for (int j = 0; j < {self.columns // 8}; ++j) {{
{asm(f"{name} {places}", sums, ", ".join(left + right))}  }}
  }}
"""

    def _text(self) -> str:
        by_rows = "threadIdx.x % 16", "threadIdx.x / 16"
        by_columns = "threadIdx.x % 8 + threadIdx.x / 16 * 8", "threadIdx.x / 8 % 2"
        is_transposed = self.is_right_transposed
        step = _loads("left", self.rows // FRAGMENT, *by_rows, True)
        step += _loads(
            "right", self.columns // FRAGMENT, *(by_columns if is_transposed else by_rows), is_transposed
        )
        loop = f"  #pragma unroll\n  for (int k = 0; k < {DEPTH}; k += {FRAGMENT})"
        return functions.source(self.name, _PARAMETERS, f"{loop} {{\n{step}{self._multiplications()}  }}\n")

    def _call(self, left: Any, right: Any, sums: Any) -> Any:
        from tvm.backend.cuda.op import cuda_func_call

        operands = (each.access_ptr("r", ptr_type=self.dtype) for each in (left, right))
        pitches = (each.strides[-2] for each in (left, right, sums))
        first = functions.first_fragment(sums)
        return cuda_func_call(self.name, sums.data, first, *operands, *pitches, source_code=self._text())

    def intrinsic(self) -> Intrinsic:
        order = 1 if self.is_right_transposed else -1
        sizes, shape = (self.rows, self.columns, DEPTH), (self.columns, DEPTH)[::order]
        return functions.product(
            self.name, self.dtype, sizes, shape, lambda *place: place[::order], self._call
        )


def intrinsics() -> Iterator[Intrinsic]:
    yield functions.store(STORE, FRAGMENT)
    for dtype, shape, is_transposed in itertools.product(PTX_TYPES, SHAPES, (False, True)):
        yield Product(dtype, *shape, is_transposed).intrinsic()
