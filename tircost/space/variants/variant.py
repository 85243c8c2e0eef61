"""What a variant is: another function that computes the same."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import tvm


class Variant(ABC):
    """A way to write some kernels differently. Rules then schedule what it writes, as they do any kernel."""

    name: str
    exact: bool  # False for an approximation or another algorithm, which `--exact-math` turns off.
    # True for a rewrite of expressions, which gives at most one function and is applied on top of each algorithm.
    stacks = False
    serves_ranges = True  # Whether its loops can end early, for sizes below those that it was written for.
    # How many times as fast it is as its estimate says, by something that the model has not learned.
    unseen_gain = 1.0

    @abstractmethod
    def functions(
        self, kernel: tvm.IRModule, target: tvm.target.Target
    ) -> Iterable[tuple[str, tvm.IRModule]]:
        """Each function with its name, or none if the variant does not match the kernel.

        A function has the kernel's signature and attributes, and no schedule, though its loops may be tiled
        and a compound block (see `tircost.ir.nests.compound_nest`) has its own.
        A block that depends only on layout-free weights may be marked as `tircost.ir.weights` says.
        """


@dataclass(frozen=True, eq=False)
class Form:
    """A kernel as it was given, or as variants wrote it."""

    mod: tvm.IRModule
    # The names of the functions that led to it, joined by "+". None for the kernel.
    variant: str | None = None
    exact: bool = True
    is_rewrite: bool = False  # Whether it is the kernel's own algorithm, with other expressions.
    unseen_gain: float = 1.0

    def then(self, variant: Variant, name: str, mod: tvm.IRModule) -> "Form":
        names = f"{self.variant}+{name}" if self.variant else name
        is_rewrite = variant.stacks and (self.variant is None or self.is_rewrite)
        return Form(
            mod, names, self.exact and variant.exact, is_rewrite, self.unseen_gain * variant.unseen_gain
        )
