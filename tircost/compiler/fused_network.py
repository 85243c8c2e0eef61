"""A network as calls of fused kernels, and its tasks."""

import tvm
from tvm import tirx

from tircost.compiler import pipeline
from tircost.compiler.freed_memory import WORTH_GIVING_BACK, give_back_memory
from tircost.frontends.network import Network
from tircost.ir.attributes import VECTOR_MATH
from tircost.ir.rewrite import rewrite_kernels
from tircost.ir.tensors import bytes_of, has_bytes
from tircost.ir.tir import symbolic_sizes
from tircost.ir.walk import nodes
from tircost.space.variants.vector_math import with_vector_math


class FusedNetwork:
    def __init__(
        self,
        network: Network,
        target: tvm.target.Target,
        precision: str | None = None,
        exact_math: bool = False,
    ) -> None:
        self._network, self._target, self._precision = network, target, precision
        self._exact_math = exact_math
        self._mod: tvm.IRModule | None = None
        every_task = pipeline.tasks_of(self.mod, target)
        self.tasks = [each for each in every_task if not symbolic_sizes(each.mod["main"])]
        symbolic = {each.name: int(each.weight) for each in every_task if each not in self.tasks}
        self.untuned = pipeline.taskless(network, self.mod) | symbolic  # The calls of each that is no task.
        weights = {each.value for each in nodes(self.mod["main"], tvm.ir.GenericConst)}
        self._is_large = sum(bytes_of(each).size for each in weights if has_bytes(each)) > WORTH_GIVING_BACK
        if self._is_large:
            give_back_memory()

    def _with_vector_math(self, func: tirx.PrimFunc) -> tirx.PrimFunc:
        return with_vector_math(func, self._target) if VECTOR_MATH in func.attrs else func

    @property
    def mod(self) -> tvm.IRModule:
        if self._mod is None:
            self._mod = pipeline.fuse(self._network, self._target, self._precision)
            if not self._exact_math:
                self._mod = rewrite_kernels(self._mod, self._with_vector_math)
        return self._mod

    def release_weights(self) -> None:
        """Make room for a library's own. The module is made again if it is needed, as it is to find a fault."""
        if self._is_large:
            self._mod = None
            give_back_memory()
