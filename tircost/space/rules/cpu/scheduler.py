"""One schedule from one set of choices: buffers first, then each stage's place and loops, from last to first."""

from dataclasses import dataclass, field
from typing import Any, cast

from featurize.machines import Machine
from tircost.ir.blocks import depth_of
from tircost.space.plan import Choose
from tircost.space.rules.analysis.stages import Access, Stage, is_argument, readers, stages_of
from tircost.space.rules.cpu import injective, packing, pixels, postprocess, rfactor, tiled_loops
from tircost.space.rules.cpu.compute_at import shared_loops
from tircost.space.rules.cpu.nest import AttachPoint, Nest
from tircost.space.rules.cpu.reductions import Reduction
from tircost.space.rules.cpu.register_tiles import Tile, has_own_windows, is_spaced, reuse
from tircost.space.rules.cpu.rfactor import Partials

_THREADED_CYCLES = 24_000  # Less work than this is done before other threads have started.
_COMPOUND_CYCLES = 12  # For each vector that a compound block writes.


@dataclass
class _TiledReduction:
    tile: Tile
    order: tiled_loops.Order
    choose: Choose
    block: Any
    follows: bool  # Whether its rows come from another tiled reduction's, which can then share its bands.
    leads: bool  # Whether it is that other one.
    by_pixels: bool
    packs: list[Any] = field(default_factory=list)


def schedule_kernel(reductions: list[Reduction], machine: Machine, schedule: Any, choose: Choose) -> None:
    scheduler = _Scheduler(schedule, machine, choose)
    ways = [(each, lambda name, at=at: choose(f"{name} {at}")) for at, each in enumerate(reductions)]
    # Partial results come last: after them, merging an epilogue would make TVM disown a short end.
    for reduction, own in sorted(ways, key=lambda each: isinstance(each[1]("method"), Partials)):
        scheduler.prepare(reduction, own)
    scheduler.arrange()


class _Scheduler:
    def __init__(self, schedule: Any, machine: Machine, choose: Choose) -> None:
        self._schedule, self._machine, self._choose = schedule, machine, choose
        # Each by the sref of a block. That of a tiled reduction is the block that writes its sums out.
        self._tiled: dict[Any, _TiledReduction] = {}
        self._vectors: dict[Any, Partials] = {}
        self._rows: dict[Any, int] = {}
        self._folded: list[Any] = []  # The buffers of results that come from partial ones.
        self._panels: dict[Any, Any] = {}  # The loop under which each is packed.
        self._before_paddings: set[Any] = set()
        self._inlined: list[Any] = []  # Paddings that a tile does as it loads.

    def _key(self, block: Any) -> Any:
        return self._schedule.get_sref(block)

    def prepare(self, reduction: Reduction, choose: Choose) -> None:
        """With no method, it computes one result at a time."""
        method = choose("method")
        if isinstance(method, Partials):
            for block in rfactor.factor(self._schedule, reduction.stage, method):
                self._vectors[self._key(block)] = method
            self._rows[self._key(reduction.stage.block)] = method.rows
            self._folded.append(reduction.stage.write.buffer)
        elif method is not None:
            self._prepare_tile(reduction, method, choose)

    def _prepare_tile(self, reduction: Reduction, tile: Tile, choose: Choose) -> None:
        schedule, stage = self._schedule, reduction.normal
        by_pixels = has_own_windows(stage, tile.lane) and (
            pixels.pays(stage, tile, self._machine) != choose("contrary")
        )
        tile = pixels.even_tile(stage, tile) if by_pixels else tile
        order = tiled_loops.order_of(stage, tile, reduction.makers)
        single = [
            read for read in stage.reads if len(stage.reads_of(read.buffer)) == 1 and not read.is_vector
        ]
        for read in filter(reduction.is_weight, single):
            made_once = reduction.weights[read.buffer]
            if read.strides[tile.lane] != 0:
                packing.pack_weight(schedule, stage, read, tile.lane, tile.width, made_once)
            elif tile.row is not None and read.strides[tile.row] != 0:
                packing.pack_weight(schedule, stage, read, tile.row, tile.rows, made_once)
        axes = [*order.outer, *order.inner, tile.lane, *stage.summed]
        packing.set_axes(schedule, stage, axes)
        renamed = tile._replace(
            lane=axes.index(tile.lane), row=None if tile.row is None else axes.index(tile.row)
        )
        order = tiled_loops.Order(*([axes.index(at) for at in part] for part in order))
        found = _TiledReduction(
            renamed, order, choose, stage.block, reduction.follows, reduction.leads, by_pixels
        )
        if by_pixels:
            self._inlined += [each for each in reduction.makers.values() if pixels.only_pads(schedule, each)]
        for read in single:
            if not (by_pixels or reduction.is_weight(read)) and self._should_pack(stage, read, tile, choose):
                maker = reduction.makers.get(read.buffer)
                found.packs.append(packing.pack(schedule, stage, read, tile.lane, maker))
        copies = (packing.transpose_before_padding(schedule, each) for each in found.packs)
        self._before_paddings.update(self._key(each) for each in copies if each is not None)
        out = schedule.reindex(stage.block, ("write", 0))
        if reduction.epilogue is not None:
            schedule.reverse_compute_inline(reduction.epilogue)
        self._tiled[self._key(out)] = found

    @staticmethod
    def _should_pack(stage: Stage, read: Access, tile: Tile, choose: Choose) -> bool:
        if read.strides[tile.lane] != 1:
            return read.strides[tile.lane] != 0 and not is_spaced(read, tile.lane)
        steps = [abs(read.strides[at] or 0) for at in stage.summed]
        windowed = min(steps) < stage.extents[tile.lane]
        scattered = min(steps) > 4 * tile.width and reuse(stage, read) >= 4 * tile.rows
        return not windowed and scattered != choose("contrary")

    def arrange(self) -> None:
        inlined = set(map(self._key, self._inlined))
        stages = [
            each
            for each in stages_of(self._schedule)
            if not each.is_precomputed and self._key(each.block) not in inlined
        ]
        by_key = {self._key(each.block): each for each in stages}
        nests: dict[Stage, Nest] = {}
        for stage in reversed(stages):
            if stage in nests:
                continue
            users = [nests[each] for each in readers(stage, stages)]
            if is_argument(self._schedule, stage.write.buffer):
                users = []
            key = self._key(stage.block)
            if key in self._tiled:
                found = self._tiled[key]
                made = self._arrange_tiled(stage, by_key[self._key(found.block)], found, users)
            elif key in self._vectors:
                lane = stage.write.strides.index(1)
                attach_points = shared_loops(self._schedule, stage, users, {lane: stage.extents[lane]})
                made = [Nest(self._schedule, stage, attach_points)]
                rfactor.arrange_vectors(made[0], self._vectors[key], [*users, *nests.values()])
            else:
                made = [self._arrange_other(stage, users)]
            for nest in made:
                nests[nest.stage] = nest
        for block in self._inlined:
            self._schedule.compute_inline(block)
        threaded = self._threaded(list(nests.values())) if self._machine.cores > 1 else []
        postprocess.finish(self._schedule, list(nests.values()), threaded, self._machine.cores)

    def _threaded(self, nests: list[Nest]) -> list[tuple[Nest, float]]:
        roots: dict[Any, list[Nest]] = {}
        for nest in nests:
            loops = self._schedule.get_loops(nest.stage.block)
            if loops:
                roots.setdefault(self._key(loops[0]), []).append(nest)
        work = [(max(group, key=self._cycles), sum(map(self._cycles, group))) for group in roots.values()]
        return [(nest, cycles) for nest, cycles in work if self._is_threaded(cycles)]

    def _is_threaded(self, cycles: float) -> bool:
        if _THREADED_CYCLES / 8 < cycles < _THREADED_CYCLES * 8 and self._choose("threads"):
            return cycles < _THREADED_CYCLES
        return cycles >= _THREADED_CYCLES

    def _cycles(self, nest: Nest) -> float:
        stage = nest.stage
        if stage.is_compound:
            return stage.write.size / injective.lanes_of(stage, self._machine) * _COMPOUND_CYCLES
        each = 0.5 if stage.reduces else 1 + len(stage.reads) + 2 * stage.calls
        return stage.points / injective.lanes_of(stage, self._machine) * each

    def _compute_at(self, stage: Stage, attach_points: list[Any], loop: Any = None) -> Nest:
        nest = Nest(self._schedule, stage, list(attach_points))
        if loop is None and attach_points:
            loop = attach_points[-1].loop
        if loop is not None:
            self._schedule.compute_at(stage.block, loop, preserve_unit_loops=True)
        nest.find_loops(0 if loop is None else depth_of(self._schedule, stage.block, loop))
        return nest

    def _row_of(self, copy: Stage, padding: Nest) -> Any:
        """The loop under which a padding takes one row of its transposed copy, so that the row stays in the cache.

        It is None if the padding takes less than a row at a time. TVM cannot vectorize the ends of such a part.
        """
        row = copy.reads[0].strides.index(1)
        # Only a padding whose strides are all known is given a copy.
        strides, along = cast(list[int], padding.stage.reads[0].strides), cast(int, copy.write.strides[row])
        if padding.extents.get(strides.index(along), 1) < copy.extents[row]:
            return None
        outer = [at for at in padding.loops if at in padding.stage.guarded_axes and strides[at] > along]
        return padding.loops[outer[-1]] if outer else self._panels.get(self._key(padding.stage.block))

    def _arrange_other(self, stage: Stage, users: list[Nest]) -> Nest:
        key, schedule = self._key(stage.block), self._schedule
        if stage.reduces:
            rows = self._rows.get(key, 1)
            nest = self._compute_at(
                stage, shared_loops(schedule, stage, users, dict.fromkeys(stage.spatial[-1:], rows))
            )
            rfactor.arrange_scalars(nest, rows)
        elif key in self._panels:
            nest = self._compute_at(stage, shared_loops(schedule, stage, users, {}), self._panels[key])
            attach_points = nest.attach_points.copy()
            injective.arrange(nest, self._machine, self._choose)
            nest.attach_points = attach_points
        elif key in self._before_paddings:
            nest = self._compute_at(stage, [], self._row_of(stage, *users))
            injective.arrange(nest, self._machine, self._choose)
        else:
            nest = self._compute_at(
                stage, shared_loops(schedule, stage, users, injective.needs(stage, self._machine))
            )
            injective.arrange(
                nest, self._machine, self._choose, groups=any(map(stage.reads_of, self._folded))
            )
        return nest

    @staticmethod
    def _packs_once(nest: Nest, found: _TiledReduction, shared: list[AttachPoint]) -> bool:
        """It does if it shares bands of whole tiles with another reduction. Otherwise it packs each panel."""
        points, tile = nest.attach_points if found.follows else shared, found.tile
        return any(each.axis == tile.row and each.left > 1 and each.left % tile.rows == 0 for each in points)

    def _arrange_tiled(
        self, out: Stage, stage: Stage, found: _TiledReduction, users: list[Nest]
    ) -> list[Nest]:
        """The two blocks have the same spatial axes, in the same order."""
        schedule, tile = self._schedule, found.tile
        needs = {tile.lane: out.extents[tile.lane]}
        if tile.row is not None:
            needs[tile.row] = tiled_loops.LEAST_WHOLE_BAND if found.leads else tiled_loops.LEAST_BAND
        attach_points = shared_loops(schedule, out, users, needs)
        while (
            attach_points
            and attach_points[-1].left > 1
            and not tiled_loops.is_band(out, tile, attach_points[-1])
        ):
            attach_points.pop()
        writing = self._compute_at(out, attach_points)
        nest = self._compute_at(stage, attach_points)
        if found.by_pixels:
            sums = pixels.arrange(nest, tile, found.choose)
        else:
            transposes = out.write.strides[tile.lane] != 1
            panel, sums = tiled_loops.arrange(
                nest,
                tile,
                found.order,
                found.choose,
                self._machine,
                bool(found.packs),
                transposes,
                [each.tile for each in self._tiled.values() if each.leads] if found.follows else None,
            )
            if not self._packs_once(nest, found, attach_points):
                self._panels |= {self._key(block): panel for block in found.packs}
        if sums is not None:
            schedule.reverse_compute_at(out.block, sums, preserve_unit_loops=True)
            writing.find_loops(depth_of(schedule, out.block, sums))
        injective.arrange(writing, self._machine, self._choose)
        writing.attach_points = [*nest.attach_points]
        return [nest, writing]
