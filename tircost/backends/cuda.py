"""NVIDIA's GPUs."""

from collections.abc import Callable, Sequence
from typing import Any

from tircost.backend import Pass, Stage
from tircost.backends.gpu import GpuBackend


class CudaBackend(GpuBackend):
    kinds, keys = ("cuda",), ()
    has_fast_math = False

    def rules(self) -> Sequence[Any]:
        from tircost.space.rules.gpu.compound import Compound
        from tircost.space.rules.gpu.launches import MultiplyAdds, Reductions, TensorCores

        return [Compound(), TensorCores(), MultiplyAdds(), Reductions(), *super().rules()]

    def variants(self) -> Sequence[Any]:
        from tircost.space.variants import fused_attention, separate_sums, tensor_core_operands

        return [
            fused_attention.FusedAttention(),
            separate_sums.SeparateSums(),
            tensor_core_operands.Float32Sums(),
            tensor_core_operands.DistinctOperands(),
        ]

    def passes(self) -> Sequence[Pass | Stage]:
        from tircost.graph import (
            async_copies,
            attention_fusion,
            half_operands,
            ieee,
            layout,
            matmul_operands,
            row_fusion,
            tvm_passes,
        )

        on_operators = [
            tvm_passes.canonicalize,
            half_operands.narrow_operands,
            matmul_operands.read_operands_in_place,
            layout.put_channels_last,
        ]
        on_kernels = [row_fusion.fuse_rows, attention_fusion.fuse_attention_for_tensor_cores]
        steps = list(super().passes())
        at = steps.index(ieee.legalize_with_ordered_extremes)
        steps[at:at] = map(half_operands.for_halves, on_operators)
        at = steps.index(tvm_passes.fuse_operators) + 1
        steps[at:at] = map(half_operands.for_halves, on_kernels)
        steps.insert(steps.index(Stage.LOWER) + 1, async_copies.keep_other_pipelines_synchronous)
        return steps

    def build_config(self, kernel: Any) -> dict[str, Any]:
        from tvm.s_tir import SBlock

        from tircost.ir.attributes import uses_async_copy
        from tircost.ir.walk import nodes

        buffers = [buffer for block in nodes(kernel.body, SBlock) for buffer in block.alloc_buffers]
        # StorageRewrite merges a tensor-core kernel's float16 and float32 buffers, and turns a packed operand into
        # a buffer of vectors, which `cp.async` cannot read. Both then fail to lower.
        config = {"tirx.disable_storage_rewrite": True}
        if uses_async_copy(kernel):
            return config | {"tirx.use_async_copy": True}
        return config if any(each.scope().startswith("wmma") for each in buffers) else {}

    def emulator(self) -> Callable[..., Any]:
        from tircost.verify.cuda.emulation import emulated_outputs

        return emulated_outputs

    def prepare_build(self, kernel: Any) -> Any:
        from tircost.cuda_install import configure_compiler
        from tircost.ir.cuda_math import with_exact_math
        from tircost.ir.shared_loads import with_shared_loads
        from tircost.ir.simple_fetches import with_simple_fetches

        configure_compiler()
        return with_shared_loads(with_exact_math(with_simple_fetches(kernel)))


BACKEND = CudaBackend()
