"""What a variant needs to put blocks of its own in place of some of a kernel's."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import tvm
from tvm import tirx
from tvm.s_tir import Schedule

from tircost.ir.attributes import layout_free_buffers
from tircost.ir.blocks import loop_nests, root_with
from tircost.ir.nests import Store, block_nest
from tircost.ir.tir import with_main_body
from tircost.ir.walk import buffers_read, buffers_written
from tircost.ir.weights import MARK, OTHER_WORK
from tircost.space.rules.analysis.inlining import inline
from tircost.space.rules.analysis.stages import Stage, UnsupportedKernel
from tircost.space.variants.int32_indices import Int32Indices

_MOST_ELEMENTS = 2**31


class KernelRewriter:
    """A kernel with 32-bit indices and its maps inlined. `stages` is empty if it is no plain chain of blocks."""

    def __init__(self, kernel: tvm.IRModule, target: tvm.target.Target) -> None:
        self.stages: list[Stage] = []
        self._scratch: list[Any] = []
        kernel = next((each for _, each in Int32Indices().functions(kernel, target)), kernel)
        self.schedule = Schedule(kernel, error_render_level="fast")
        try:
            stages = inline(self.schedule)
        except UnsupportedKernel:
            return
        self.stages = stages if all(each.can_peel for each in stages) else []

    def reads_only_weights(self, expression: Any) -> bool:
        """Whether it reads nothing but layout-free weights, and what is made of them beforehand."""
        made = [each.write.buffer for each in self.stages if each.is_precomputed]
        return buffers_read(expression) <= {*layout_free_buffers(self.schedule.mod["main"]), *made}

    @property
    def is_addressable(self) -> bool:
        """Whether 32-bit indices reach all of each new buffer, which may be much larger than the kernel's own."""
        return all(prod(map(int, each.shape)) < _MOST_ELEMENTS for each in self._scratch)

    def buffer(self, name: str, shape: Sequence[int], dtype: str, scope: str = "global") -> Any:
        self._scratch.append(tirx.decl_buffer(list(shape), dtype, name, scope=scope))
        return self._scratch[-1]

    def nest(
        self,
        name: str,
        extents: Sequence[int],
        store: Store,
        summed: int = 0,
        once: bool = False,
        annotations: Mapping[str, Any] | None = None,
    ) -> tirx.Stmt:
        """As `block_nest`. With `once`, it is work on constant weights, which is done before the first call."""
        return block_nest(name, extents, store, summed, {MARK: OTHER_WORK} if once else annotations)

    def replacing(self, nests: Mapping[Stage, Sequence[tirx.Stmt]]) -> tvm.IRModule:
        """The kernel with these nests in place of each stage's own."""
        kernel = self.schedule.mod
        func = kernel["main"]
        before = zip(self.stages, loop_nests(func), strict=True)
        after = [each for stage, own in before for each in nests.get(stage, [own])]
        written = buffers_written(after)
        buffers = [each for each in (*func.body.block.alloc_buffers, *self._scratch) if each in written]
        return with_main_body(kernel, root_with(func, after, buffers))
