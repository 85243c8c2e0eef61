"""What to measure next: a local search under the model, around the best measured and the best scored."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

from _tircost_base.workers import usable_cores
from tircost.ir.tir import program_key
from tircost.search.picking import Scored, pick, thinned
from tircost.search.scoring import Scorer
from tircost.search.screen import Screen
from tircost.space.space import Candidate, Point, Space

_ELITE = 48
_TRUST = (
    0.06  # With nothing measured, the log speed that the model must promise for each unit of a rule's doubt.
)


@dataclass(frozen=True)
class Effort:
    """How hard to look for each batch. It counts replays, not seconds, so that a seed fixes the search."""

    first: int = 64  # Random candidates that the search starts from.
    generations: int = 3
    offspring: int = 20  # Replayed in each generation.
    screened: int = 12  # Points drawn for each one that is replayed.
    pool: int = 192  # Unmeasured candidates that are kept from one batch to the next.


class Search:
    """One kernel's search. `propose` and `observe` alternate."""

    def __init__(
        self,
        space: Space,
        scorer: Scorer,
        seed: int,
        effort: Effort | None = None,
        stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self.space, self.effort = space, effort or Effort()
        self._score, self._rng, self._stop = scorer.score, Random(seed), stop
        self._screen = Screen(space)
        self._replayed: set[Point] = set()
        self._known: set[int] = set()  # The keys of what is measured, proposed or in the pool.
        self._pool: list[Scored] = []
        self._measured: list[Point] = []
        self._elite: list[tuple[float, Candidate]] = []  # By measured time.

    def observe(self, schedule: Any, seconds: float, point: Point | None = None) -> None:
        """Learn of a measurement, of this run or an earlier one. A failure takes infinitely long."""
        self._known.add(key := program_key(schedule.mod))
        if point := point or self.space.locate(schedule.trace):
            self._replayed.add(point)
            self._measured.append(point)
            if math.isfinite(seconds):
                self._elite.append((seconds, Candidate(point, schedule, key)))
                self._elite = sorted(self._elite, key=lambda each: each[0])[:_ELITE]

    def propose(self, count: int) -> list[Candidate]:
        """Up to `count` candidates that were never proposed before; none once the space is used up."""
        kept, self._pool = [candidate for _, candidate in self._pool], []
        if self.space.is_guided:
            self._explore_guided(kept, count)
        else:
            self._explore(kept)
        if len(self._pool) < count:
            self._admit(list(islice(self.space.random(self._rng, self._known, self._stop), count)))
        elite = [candidate for _, candidate in self._elite]
        scores_seen = set(map(float, self._score(elite))) if elite and self._pool else set()
        taken = pick(self._pool, count, self._measured, [each.point for each in elite[:3]], scores_seen)
        if not self._measured and (guess := self._best_guess()) is not None:
            taken = [guess, *(position for position in taken if position != guess)][:count]
        picked = [self._pool[position][1] for position in taken]
        self._pool = [entry for position, entry in enumerate(self._pool) if position not in taken]
        return picked

    def choose(
        self, count: int, hurry: bool = False, slowdown: Callable[[Candidate], float] = lambda _: 1.0
    ) -> list[Candidate]:
        """The model's choice and its next ones, for when nothing is measured.

        `slowdown` is the factor by which a candidate is slower where it is used than by itself.
        """
        if hurry:
            self.effort = Effort(first=8, generations=0)
        if not self.space.is_guided:
            return self.propose(count)
        self._admit(self._replay(self._new(self.space.guesses())[: max(self.effort.first // 10, count)]))

        def log_time(entry: Scored) -> float:
            score, candidate = entry
            return math.log(slowdown(candidate)) - score - _TRUST * self.space.prior(candidate.point)

        return [candidate for _, candidate in sorted(self._pool, key=log_time)[:count]]

    def _explore(self, kept: list[Candidate]) -> None:
        guessed = [] if kept else self._replay(self._new(self.space.guesses())[:4])
        self._admit(kept or guessed + self._breed(lambda: self.space.sample(self._rng), self.effort.first, 2))
        for _ in range(self.effort.generations):
            self._admit(self._breed(self._offspring, self.effort.offspring, self.effort.screened))
        if self._elite:
            self._admit(self._breed(self._neighbour, self.effort.offspring, 3))

    def _explore_guided(self, kept: list[Candidate], count: int) -> None:
        """A replay costs a fifth of a trial here, so there are about two for each: guesses, and neighbours."""
        self._admit(
            kept + self._replay(self._new(self.space.guesses())[: count // 2 + 1 if self._elite else count])
        )
        if self._elite:
            self._admit(self._breed(self._neighbour, count, 2))
            self._admit(self._breed(self._offspring, count // 2, self.effort.screened))

    def _best_guess(self) -> int | None:
        """The place in the pool of what the rules expect to be best."""
        first = self.space.guesses()[:1]
        return next((at for at, (_, each) in enumerate(self._pool) if each.point in first), None)

    def _new(self, points: Iterable[Point]) -> list[Point]:
        return [point for point in dict.fromkeys(points) if point not in self._replayed]

    def _admit(self, candidates: list[Candidate]) -> None:
        scored = list(zip(map(float, self._score(candidates)), candidates, strict=True)) if candidates else []
        for score, candidate in scored:
            self._screen.note(candidate.point, score)
        everything = self._pool + scored
        self._pool = thinned(everything, self.effort.pool)
        self._known -= {each.key for _, each in everything} - {each.key for _, each in self._pool}

    def _ranked(self, entries: list[tuple[float, Candidate]], spread: float) -> Point:
        return entries[int(self._rng.expovariate(1 / spread)) % len(entries)][1].point

    def _parent(self) -> Point:
        if self._elite and (not self._pool or self._rng.random() < 0.4):
            return self._ranked(self._elite, 4)
        return self._ranked(self._pool, 16)

    def _neighbour(self) -> Point:
        return self.space.mutate(self._ranked(self._elite, 1), self._rng)

    def _offspring(self) -> Point:
        luck = self._rng.random()
        if luck < 0.15 or not (self._pool or self._elite):
            return self.space.sample(self._rng)
        if luck < 0.35:
            return self.space.cross(self._parent(), self._parent(), self._rng)
        return self.space.mutate(self._parent(), self._rng)

    def _breed(self, draw: Callable[[], Point], count: int, screened: int) -> list[Candidate]:
        """Replay the best `count` of the drawn points, and return the new programs among them."""
        if not self.space.sketches or self._stop():
            return []
        return self._replay(self._screen.best(self._new(draw() for _ in range(count * screened)), count))

    def _replay(self, chosen: list[Point]) -> list[Candidate]:
        self._replayed.update(point for point in chosen if None not in point.decisions)
        jobs = [(point, self._rng.randrange(1, 2**31)) for point in chosen]

        def replay(job: tuple[Point, int]) -> Candidate | None:
            return None if self._stop() else self.space.replay(*job)

        found = []
        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:  # TVM lets go of the GIL.
            for candidate in threads.map(replay, jobs):
                if candidate is not None and candidate.key not in self._known:
                    self._known.add(candidate.key)
                    self._replayed.add(candidate.point)
                    found.append(candidate)
        return found
