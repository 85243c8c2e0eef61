"""Attention as one launch on tensor cores, which never stores the scores.

It is the algorithm of FlashAttention-2 (Dao, 2023). A warp goes through the keys a tile at a time, and keeps the
largest score so far of each of its queries. When that grows, it scales down the sums that it has.
"""

from collections.abc import Iterator

import tvm

from tircost.ir.blocks import reduction_blocks, root_with
from tircost.ir.tir import with_main_body
from tircost.space.rules.gpu.device import device_of
from tircost.space.variants.fused_attention.matching import Attention, attention_of
from tircost.space.variants.fused_attention.warpgroups import warpgroup_writer
from tircost.space.variants.fused_attention.writer import suits, warp_writer
from tircost.space.variants.int32_indices import Int32Indices
from tircost.space.variants.variant import Variant

_REDUCTIONS = 4  # The scores, their maximum, their sum, and the result.


def fusable(kernel: tvm.IRModule, target: tvm.target.Target) -> tuple[tvm.IRModule, Attention] | None:
    """The kernel with 32-bit indices and its parts, if it is an attention that the card can run fused."""
    device = device_of(target)
    if len(reduction_blocks(kernel["main"])) != _REDUCTIONS or not device.card.has("mma.m16n8k16"):
        return None
    kernel = next((each for _, each in Int32Indices().functions(kernel, target)), kernel)
    attention = attention_of(kernel)
    return (kernel, attention) if attention is not None and suits(attention, device) else None


class FusedAttention(Variant):
    # One that stacks is preferred with no estimate. It is offered only where it should be the faster form.
    name, exact, stacks = "fused-attention", False, True

    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterator[tuple[str, tvm.IRModule]]:
        found = fusable(kernel, target)
        if found is not None:
            kernel, attention = found
            device = device_of(target)
            nest = (warpgroup_writer(attention, device) or warp_writer(attention, device.card)).nest()
            yield self.name, with_main_body(kernel, root_with(kernel["main"], [nest], []))
