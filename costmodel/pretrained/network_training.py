"""Fits a `StoreNetwork` with torch. Using one needs only numpy."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from _tircost_base.progress import progress
from costmodel.data.examples import Examples
from costmodel.data.inputs import needed_columns
from costmodel.learning import objective, store_network
from costmodel.learning.store_network import Encoder, StoreNetwork
from costmodel.learning.time_model import CALL_NS
from featurize.features import CPU_DETAIL_COLUMNS


@dataclass(frozen=True)
class Settings:
    members: int = 5  # Each leaves out its own share of the workloads.
    widths: tuple[int, ...] = (160, 80)
    epochs: int = 30
    batch: int = 48  # Groups.
    rate: float = 0.05
    decay: float = 0.05
    noise: float = 0.1  # Added to the inputs, alike for a group's candidates.
    level: float = 0.15  # The weight of the error in seconds, beside that of the error within a group.
    # The shares of groups that are shown as of an unknown CPU, and without the columns that older files lack.
    unknown_kind: float = 0.25
    older_file: float = 0.08


class Fitted(NamedTuple):
    predictor: StoreNetwork  # Its gains add up to 1.
    columns: np.ndarray  # The places of its inputs among the model's.
    held_out: np.ndarray  # Each example's score, by the member that did not see it.


_LINEAR_BEYOND, _LEVEL_LINEAR_BEYOND = 0.04, 0.1  # Errors in log time: within a group, and in seconds.
_OUTPUT_RATE, _WARM_UP, _MOMENTUM = 2e-3, 0.1, 0.9
_FURTHEST = 5.0  # In standard deviations.
_LEAST_SHARE = 0.004  # A store with less of a candidate's time teaches nothing.
_DECIMALS = 4
# The kind has inputs of its own. The others say how a program is written, and change as it is lowered to the same code.
_UNREAD = {
    *("cpu_kind", "index_addsub", "index_mul", "max_unroll_step"),
    *("unrolled_loops", "unrolled_iterations", "auto_unrolled_iterations"),
}
_SAMPLE, _LARGE_SAMPLE = 2**12, 2**16


def _varying_features(examples: Examples, names: list[str]) -> list[str]:
    features = [each for each in needed_columns(names) if f"rest.{each}" in names and each not in _UNREAD]
    columns = np.array([[names.index(f"{view}.{each}") for each in features] for view in store_network.VIEWS])
    sample = np.concatenate(
        [block[:: len(examples) // _LARGE_SAMPLE + 1, columns] for _, block in examples.blocks()]
    )
    spreads = np.nanmax(sample, axis=(0, 1)) - np.nanmin(sample, axis=(0, 1))
    return [
        each
        for each, spread in zip(features, spreads, strict=True)
        if spread > 1e-3 or each == "estimated_ns"
    ]


def _encoder(inputs: np.ndarray) -> Encoder:
    stores = store_network.stores_of(inputs)[store_network.time_shares(inputs) > _LEAST_SHARE]
    stores = stores[:: len(stores) // _LARGE_SAMPLE + 1].astype(float)
    unit = np.ma.median(np.ma.masked_equal(np.abs(stores), 0), axis=0).filled(1.0) / 2
    values = np.arcsinh(stores / unit)
    mean, spread = values.mean(axis=0), values.std(axis=0).clip(0.05)
    low = np.maximum(values.min(axis=0), mean - _FURTHEST * spread)
    high = np.minimum(values.max(axis=0), mean + _FURTHEST * spread)
    return Encoder(unit, low, high, mean, spread, np.unique(inputs[:, -2]).astype(float))


class _Batches:
    """The timed examples as tensors, a few groups at a time."""

    def __init__(self, examples: Examples, inputs: np.ndarray, encode: Encoder, is_newer: np.ndarray) -> None:
        self.shares = store_network.time_shares(inputs).astype(np.float32)
        self.present = self.shares > _LEAST_SHARE
        self.encoded = torch.zeros((*self.present.shape, len(is_newer) + len(encode.kinds)))
        for rows in np.array_split(np.arange(len(inputs)), len(inputs) // _SAMPLE + 1):
            candidates, views = self.present[rows].nonzero()
            encoded = encode(inputs[rows], self.present[rows])
            self.encoded[rows[candidates], views] = torch.tensor(encoded, dtype=torch.float32)
        self.is_newer = torch.tensor(np.append(is_newer, np.zeros(len(encode.kinds), bool)))
        self.is_kind = torch.arange(len(self.is_newer)) >= len(is_newer)
        self.label = np.log(examples.seconds * 1e9 / (inputs[:, -1] + CALL_NS)).astype(np.float32)
        self.weight = objective.labels(examples.seconds, examples.groups)[1].astype(np.float32)

    def loss(self, net: Any, groups: list[np.ndarray], settings: Settings) -> Any:
        rows, count = np.concatenate(groups), len(groups)
        group = torch.tensor(np.repeat(np.arange(count), list(map(len, groups))))
        candidates, views = self.present[rows].nonzero()
        hidden = self.is_kind & (torch.rand(count, 1) < settings.unknown_kind)
        hidden |= self.is_newer & (torch.rand(count, 1) < settings.older_file)
        noise, owner = settings.noise * torch.randn(hidden.shape), group[candidates]
        stores = torch.addcmul(noise[owner], self.encoded[rows[candidates], views], (~hidden).float()[owner])
        growth = torch.tensor(self.shares[rows[candidates], views]) * torch.expm1(net(stores)[:, 0])
        factor = torch.ones(len(rows)).index_add(0, torch.tensor(candidates), growth)
        error, weight = factor.log() - torch.tensor(self.label[rows]), torch.tensor(self.weight[rows])
        sums = torch.zeros(count, 2).index_add(0, group, torch.stack([error * weight, weight], dim=1))
        within = (error - (sums[:, 0] / sums[:, 1])[group]).hypot(torch.tensor(_LINEAR_BEYOND))
        return weight @ (within + settings.level * error.hypot(torch.tensor(_LEVEL_LINEAR_BEYOND))) / count


def _orthogonal_step(matrix: Any, momentum: Any, rate: float, decay: float) -> None:
    """A step of Muon (Keller Jordan and others, 2024). torch's own is in bfloat16, which most CPUs only emulate."""
    momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
    left, _, right = torch.linalg.svd(matrix.grad.lerp(momentum, _MOMENTUM), full_matrices=False)
    matrix.data.mul_(1 - rate * decay).sub_(left @ right, alpha=rate)


def _member(batches: _Batches, groups: list[np.ndarray], settings: Settings, advance: Any) -> list[Any]:
    """Its linear layers."""
    sizes = [len(batches.is_kind), *settings.widths, 1]
    *hidden, last = layers = [torch.nn.Linear(*each) for each in pairwise(sizes)]
    net = torch.nn.Sequential(*(step for each in hidden for step in (each, torch.nn.SiLU())), last)
    last.weight.data *= 0.1
    matrices, steps = [each.weight for each in hidden], -(-len(groups) // settings.batch)
    momenta = list(map(torch.zeros_like, matrices))
    adam = torch.optim.Adam([last.weight, *(each.bias for each in layers)], _OUTPUT_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        adam, _OUTPUT_RATE, settings.epochs * steps + 1, pct_start=_WARM_UP
    )
    for _ in range(settings.epochs):
        for chosen in torch.randperm(len(groups)).tensor_split(steps):
            net.zero_grad()
            batches.loss(net, [groups[at] for at in chosen.tolist()], settings).backward()
            rate = settings.rate * schedule.get_last_lr()[0] / _OUTPUT_RATE
            for matrix, momentum in zip(matrices, momenta, strict=True):
                _orthogonal_step(matrix, momentum, rate, settings.decay)
            adam.step()
            schedule.step()
        advance(1)
    return layers


def _network(encode: Encoder, members: list[list[Any]], width: int) -> StoreNetwork:
    def stacked(tensors: list[Any]) -> np.ndarray:
        return np.ascontiguousarray(torch.stack(tensors).detach().double().numpy().round(_DECIMALS))

    layers = [
        (stacked([each.weight.T for each in layer]), stacked([each.bias[None] for each in layer]))
        for layer in zip(*members, strict=True)
    ]
    return StoreNetwork(encode, layers, np.zeros(width))


def _input_shares(network: StoreNetwork, inputs: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each input's share of how the scores differ within a sample of the groups."""
    rows = np.flatnonzero(groups % (len(groups) // _SAMPLE + 1) == 0)
    contributions = network.contributions(inputs[rows])[:, :-1].T
    spreads = [objective.centred(each, np.ones(len(rows)), groups[rows]).var() for each in contributions]
    return np.array(spreads) / (sum(spreads) or 1)


def fit(
    examples: Examples, names: list[str], seed: int, settings: Settings, show_progress: bool = False
) -> Fitted:
    features = _varying_features(examples, names)
    wanted = store_network.input_names(features)
    columns = np.array([names.index(name) for name in wanted])
    inputs = np.concatenate([block[:, columns] for _, block in examples.blocks()])
    encode, groups = _encoder(inputs), np.unique(examples.groups, return_inverse=True)[1]
    batches = _Batches(
        examples, inputs, encode, np.isin(needed_columns(wanted[: len(features)]), CPU_DETAIL_COLUMNS)
    )
    workloads = np.unique(examples.workloads, return_inverse=True)[1]
    folds = np.random.default_rng(seed).permutation(workloads.max() + 1)[workloads] % settings.members

    members, held_out = [], np.zeros(len(examples))
    torch.manual_seed(seed)
    torch.set_num_threads(1)  # So that every machine adds in the same order.
    with progress("Training the network", settings.members * settings.epochs, show_progress) as advance:
        for fold in range(settings.members):
            rows = np.flatnonzero(examples.timed & (folds != fold))
            rows = rows[np.argsort(groups[rows], kind="stable")]
            taught = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
            members.append(_member(batches, taught, settings, advance))
            held_out[folds == fold] = _network(encode, members[-1:], len(wanted)).score(inputs[folds == fold])
    network = _network(encode, members, len(wanted))
    return Fitted(replace(network, input_gains=_input_shares(network, inputs, groups)), columns, held_out)
