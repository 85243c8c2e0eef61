"""Random kernels, cards and choices for our CUDA rules, each run on the CPU. It needs TIRCOST_CONFORMANCE=1."""

import os
from random import Random

import pytest

from tests.space.emulated import assert_right, attention, random_candidates
from tircost import kernels, targets
from tircost.space.space import Space
from tircost.space.variants import forms

pytestmark = pytest.mark.skipif(os.environ.get("TIRCOST_CONFORMANCE") != "1", reason="it takes minutes")
EPILOGUES = ("", "bias", "bias+relu+half", "add+silu", "scale+leaky_relu", "gelu+half+mul")


def size(rng, most):
    """Half of them are whole vectors."""
    return rng.randrange(8, most, 8) if rng.random() < 0.5 else rng.randrange(2, most)


def contraction(rng):
    if rng.random() < 0.55:
        sizes = rng.choice((1, 1, 3)), size(rng, 280), size(rng, 280), 8 + size(rng, 600)
        return "batch_matmul:{}x{}x{}x{},layout={}".format(*sizes, rng.choice(("nn", "nt", "tn", "tt")))
    groups, window = rng.choice((1, 1, 2)), rng.choice((1, 3))
    sizes = (
        rng.choice((1, 2)),
        3 + size(rng, 14),
        3 + size(rng, 14),
        groups * (8 + size(rng, 40)),
        groups * size(rng, 60),
    )
    options = (
        f"kernel={window},stride={rng.choice((1, 2))},groups={groups},layout={rng.choice(('nhwc', 'nchw'))}"
    )
    return "conv2d:{}x{}x{}x{}x{},".format(*sizes) + options


def reduction(rng):
    rows, length = size(rng, 40), 64 + size(rng, rng.choice((100, 5000)))
    return rng.choice(
        [
            f"{rng.choice(('softmax', 'log_softmax', 'layer_norm', 'rms_norm'))}:{rows}x{length}",
            f"batch_matmul:{rng.choice((1, 3))}x1x{16 + size(rng, 200)}x{length},layout={rng.choice(('nn', 'nt'))}",
        ]
    )


@pytest.mark.parametrize("seed", range(90))
def test_a_random_kernel_is_right(seed):
    rng = Random(seed)
    card, dtype = rng.choice(
        [
            ("t4", "float16"),
            ("a100", "float16"),
            ("l4", "bfloat16"),
            ("h200", "bfloat16"),
            ("h100", "float16"),
        ]
    )
    spec, rule = (contraction(rng), "tensorcores") if seed % 3 else (reduction(rng), "reductions")
    if seed % 3 and seed >= 60:
        dtype, rule = "float32", "multiplyadds"
    if "matmul" not in spec and "conv" not in spec:
        dtype = "float32"  # The kernel's own sums would be in 16 bits, and so too rough to compare with.
    spec += f",dtype={dtype}" + "".join(f",then={each}" for each in [rng.choice(EPILOGUES)] if each)
    print(spec, card)
    target, kernel = targets.resolve(card), kernels.load(spec)
    space = Space(kernel, target)
    if rule == "multiplyadds" and not space.is_guided:
        pytest.skip("it is too narrow for a warp")
    assert [each.rule for each in space.sketches] == [rule]
    for schedule in random_candidates(space, 2, seed):
        _, launches = assert_right(kernel, schedule.mod, target)
        assert max(each["shared_bytes"] for each in launches) <= 1024 * {"t4": 64, "l4": 99, "a100": 163}.get(
            card, 227
        )


@pytest.mark.parametrize("seed", range(16))
def test_a_random_attention_is_right(seed):
    rng, target = Random(seed), targets.resolve("h100" if seed % 2 else "a100")
    sizes = rng.choice((1, 3)), 8 + size(rng, 150), 16 + size(rng, 200), rng.randrange(8, 129, 8)
    kernel = attention(*sizes, rng.choice(("float16", "bfloat16")), causal=rng.random() < 0.5)
    original, fused = forms(kernel, target)
    for form in (original, fused):
        assert_right(kernel, Space(form.mod, target).first()[0].mod, target)


def test_an_attention_with_two_fragments_of_queries_for_each_warp_is_right():
    target, kernel = targets.resolve("rtx3060"), attention(56, 150, 72, 16, causal=True)
    fused = forms(kernel, target)[-1]
    _, (launch,) = assert_right(kernel, Space(fused.mod, target).first()[0].mod, target)
    assert launch["grid"][0] == 56 * 2
