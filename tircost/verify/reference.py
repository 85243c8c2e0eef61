"""A kernel's right outputs, and how far from them each element may lie.

A schedule changes how sums are rounded. That is like a small change to the inputs, which grows with the length
of the sums. So an element may be off by a few times as much as it moves when the inputs are nudged by that
share. This allows for a sum that cancels, and for a rounding or an argmax that is on the edge, and it lets no
element excuse another. With extreme inputs it may also be off by as much as the kernel leaves undefined.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from tircost.backend import backend_for
from tircost.ir.expressions import dtype_of, intrinsic_name, is_if_then_else
from tircost.ir.walk import contains, nodes
from tircost.verify import samples
from tircost.verify.compare import differing, magnitude
from tircost.verify.inputs import InputSet
from tircost.verify.samples import Sample
from tircost.verify.tolerance import is_float, tolerance
from tircost.verify.undefined import CHOICES

_NUDGES = 8  # One nudge can leave an element where it was, by chance.
_FIRST_NUDGES = 2  # If many elements still differ after these, the others are not tried.
_SLACK = 4
_TYPICAL_OF = 1 << 14  # An output's typical size is that of so many of its elements.
_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tvm.ir.Call)
_RELATIVE_FUNCTIONS = ("exp", "sigmoid", "sqrt", "rsqrt", "fabs", "floor", "ceil", "isnan", "if_then_else")

Output = np.ndarray | Sample


class Request(NamedTuple):
    """A run of the unscheduled kernel. It may give more of an output than is asked for."""

    inputs: InputSet
    places: list[np.ndarray] | None = None  # The elements that are wanted of each output, or None for all.
    budget: float = math.inf  # In stores. The later places of each list are left out to keep within it.
    choice: np.ndarray | None = None  # With one of `undefined.CHOICES`, it is the probe that runs.


Run = Callable[[Sequence[Request]], list[list[Output]]]


class Rounding(NamedTuple):
    share: float  # The tolerance of the kernel's least exact step, given its type and the length of its sum.
    terms: float  # Of its longest sum.


def _as_given(body: Any) -> Callable[[Any], bool]:
    """Tells a load of an input's element, or of a copy of one. Every schedule rounds that alike."""
    computed: set[Any] = set()
    for store in nodes(body, tirx.BufferStore):
        loads = nodes(store.value, tvm.ir.TensorLoad)
        is_copy = not contains(
            store.value, _ARITHMETIC, lambda node: is_float(dtype_of(node)) and not is_if_then_else(node)
        )
        if not is_copy or any(each.source in computed for each in loads):
            computed.add(store.buffer)
    return lambda value: isinstance(value, tvm.ir.TensorLoad) and value.source not in computed


def rounding_of(kernel: tvm.IRModule) -> Rounding:
    import featurize

    body = kernel["main"].body
    stored = {store.buffer.name: str(store.buffer.dtype) for store in nodes(body, tirx.BufferStore)}
    is_as_given = _as_given(body)
    casts = [dtype_of(cast) for cast in nodes(body, tirx.Cast) if not is_as_given(cast.value)]
    accesses = featurize.accesses(kernel)
    columns = (accesses[name].to_numpy() for name in ("bytes", "unique_bytes", "reads", "writes"))
    sums = [
        (stored.get(name, "float32"), size / unique / (reads + writes))
        for name, size, unique, reads, writes in zip(
            accesses.index.get_level_values("buffer"), *columns, strict=True
        )
        if writes > 0 and unique > 0
    ]
    steps = [*sums, *((dtype, 1) for dtype in [*casts, *stored.values()])]
    share = max((tolerance(dtype.partition("x")[0], count) for dtype, count in steps), default=0.0)
    return Rounding(max(share, tolerance("float64", 1)), float(max((count for _, count in sums), default=1)))


def _loses_beside_a_constant(kernel: tvm.IRModule) -> bool:
    """Whether a small result may be exact only to a share of 1, as 1 + erf(x) and log(1 + x) are."""
    body = kernel["main"].body

    def has_constant(node: Any) -> bool:
        return any(isinstance(each, tirx.FloatImm) for each in (node.a, node.b))

    return contains(body, (tirx.Add, tirx.Sub), has_constant) or contains(
        body, tvm.ir.Call, lambda call: intrinsic_name(call) not in _RELATIVE_FUNCTIONS
    )


def as_sample(output: Output) -> tuple[Any, np.ndarray]:
    return output if isinstance(output, Sample) else (slice(None), output.reshape(-1))


class _Expected:
    """What is known of one output's right values, flattened. Its margins grow with each nudge."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.shape, size = entry["shape"], math.prod(entry["shape"])
        self.values, self.is_known = np.zeros(size, entry["dtype"]), np.zeros(size, bool)
        self.moved = np.zeros(size)
        self.is_float = "float" in entry["dtype"]

    def learn(self, output: Output) -> None:
        places, values = as_sample(output)
        self.values[places], self.is_known[places] = values, True

    def typical(self, share: float) -> float:
        known = self.values[self.is_known]
        return magnitude(known[:: len(known) // _TYPICAL_OF | 1], share)

    def widen(self, changed: Output, scale: float) -> None:
        """Note how far each element has moved in another run."""
        places, values = as_sample(changed)
        right = self.values[places]
        with np.errstate(all="ignore"):
            step = np.abs(values.astype("float64") - right) * scale
        odd = np.flatnonzero(np.isnan(step))
        step[odd] = np.where(differing(values[odd], right[odd], 0.0), np.inf, 0)
        step[~self.is_known[places]] = 0
        self.moved[places] = np.maximum(self.moved[places], step if self.is_float else np.ceil(step))

    def unequal(self, found: Output) -> Sample:
        """Those of the found elements that are known, and not exactly right."""
        places, values = as_sample(found)
        at = np.flatnonzero((values != self.values[places]) & self.is_known[places])
        return Sample(places[at] if isinstance(found, Sample) else at, values[at])


class Reference:
    """The unscheduled kernel's outputs for each set of inputs. Each `run` is one of that kernel."""

    def __init__(
        self,
        kernel: tvm.IRModule,
        target: Any,
        sets: Sequence[InputSet],
        budgets: Sequence[float],
        rounding: Rounding,
    ) -> None:
        """A set with an infinite budget is compared whole, and any other on as many elements as that buys."""
        plan = sets[0].plan
        self._sets, self._budgets, self.rounding = sets, budgets, rounding
        self._approximate = backend_for(target).math_error
        self._types = {entry["dtype"] for entry in plan if entry["fill"] == "real"}
        self._has_integers = any(entry["fill"] != "real" and not entry["index"] for entry in plan)
        self._has_floor = bool(self._approximate) or _loses_beside_a_constant(kernel)
        self._written = [at for at, entry in enumerate(plan) if entry["written"]]
        self._expected = [[_Expected(plan[at]) for at in self._written] for _ in sets]

    @property
    def is_sampled(self) -> bool:
        """Whether even the ordinary inputs are compared on a sample."""
        return not all(each.is_known.all() for each in self._expected[0])

    def prepare(self, run: Run) -> None:
        """Compute the right outputs that do not depend on a schedule's."""
        requests = [
            Request(inputs)
            if math.isinf(budget)
            else Request(inputs, [samples.scattered(each.shape, inputs.seed) for each in expected], budget)
            for inputs, budget, expected in zip(self._sets, self._budgets, self._expected, strict=True)
        ]
        for expected, outputs in zip(self._expected, run(requests), strict=True):
            for each, output in zip(expected, outputs, strict=True):
                each.learn(output)

    def difference(self, found: Sequence[Sequence[Output]], run: Run) -> str | None:
        """How a program's outputs for the first sets of inputs differ from the right ones, or None."""
        for inputs, expected, outputs in zip(self._sets, self._expected, found, strict=False):
            self._learn_telling_elements(inputs, expected, outputs, run)
            wrong = self._beyond_margins(inputs, expected, outputs, run)
            for position, (each, sample) in enumerate(zip(expected, wrong, strict=True)):
                if len(sample.places):
                    count = np.count_nonzero(each.is_known[as_sample(outputs[position])[0]])
                    sampled = "" if count == len(each.values) else " sampled"
                    when = f", with {inputs.description}" if inputs.is_extreme else ""
                    return (
                        f"{len(sample.places)} of {count}{sampled} elements of output {position} differ{when}"
                    )
        return None

    def _learn_telling_elements(
        self, inputs: InputSet, expected: list[_Expected], outputs: Sequence[Output], run: Run
    ) -> None:
        """Add to the sample the elements that look odd, or those that a program which ran in part has given."""
        if all(each.is_known.all() for each in expected):
            return
        wanted = []
        for at, each, output in zip(self._written, expected, outputs, strict=True):
            places = (
                output.places if isinstance(output, Sample) else samples.suspects(output, inputs.array(at))
            )
            wanted.append(places[~each.is_known[places]])
        if any(map(len, wanted)):
            for each, output in zip(expected, run([Request(inputs, wanted)])[0], strict=True):
                each.learn(output)

    def _beyond_margins(
        self, inputs: InputSet, expected: list[_Expected], outputs: Sequence[Output], run: Run
    ) -> list[Sample]:
        def still_wrong(found: list[Sample]) -> list[Sample]:
            return [self._outside(inputs, *each) for each in zip(expected, found, strict=True)]

        wrong = still_wrong([each.unequal(output) for each, output in zip(expected, outputs, strict=True)])
        for requests, scale, may_give_up in self._excuses(inputs):
            counts = [len(each.places) for each in wrong]
            is_plain = any(
                n > 16 + each.is_known.sum() / 100 for n, each in zip(counts, expected, strict=True) if n
            )
            if not any(counts) or (may_give_up and is_plain):
                break
            places = [each.places for each in wrong]
            for changed in run([each._replace(places=places) for each in requests]):
                for each, output in zip(expected, changed, strict=True):
                    each.widen(output, scale)
            wrong = still_wrong(wrong)
        return wrong

    def _excuses(self, inputs: InputSet) -> Iterator[tuple[list[Request], float, bool]]:
        """Runs that may widen the margins, what their changes count for, and whether they are a last hope."""
        share = self.rounding.share + self._approximate
        size = max([share, *(tolerance(dtype, 1) for dtype in self._types)])  # A narrow type would lose less.
        for pattern in range(_NUDGES):
            if pattern == _FIRST_NUDGES and inputs.is_extreme:
                yield [Request(inputs, choice=each) for each in CHOICES], 1.0, False
            for sign in (1, -1) if self._types else ():
                nudged = inputs._replace(nudge=sign * size, pattern=pattern)
                yield [Request(nudged)], share / size, pattern >= _FIRST_NUDGES and sign == 1

    def _outside(self, inputs: InputSet, expected: _Expected, found: Sample) -> Sample:
        if not len(found.places):
            return found
        right = expected.values[found.places]
        margins = _SLACK * expected.moved[found.places]
        if expected.is_float:
            margins += self._least(inputs, expected, right)
        is_wrong = differing(found.values, right, margins)
        return Sample(found.places[is_wrong], found.values[is_wrong])

    def _least(self, inputs: InputSet, expected: _Expected, right: np.ndarray) -> np.ndarray:
        """The margins before any nudge."""
        sizes = np.nan_to_num(np.abs(right.astype("float64")), posinf=0)
        smallest = float(ml_dtypes.finfo(right.dtype).smallest_normal)
        margins = (self.rounding.share + self._approximate) * sizes + np.where(sizes < smallest, smallest, 0)
        # No nudge shows what is lost beside a constant, or in a sum that comes from integers.
        if self._has_floor or not inputs.is_extreme:
            margins += max(tolerance(right.dtype, 1) / 10, self._approximate) * min(expected.typical(0.75), 1)
        if self._has_integers:
            margins += self.rounding.share * expected.typical(0.05)
        return margins
