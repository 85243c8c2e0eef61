import numpy as np
import pytest
import scipy.special
import tvm
from tvm import te, tirx, topi

from tircost import kernels, targets
from tircost.ir.walk import nodes
from tircost.space.rules.cpu import Cpu
from tircost.space.variants import forms
from tuning_logs.store.writer import as_module

CHUNK = 2**18
SPECIAL = np.array([0, np.inf, np.nan, 1, 1e-45, 1.1754944e-38, 3.4028235e38, 88.72283, 88.72284], "float32")
SMALLEST_NORMAL = np.finfo("float32").smallest_normal
TRUTH = {
    "exp": (tirx.exp, np.exp),
    "log": (tirx.log, np.log),
    "log1p": (tirx.log1p, np.log1p),
    "tanh": (tirx.tanh, np.tanh),
    "sigmoid": (tirx.sigmoid, scipy.special.expit),
    "erf": (tirx.erf, scipy.special.erf),
    "sin": (tirx.sin, np.sin),
    "cos": (tirx.cos, np.cos),
    **{
        f"power {n}": (
            lambda x, n=n: tirx.pow(x, tirx.const(n, "float32")),
            lambda x, n=n: x ** np.full_like(x, n),
        )
        for n in (-1, 0.5, 3, 4)
    },
}


def mapped(function, size=CHUNK):
    x = te.placeholder((size,), name="x")
    return as_module(te.create_prim_func([x, te.compute((size,), lambda i: function(x[i]), name="y")]))


def vectorized(function, target):
    _, form = forms(mapped(function), target)
    schedule = tvm.s_tir.Schedule(form.mod)
    schedule.vectorize(schedule.split(schedule.get_loops("y")[0], [None, 16])[1])
    return tvm.tirx.build(schedule.mod, target)


def run(built, x):
    y = tvm.runtime.empty(x.shape, "float32")
    built(tvm.runtime.tensor(x), y)
    return y.numpy()


def errors_in_ulp(found, exact):
    """NaN, infinities and signs have to be just right."""
    rounded = exact.astype("float32")
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    return np.where(finite, np.abs(found - exact) / np.spacing(np.abs(rounded)), 0)


@pytest.mark.parametrize("name", TRUTH)
def test_a_function_is_within_5_ulp_over_all_of_float32(name):
    function, truth = TRUTH[name]
    built = vectorized(function, targets.resolve("native", 1))
    libm = ("expf", "logf", "log1pf", "erff", "powf", "tanhf", "sinf", "cosf")
    assert not any(call in built.inspect_source("asm") for call in libm)
    spread = (np.arange(CHUNK, dtype="uint32") * np.uint32(16385)).view("float32").copy()
    spread[: 2 * SPECIAL.size] = [*SPECIAL, *-SPECIAL]
    for x in (spread, *(np.linspace(-end, end, CHUNK, dtype="float32") for end in (6, 106))):
        with np.errstate(all="ignore"):
            found, exact = run(built, x), truth(x.astype("float64"))
            errors = errors_in_ulp(found, exact)
        if name == "sigmoid":  # 1 / (1 + exp(-x)) is zero for the smallest results in libm's arithmetic too.
            errors[(exact < SMALLEST_NORMAL) & (found == 0)] = 0
        assert errors.max() <= 5


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_wave_keeps_its_digits_next_to_its_zeros_and_never_passes_1(name):
    function, truth = TRUTH[name]
    x = (np.arange(CHUNK) * np.pi / 2).astype("float32")
    x[-1] = 16367173 * 2.0**72  # No float32 is nearer to a multiple of pi / 2.
    found = run(vectorized(function, targets.resolve("native", 1)), x)
    assert errors_in_ulp(found, truth(x.astype("float64"))).max() <= 5 and np.abs(found).max() == 1


def test_a_softmax_keeps_normal_results_and_multiplies_by_a_reciprocal():
    mod = forms(kernels.load("softmax:4x512"), targets.resolve())[-1].mod
    assert [str(each.a) for each in nodes(mod["main"].body, tirx.Div)] == ["T.float32(1.0)"]
    x = np.tile(np.linspace(-110, 0, 512, dtype="float32"), (4, 1))
    x[1, :-1], x[2, 7], x[3] = -np.inf, np.nan, -np.inf
    with np.errstate(all="ignore"):
        found = run(tvm.tirx.build(mod, targets.resolve()), x)
        exact = scipy.special.softmax(x.astype("float64"), 1)
        assert errors_in_ulp(found, exact)[~(exact < SMALLEST_NORMAL)].max() <= 8
    assert (found[1, -1], found[1, :-1].any()) == (1, False)


def by_row_sums(values):
    return values / topi.sum(values, 1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: topi.exp(x) / 7,
        lambda x: topi.exp(x) / topi.sqrt(topi.sum(x, 1, keepdims=True)),
        lambda x: by_row_sums(topi.exp(x)),
        lambda x: by_row_sums(topi.exp(x - topi.max(x, 0, keepdims=True))),
        lambda x: by_row_sums(topi.exp(x - topi.min(x, 1, keepdims=True))),
    ],
    ids=["a constant", "a root", "no shift", "the column's maximum", "the row's minimum"],
)
def test_any_other_division_stays_exact(function):
    x = te.placeholder((8, 8), name="x")
    mod = forms(as_module(te.create_prim_func([x, function(x)])), targets.resolve())[1].mod
    (quotient,) = nodes(mod["main"].body, tirx.Div)
    assert isinstance(quotient.a, tvm.ir.TensorLoad)


@pytest.mark.parametrize(
    ("spec", "target", "exact_math"),
    [
        ("softmax:4x32", "native", True),
        ("softmax:4x32", "nvidia/nvidia-h100", False),
        ("softmax:4x32", {"kind": "llvm", "fast-math": True}, False),
        ("softmax:4x32,dtype=float64", "native", False),
        ("matmul:8x8x8,then=relu", "native", False),
    ],
)
def test_other_kernels_have_no_variant(spec, target, exact_math):
    assert [each.variant for each in forms(kernels.load(spec), targets.resolve(target), exact_math)] == [None]


@pytest.mark.parametrize("name", ["log1p", "tanh", "power 3"])
def test_the_rule_still_tiles_a_product_that_two_functions_follow(name, target):
    """TVM's analyzer failed on a `Let` that named another's variable, and the kernel got no schedule."""
    x, w, k = te.placeholder((12, 8)), te.placeholder((8, 32)), te.reduce_axis((0, 8))
    product = te.compute((12, 32), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))
    y = te.compute((12, 32), lambda i, j: TRUTH[name][0](tirx.exp(product[i, j])))
    kernel = as_module(te.create_prim_func([x, w, y]).with_attr("layout_free_buffers", [1]))
    (plan,) = Cpu().sketches(forms(kernel, target)[-1].mod, target)
    assert plan.enough
