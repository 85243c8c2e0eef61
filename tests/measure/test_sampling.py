"""Checks of kernels that are too large to run whole."""

import numpy as np
import pytest
from tvm import te, topi

from tircost import kernels, targets
from tircost.measure import MeasureContext
from tircost.measure.checking import check
from tircost.measure.host_runs import PlainKernel
from tircost.space.space import Space
from tircost.verify import samples
from tircost.verify.reference import Reference, Request, rounding_of
from tircost.verify.slicing import CannotSlice, sliced
from tuning_logs.store.writer import as_module

HUGE = 1e11  # A kernel that is said to have so many operations is sliced.


def attention():
    q, k, v = (
        te.placeholder(shape, name=name)
        for name, shape in zip("qkv", [(40, 8), (8, 24), (24, 8)], strict=True)
    )
    mixed = topi.matmul(topi.nn.softmax(topi.matmul(q, k)), v)
    return as_module(te.create_prim_func([q, k, v, topi.nn.pad(topi.reshape(mixed, (20, 16)), [1, 0])]))


@pytest.mark.parametrize("make", [attention, lambda: kernels.load("sparse_dense:16x64x32,percent=50")])
def test_a_slice_gives_its_elements_exactly_and_keeps_to_its_budget(make, target):
    mod = make()
    inputs, rounding = MeasureContext(mod, target).input_sets[0], rounding_of(mod)
    [[whole]] = PlainKernel(mod, 0, rounding)([Request(inputs)])
    places = samples.scattered(whole.shape, 0)
    requests = [Request(inputs, [places], budget) for budget in (1, 1e9)]
    [few], [many] = PlainKernel(mod, HUGE, rounding)(requests)
    assert len(few.places) < len(many.places) == len(places)
    for sample in few, many:
        np.testing.assert_allclose(sample.values, whole.reshape(-1)[sample.places], rtol=1e-5, atol=1e-6)


def test_results_that_choose_what_is_read_are_not_sliced():
    x = te.placeholder((8, 8), name="x")
    with pytest.raises(CannotSlice):
        sliced(as_module(te.create_prim_func([x, topi.take(topi.exp(x), topi.argmax(x, 1), 0, mode="clip")])))


def test_a_sample_visits_every_row_and_column_and_starts_at_the_corners():
    rows, columns = np.unravel_index(samples.scattered((1000, 777), 0)[:1500], (1000, 777))
    assert (len(set(rows)), len(set(columns))) >= (998, 775)
    assert (list(rows[:2]), list(columns[:2])) == ([999, 0], [776, 0])


def test_one_element_outside_the_sample_is_found_if_it_looks_unwritten(target):
    mod = kernels.load("matmul:200x200x16")
    sets, rounding = MeasureContext(mod, target).input_sets[:1], rounding_of(mod)
    [[right]], plain = PlainKernel(mod, 0, rounding)([Request(sets[0])]), PlainKernel(mod, HUGE, rounding)
    reference = Reference(mod, target, sets, [2000], rounding)
    reference.prepare(plain)
    assert reference.difference([[right]], plain) is None and reference.is_sampled
    for place, value in (
        ((57, 31), sets[0].array(2)[57, 31]),
        ((58, 9), np.nan),
        ((3, 77), 0),
        ((199, 199), 0.5),
    ):
        wrong = right.copy()
        wrong[place] = value
        assert reference.difference([[wrong]], plain).startswith("1 of "), place


@pytest.mark.slow
def test_a_large_gpu_schedule_runs_here_for_a_sample_of_its_thread_blocks():
    a100, mod = targets.resolve("a100"), kernels.load("matmul:1024x1024x1536")
    schedule = Space(mod, a100).first()[0].schedule
    verdict = check(mod, schedule, a100)
    assert (verdict.matches, verdict.words) == (
        True,
        "matches the unscheduled kernel's, on a sample of its elements, "
        "with its threads emulated on this machine's CPU",
    )
