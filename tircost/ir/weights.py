"""Work on constant weights, which is done once: it is left out of a kernel's time, and folded in a network.

A block says that it is such work with the annotation `MARK`. Stock TVM takes the value 1 to promise the only
plain copy of a weight, and fails on any other block that has it. So any other block has the value 2, which stock
ignores: it then runs the block on each call. The value 3 is for a guard, its bookkeeping and its fallback, which take
next to no time on ordinary inputs. They stay in the kernel, and are only left out of estimates.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import tirx
from tvm.s_tir import SBlock, SBlockRealize

from tircost.ir.attributes import LAYOUT_FREE_BUFFERS, layout_free_buffers
from tircost.ir.blocks import root_with
from tircost.ir.tir import signature
from tircost.ir.walk import contains, nodes

MARK = "meta_schedule.layout_rewrite_preproc"
PLAIN_COPY, OTHER_WORK, GUARD = 1, 2, 3


class Split(NamedTuple):
    """A program in two parts. `once` takes the weights and then the buffers that it prepares for `each_call`."""

    once: tvm.IRModule
    weights: list[int]  # Their positions among the program's arguments.
    each_call: tvm.IRModule
    # For each argument of `each_call`, its position in the program's arguments followed by the prepared buffers.
    sources: list[int]

    @property
    def prepared(self) -> Sequence[Any]:
        """The type and the shape of each buffer that `once` writes."""
        return signature(self.once)[len(self.weights) :]


def _is_marked(root: Any) -> bool:
    return contains(root, SBlock, lambda block: MARK in block.annotations)


class _Nest:
    """A statement directly below the root, and the function's variables that it uses."""

    def __init__(self, statement: Any, known: set[Any]) -> None:
        self.statement = statement
        self.uses = known.intersection(nodes(statement, tvm.ir.Var))
        stored = [each.buffer for each in nodes(statement, tirx.BufferStore)]
        declared = [each.source for block in nodes(statement, SBlock) for each in block.writes]
        self.writes = known.intersection(stored + declared)


def _constant_nests(nests: list[_Nest], weights: set[Any], scratch: set[Any]) -> list[_Nest]:
    """The marked nests that depend on weights alone, and those that feed them."""
    constant = [each for each in nests if each.writes and each.writes <= scratch]
    while True:
        varying = {buffer for each in nests if each not in constant for buffer in each.writes}
        # What is read and then written again has no one value.
        varying |= {
            buffer
            for at, each in enumerate(nests)
            for later in nests[at + 1 :]
            for buffer in (each.uses - each.writes) & later.writes
        }
        fixed = (weights | {buffer for each in constant for buffer in each.writes}) - varying
        kept = [each for each in constant if each.uses <= fixed]
        if len(kept) == len(constant):
            break
        constant = kept
    chosen = {each for each in constant if _is_marked(each.statement)}
    while True:
        needed = {buffer for each in chosen for buffer in each.uses}
        feeding = {each for each in constant if each.writes & needed}
        if feeding <= chosen:
            return [each for each in nests if each in chosen]
        chosen |= feeding


def _function(like: tirx.PrimFunc, params: list[Any], nests: list[_Nest]) -> tvm.IRModule:
    used = {buffer for each in nests for buffer in each.uses} - set(params)
    scratch = [each for each in like.body.block.alloc_buffers if each in used]
    body = root_with(like, [each.statement for each in nests], scratch)
    func = tirx.PrimFunc(params, body, like.ret_type, attrs=like.attrs)
    return tvm.IRModule({"main": func.without_attr(LAYOUT_FREE_BUFFERS)})


def split(program: tvm.IRModule) -> Split | None:
    """The program's two parts, or None if it has no work that can be done once."""
    func = program["main"]
    if LAYOUT_FREE_BUFFERS not in func.attrs or not isinstance(func.body, SBlockRealize):
        return None
    root, params = func.body.block, list(func.params)
    if not isinstance(root.body, tirx.SeqStmt) or root.match_buffers:
        return None
    nests = [_Nest(each, {*params, *root.alloc_buffers}) for each in root.body.seq]
    free = set(layout_free_buffers(func))
    once = _constant_nests(nests, free, {each for each in root.alloc_buffers if each.scope() == "global"})
    rest = [each for each in nests if each not in once]
    early, late = ({buffer for each in part for buffer in each.uses} for part in (once, rest))
    prepared = [each for each in root.alloc_buffers if each in early and each in late]
    weights = [at for at, each in enumerate(params) if each in early]
    if not prepared or not weights or any(tvm.DataType(str(each.dtype)).lanes > 1 for each in prepared):
        return None
    sources = [at for at in range(len(params)) if at not in weights or params[at] in late]
    place = sum(at < weights[0] for at in sources)  # Where stock puts the copy of a single weight.
    sources[place:place] = range(len(params), len(params) + len(prepared))
    return Split(
        _function(func, [*(params[at] for at in weights), *prepared], once),
        weights,
        _function(func, [[*params, *prepared][at] for at in sources], rest),
        sources,
    )


def timed_part(program: tvm.IRModule) -> tvm.IRModule:
    parts = split(program)
    return program if parts is None else parts.each_call
