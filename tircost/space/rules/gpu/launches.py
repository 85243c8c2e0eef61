"""Our rules for CUDA. They cut a chain of blocks into launches, and give each the schedule for its kind.

- `contraction`, `tiles` and `tiling`: a product of matrices, by the instructions of `fma`, `wmma`, `mma` or `wgmma`.
- `rows` and `columns`: reductions that read each element once.
- `maps`: whatever is left between those.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import tvm
from tvm.error import InternalError
from tvm.s_tir import Schedule
from tvm.s_tir.schedule import ScheduleError

from tircost.space.plan import Choose, Menu, Plan
from tircost.space.rules.analysis.inlining import require_plain, stays_small
from tircost.space.rules.analysis.stages import Stage, UnsupportedKernel, is_argument, readers, stages_of
from tircost.space.rules.gpu import contraction, tiling
from tircost.space.rules.gpu.columns import Columns, reduces_columns
from tircost.space.rules.gpu.device import Device, device_of
from tircost.space.rules.gpu.fma import ThreadScheduler
from tircost.space.rules.gpu.maps import schedule_map
from tircost.space.rules.gpu.mma import SwizzledScheduler
from tircost.space.rules.gpu.rows import Rows, reduces_rows, row_axes
from tircost.space.rules.gpu.tiles import LANE_COLUMNS, LANE_ROWS
from tircost.space.rules.gpu.wgmma import WarpgroupScheduler
from tircost.space.rules.gpu.wmma import WarpScheduler
from tircost.space.sketch import Decisions, Rule
from tuning_logs import intrinsics

_MOST_REDUCTIONS = 24
_LEAST_THREADS, _LEAST_SHARED_BYTES = 256, 18 * 1024  # Of a block. Some launches take so much on any card.
_SMALL = 2**22  # Terms. Beside a contraction, a reduction of no more may run with a thread for each result.
# Of a choice that the model may make with no trial. A tile's count of cycles is then within 19% of the least.
_LEAST_ODDS = 0.5
_SCHEDULERS: dict[str, type[tiling.TileScheduler]] = {
    "fma": ThreadScheduler,
    "wmma": WarpScheduler,
    "mma": SwizzledScheduler,
    "wgmma": WarpgroupScheduler,
}


class _Launch(NamedTuple):
    menus: dict[str, Menu]
    schedule: Callable[[Any, Choose], Callable[[], None] | None]  # It may return steps to be done last.


def _choice(choose: Choose, launch: int, name: str) -> Any:
    return choose(f"{name} {launch}")


def _schedule_contraction(
    normal: contraction.Contraction, schedule: Any, choose: Choose
) -> Callable[[], None]:
    tile = choose("tile")
    scheduler = _SCHEDULERS[tile.instruction](schedule, normal, tile)
    return scheduler.run(choose("pack left"), choose("pack right"))


class _CautiousPlan(Plan):
    def guesses(self) -> list[Decisions]:
        """The model has seen such schedules on one card only, so it is offered none that the rule thinks poor."""
        return [each for each in super().guesses() if self.prior(each) >= math.log(_LEAST_ODDS)]


def _is_worth_inlining(schedule: Any, stage: Stage, user: Stage) -> bool:
    """Arithmetic is cheaper than memory, but tensor cores take their operands only as they are stored."""
    if user.is_compound or not user.reduces:
        return not user.is_compound
    value = stage.node.body.value
    if contraction.groups_of(contraction.by_groups(schedule, user)) is not None:
        is_even = all(None not in read.strides for read in stage.reads)
        is_other = not any(user.reads_of(read.buffer) for read in stage.reads)
        return is_even and is_other and (stage.copies or contraction.widened_load(value) is not None)
    varies = any(read.strides[at] != 0 for read in user.reads_of(stage.write.buffer) for at in user.summed)
    return user.points <= stage.points or not (stage.calls and varies)


def _inline(schedule: Any) -> list[Stage]:
    """Inline from the last block to the first, and return the stages that are left."""
    stages = stages_of(schedule)
    require_plain(schedule, stages)
    for stage in reversed(stages.copy()):
        users = readers(stage, stages)
        if stage.reduces or stage.is_compound or not users or is_argument(schedule, stage.write.buffer):
            continue
        if all(_is_worth_inlining(schedule, stage, each) for each in users) and stays_small(stage, users):
            with contextlib.suppress(ScheduleError, InternalError):
                schedule.compute_inline(stage.block)
                stages = [
                    Stage(schedule, each.block) if each in users else each
                    for each in stages
                    if each is not stage
                ]
    return stages


class _Chain:
    """A kernel's stages, which are taken away as they are given to launches."""

    def __init__(self, kernel: tvm.IRModule, device: Device) -> None:
        self.start, self._device = Schedule(kernel, error_render_level="fast"), device
        self._stages = _inline(self.start)
        self._left = self._stages.copy()
        self._launches: list[_Launch] = []
        self.reductions = [each for each in self._stages if each.reduces]
        if len(self.reductions) > _MOST_REDUCTIONS or any(each.is_compound for each in self._stages):
            raise UnsupportedKernel("it has too many reductions, or a block with loops of its own")
        self.contractions = [each for each in self.reductions if self._is_tiled(each)]

    def _is_tiled(self, stage: Stage) -> bool:
        dtype = contraction.operand_dtype(stage)
        if dtype is None or not (dtype == "float32" or self._device.card.has_tensor_cores(dtype)):
            return False
        grouped = contraction.by_groups(self.start, stage)
        groups = contraction.groups_of(grouped)
        if groups is None or dtype != "float32":
            return groups is not None
        rows, columns = (
            math.prod(grouped.extents[at] for at in each) for each in (groups.rows, groups.columns)
        )
        return rows >= LANE_ROWS and columns >= LANE_COLUMNS

    @property
    def rule(self) -> type[Rule]:
        dtypes = set(map(contraction.operand_dtype, self.contractions))
        return TensorCores if dtypes - {"float32"} else MultiplyAdds if dtypes else Reductions

    def _private_readers(self, stage: Stage) -> list[Stage]:
        """Those that read it, or none if the caller does too."""
        return [] if is_argument(self.start, stage.write.buffer) else readers(stage, self._stages)

    def _epilogue(self, stage: Stage) -> Stage | None:
        """The one map that reads its results, each once, and needs nothing else that the kernel makes."""
        users = self._private_readers(stage)
        if len(users) != 1 or users[0].reduces or users[0] not in self._left:
            return None
        (user,) = users
        is_alone = all(
            is_argument(self.start, read.buffer) or read in user.reads_of(stage.write.buffer)
            for read in user.reads
        )
        is_once = user.points == stage.write.size and len(user.reads_of(stage.write.buffer)) == 1
        return user if is_alone and is_once else None

    def _add(self, launch: _Launch, *stages: Stage | None) -> None:
        self._launches.append(launch)
        self._left = [each for each in self._left if each not in stages]

    def _add_contraction(self, stage: Stage) -> None:
        grouped, epilogue = contraction.by_groups(self.start, stage), self._epilogue(stage)
        groups = contraction.groups_of(grouped)
        assert groups is not None
        normal = contraction.normalize(self.start, grouped, groups, epilogue)
        producers = [
            self.start.get_sref(each.producer)
            for each in (normal.left, normal.right)
            if each.producer is not None
        ]
        merged = [epilogue] if normal.has_epilogue else []
        merged += [
            each for each in self._left if each not in merged and self.start.get_sref(each.block) in producers
        ]
        launch = _Launch(tiling.menus(normal, self._device), partial(_schedule_contraction, normal))
        self._add(launch, stage, *merged)

    def _add_columns(self, stage: Stage) -> None:
        epilogue = self._epilogue(stage)
        if epilogue is not None and row_axes(epilogue, stage) != len(epilogue.axes):
            epilogue = None
        columns = Columns(stage, epilogue)
        self._add(_Launch(columns.menus(self._device), columns.schedule), stage, epilogue)

    def _add_last(self) -> None:
        """The last stage that is left, with the reductions of its rows."""
        last = self._left[-1]
        group, axes = [last], len(last.spatial) if last.reduces else None
        for stage in reversed(self._left[:-1]) if reduces_rows(last) or not last.reduces else ():
            users = self._private_readers(stage)
            if not reduces_rows(stage) or not users or not all(each in group for each in users):
                continue
            counts = {each: row_axes(each, stage) for each in users}
            if None in counts.values() or (axes is not None and counts.get(last, axes) != axes):
                continue
            axes = counts.get(last, axes)
            group.insert(0, stage)
        if len(group) > 1 or reduces_rows(last):
            assert axes is not None
            rows = Rows(group[:-1], last, axes)
            self._add(_Launch(rows.menus(self._device), rows.schedule), *group)
        else:
            self._add(_Launch({}, lambda schedule, choose: schedule_map(schedule, last.block)), last)

    def plan(self) -> Plan | None:
        for stage in self.reductions:
            if stage in self.contractions:
                self._add_contraction(stage)
            elif reduces_columns(stage) and not reduces_rows(stage):
                self._add_columns(stage)
        while self._left:
            self._add_last()
        launches = list(enumerate(self._launches))
        menus = {f"{name} {at}": each for at, launch in launches for name, each in launch.menus.items()}

        def build(schedule: Schedule, choose: Choose) -> None:
            last_steps = [launch.schedule(schedule, partial(_choice, choose, at)) for at, launch in launches]
            for steps in filter(None, last_steps):
                steps()

        return _CautiousPlan(self.start, menus, build) if all(menus.values()) else None


def _streams(stage: Stage) -> bool:
    return reduces_rows(stage) or reduces_columns(stage)


class _ChainRule(Rule):
    def sketches(self, kernel: tvm.IRModule, target: tvm.target.Target) -> Iterator[Plan]:
        """Another kind of reduction would get no good schedule here, so its kernel is left to the other rules."""
        device = device_of(target)
        if device.most_threads < _LEAST_THREADS or device.shared_bytes < _LEAST_SHARED_BYTES:
            return
        try:
            chain = _Chain(kernel, device)
            others = [each for each in chain.reductions if each not in chain.contractions]
            if not chain.reductions or not isinstance(self, chain.rule):
                return
            if not all(_streams(each) or (chain.contractions and each.points <= _SMALL) for each in others):
                return
            if isinstance(self, TensorCores):
                intrinsics.load()
            plan = chain.plan()
        except (UnsupportedKernel, ScheduleError, InternalError):
            return
        if plan is not None and plan.is_sound(kernel):
            plan.enough = True
            yield plan


class TensorCores(_ChainRule):
    """Kernels with a contraction of 16-bit floats."""


class MultiplyAdds(_ChainRule):
    """Kernels whose contractions are of float32."""


class Reductions(_ChainRule):
    """Kernels whose reductions each go once through their largest operand."""
