"""What a model has learned about seconds: how times differ from `estimated_ns`, and how far to trust that."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

import featurize
from costmodel.data.inputs import is_input, needed_columns
from costmodel.learning.stages import Stage, score
from featurize.cpus import Cpu

ESTIMATE = "sum.estimated_ns"
CARD_ESTIMATE = "sum.card_ns"
CALL_NS = 20.0  # Even a program that does nothing has to be called.
# The inputs whose range in training is kept: what each is called, and how many times beyond it is far.
RANGED_INPUTS = {
    ESTIMATE: ("its time", 4.0),
    "main.program_bytes": ("its data", 4.0),
    "main.parallel_speedup": ("its number of threads", 1.4),
    "main.machine_lanes": ("its number of vector lanes", 1.4),
    "main.depth": ("the depth of its loops", 1.5),
    "main.loads": ("the length of its expression", 2.0),
}


def estimate_among(inputs: list[str]) -> str:
    """The input that a time model corrects. Only one that learned from a GPU has `card_ns`."""
    return CARD_ESTIMATE if CARD_ESTIMATE in inputs else ESTIMATE


@dataclass(frozen=True)
class TimeModel:
    inputs: list[str]
    # The first stage gives the log of how large a program's error tends to be, beside the usual one.
    # The others add up to the log of the measured time over the estimated one.
    stages: list[Stage]
    # The 5% and 95% points of the log of measured over corrected time, on kernels held out from training.
    quantiles: tuple[float, float]
    ranges: dict[str, tuple[float, float]]
    kinds: list[str]  # Of the CPUs or GPUs that it learned from.
    devices: list[str]  # Those whose own speed it has learned, so that a calibration would count twice.
    # By kind, the rates of the CPU that it learned from, if they are not the typical ones. Its trees have made up
    # for that difference, so a calibration counts from these.
    corpus_cpus: dict[str, Cpu] = field(default_factory=dict)
    # Whether its estimates for a CPU stop at the peak, as those for a GPU always do.
    has_cpu_roofs: bool = True
    # The share of the log of its correction that holds on a kind which it has not learned from.
    carry_over: float = 1.0

    def log_factor(self, matrix: np.ndarray) -> np.ndarray:
        return score(self.stages[1:], matrix)

    def error_scale(self, matrix: np.ndarray) -> np.ndarray:
        return np.exp(score(self.stages[:1], matrix))

    def to_json(self) -> dict[str, Any]:
        """All but the stages, for JSON."""
        return {name: value for name, value in vars(self).items() if name != "stages"}

    @classmethod
    def from_json(cls, fields: dict[str, Any], stages: list[Stage]) -> Self:
        """It raises unless `fields` has the form that `to_json` gives."""
        low, high = map(float, fields["quantiles"])
        ranges = {name: (float(least), float(most)) for name, (least, most) in fields["ranges"].items()}
        inputs, kinds, devices = (list(map(str, fields[name])) for name in ("inputs", "kinds", "devices"))
        is_valid = stages and -math.inf < low < 0 < high < math.inf and all(map(is_input, inputs))
        is_known = set(needed_columns(inputs)) <= set(featurize.describe().index)
        if not (is_valid and is_known and ranges.keys() <= RANGED_INPUTS.keys() & set(inputs)):
            raise ValueError
        cpus = {kind: Cpu(**rates) for kind, rates in fields["corpus_cpus"].items()}
        if not all(0 < rate < math.inf for cpu in cpus.values() for rate in vars(cpu).values()):
            raise ValueError
        has_roofs, carry_over = bool(fields["has_cpu_roofs"]), float(fields["carry_over"])
        if not 0 <= carry_over <= 1:
            raise ValueError
        return cls(inputs, stages, (low, high), ranges, kinds, devices, cpus, has_roofs, carry_over)
