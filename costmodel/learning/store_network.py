"""A small neural network that corrects each store's `estimated_ns` before the times are added up.

Trees see a candidate as one row and give steps. Close candidates differ in one store, and by little, which a smooth
correction of that store follows better. `pretrained/network_training.py` fits it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import orjson

from costmodel.learning import threads
from costmodel.learning.time_model import CALL_NS, ESTIMATE

VIEWS = ("main", "second", "rest")
_TIME, _KIND = "estimated_ns", "main.cpu_kind"
_BLOCK = 1024  # Candidates at a time.
_LARGEST_CORRECTION = 3.0  # In log time.

Layer = tuple[np.ndarray, np.ndarray]  # Its weights by member, input and output, and its biases.


def input_names(columns: Sequence[str]) -> list[str]:
    """What a network of these features takes, in order."""
    ordered = [_TIME, *(each for each in columns if each != _TIME)]
    return [*(f"{view}.{column}" for view in VIEWS for column in ordered), _KIND, ESTIMATE]


def stores_of(inputs: np.ndarray) -> np.ndarray:
    """The features by candidate, view and column."""
    return inputs[:, :-2].reshape(len(inputs), len(VIEWS), -1)


def time_shares(inputs: np.ndarray) -> np.ndarray:
    """Each view's share of the estimated time. What is left over is the call's."""
    first_two = np.nan_to_num(stores_of(inputs)[:, :2, 0].astype(float)).clip(0)
    rest = (np.nan_to_num(inputs[:, -1]) - first_two.sum(axis=1)).clip(0) * ~np.isnan(
        stores_of(inputs)[:, 2, 0]
    )
    times = np.column_stack([first_two, rest])
    return times / (times.sum(axis=1, keepdims=True) + CALL_NS)


@dataclass(frozen=True)
class Encoder:
    """Turns features into the network's inputs: about their logarithms, within the range that it was trained on."""

    unit: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    kinds: np.ndarray  # The values of `cpu_kind` that have an input of their own.

    def __call__(self, inputs: np.ndarray, present: np.ndarray) -> np.ndarray:
        """A row for each store that is `present`. A missing value is the mean."""
        values = np.arcsinh(stores_of(inputs)[present] / self.unit).clip(self.low, self.high)
        kinds = inputs[present.nonzero()[0], -2, None] == self.kinds
        return np.hstack([np.nan_to_num((values - self.mean) / self.spread), kinds])


def _silu(values: np.ndarray) -> np.ndarray:
    return values * (1 + np.tanh(values / 2)) / 2


def _slope(rise: np.ndarray, run: np.ndarray, flat: float) -> np.ndarray:
    return np.divide(rise, run, out=np.full(run.shape, float(flat)), where=np.abs(run) > 1e-12)


@dataclass(frozen=True)
class StoreNetwork:
    """Its score is the log of how much faster a candidate is than its estimate. It averages several members."""

    suffix: ClassVar[str] = "network"
    encode: Encoder
    layers: list[Layer]
    input_gains: np.ndarray

    @classmethod
    def load(cls, content: bytes, width: int) -> Self:
        facts = orjson.loads(content)
        columns = (width - 2) // len(VIEWS)
        scales = np.array(facts["scales"], float).reshape(5, columns)
        kinds, gains = np.array(facts["kinds"], float).ravel(), np.array(facts["gains"], float).reshape(width)
        layers = [(np.array(weights, float), np.array(biases, float)) for weights, biases in facts["layers"]]
        members, size = len(layers[0][0]), columns + len(kinds)
        for weights, biases in layers:
            if weights.shape[:-1] != (members, size) or biases.shape != (
                members,
                1,
                size := weights.shape[-1],
            ):
                raise ValueError
        arrays = (scales, kinds, gains, *(each for layer in layers for each in layer))
        is_whole = size == 1 and columns > 0 and width == len(VIEWS) * columns + 2
        if not (
            is_whole and all((np.abs(each) < 1e30).all() for each in arrays) and (scales[[0, 4]] > 0).all()
        ):
            raise ValueError
        unit, low, high, mean, spread = scales
        return cls(Encoder(unit, low, high, mean, spread, kinds), layers, gains)

    def dump(self) -> bytes:
        *scales, kinds = vars(self.encode).values()
        facts = {"scales": scales, "kinds": kinds, "layers": self.layers, "gains": self.input_gains}
        return orjson.dumps(facts, option=orjson.OPT_SERIALIZE_NUMPY)

    def _sums(self, encoded: np.ndarray) -> list[np.ndarray]:
        """What each layer gives before its activation, by member, store and output."""
        sums: list[np.ndarray] = []
        with threads.serial_blas():
            for weights, biases in self.layers:
                sums.append((_silu(sums[-1]) if sums else encoded) @ weights + biases)
        return sums

    def _corrections(self, inputs: np.ndarray, present: np.ndarray) -> np.ndarray:
        """In log time, by candidate and view."""
        corrections = np.zeros(present.shape)
        corrections[present] = self._sums(self.encode(inputs, present))[-1].mean(axis=0)[:, 0]
        return corrections.clip(-_LARGEST_CORRECTION, _LARGEST_CORRECTION)

    def score(self, inputs: np.ndarray) -> np.ndarray:
        if len(inputs) > _BLOCK:
            return np.concatenate(
                [self.score(inputs[at : at + _BLOCK]) for at in range(0, len(inputs), _BLOCK)]
            )
        shares = time_shares(inputs)
        growth = (shares * np.expm1(self._corrections(inputs, shares > 0))).sum(axis=1)
        # The last digits depend on the other candidates in the batch, and equal programs must tie.
        return -np.log1p(growth).astype(np.float32)

    def _store_contributions(self, encoded: np.ndarray) -> np.ndarray:
        """Each input's share of what sets a store apart from the mean one, by DeepLIFT's rescale rule."""
        sums, usual = self._sums(encoded), self._sums(np.zeros((1, encoded.shape[1])))
        effects = np.ones(sums[-1].shape)
        with threads.serial_blas():
            for at in reversed(range(len(self.layers))):
                effects = effects @ self.layers[at][0].swapaxes(1, 2)
                if at:
                    own, mean = sums[at - 1], usual[at - 1]
                    effects *= _slope(_silu(own) - _silu(mean), own - mean, 0.5)
        return effects.mean(axis=0) * encoded

    def contributions(self, inputs: np.ndarray) -> np.ndarray:
        """What the mean store would get is put down to the estimate."""
        shares = time_shares(inputs)
        present = shares > 0
        corrections = self._corrections(inputs, present)
        growth = (shares * np.expm1(corrections)).sum(axis=1, keepdims=True)
        weights = (
            -shares * _slope(np.expm1(corrections), corrections, 1) * _slope(np.log1p(growth), growth, 1)
        )
        columns = len(self.encode.unit)
        parts = np.zeros((*present.shape, columns + len(self.encode.kinds)))
        parts[present] = self._store_contributions(self.encode(inputs, present)) * weights[present, None]
        of_features, of_kind = (
            parts[..., :columns].reshape(len(inputs), -1),
            parts[..., columns:].sum(axis=(1, 2)),
        )
        left = self.score(inputs) - parts.sum(axis=(1, 2))
        return np.column_stack([of_features, of_kind, left, np.zeros(len(inputs))])

    def gains(self) -> np.ndarray:
        return self.input_gains
