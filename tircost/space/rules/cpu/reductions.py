"""What is known of a reduction before any choice is made: its constants, and the maps on each side of it."""

from dataclasses import dataclass
from typing import Any, Self

from tircost.ir.attributes import layout_free_buffers
from tircost.ir.blocks import is_legal
from tircost.space.rules.analysis.stages import Access, Stage, epilogue_of, is_argument
from tircost.space.rules.cpu.register_tiles import normal_form


def _epilogue(schedule: Any, stage: Stage, stages: list[Stage]) -> Any:
    """The block of a reduction's epilogue, if TVM can merge it into a copy of the results."""
    user = epilogue_of(schedule, stage, stages)
    if user is None:
        return None

    def merge(trial: Any) -> None:
        trial.cache_write(stage.block, 0, "global")
        trial.reverse_compute_inline(user.block)

    return user.block if is_legal(schedule, merge) else None


def _contraction_before(stage: Stage, stages: list[Stage]) -> Stage | None:
    """The one from which a reduction's largest operand comes."""
    sources = {max(stage.reads, key=lambda read: read.size).buffer}
    for earlier in reversed(stages[: stages.index(stage)]):
        if earlier.write.buffer in sources:
            if _is_contraction(earlier):
                return earlier
            sources |= {read.buffer for read in earlier.reads}
    return None


def _is_contraction(stage: Stage) -> bool:
    return bool(stage.summed) and len(stage.reads) > 1


@dataclass
class Reduction:
    stage: Stage
    normal: Stage
    weights: dict[Any, bool]  # Constant operands, and whether a block of the kernel makes each beforehand.
    makers: dict[Any, Any]  # For operands that a map makes for it alone, that map's block.
    epilogue: Any  # The block that is merged into the writing out of its sums, if there is one.
    follows: bool  # Whether its largest operand comes from another contraction, as attention's weights do.
    leads: bool  # Whether it is such another contraction.

    @classmethod
    def of(cls, schedule: Any, stage: Stage, stages: list[Stage]) -> Self:
        func = schedule.mod["main"]
        own = {
            read.buffer
            for read in stage.reads
            if sum(bool(each.reads_of(read.buffer)) for each in stages) == 1
        }
        free = set(layout_free_buffers(func))
        maps = [
            each
            for each in stages
            if each.write.buffer in own and not each.reduces and not is_argument(schedule, each.write.buffer)
        ]
        # A map that reads some of these may be an epilogue.
        sums = [each.write.buffer for each in stages if each.reduces]
        weights = dict.fromkeys(own & free, False) | {
            each.write.buffer: True for each in maps if each.is_precomputed
        }
        makers = {
            each.write.buffer: each.block
            for each in maps
            if not (each.is_precomputed or each.select_axes or any(map(each.reads_of, sums)))
        }
        epilogue = _epilogue(schedule, stage, stages)
        return cls(
            stage,
            normal_form(schedule, stage),
            weights,
            makers,
            epilogue,
            follows=_contraction_before(stage, stages) is not None,
            leads=any(_contraction_before(each, stages) is stage for each in filter(_is_contraction, stages)),
        )

    def is_weight(self, read: Access) -> bool:
        return read.buffer in self.weights
