"""Values that TVM's own conversions, or its simplifier, get wrong. All of them share one scheduled library."""

import numpy as np
import pytest

import tircost

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.conformance import onnx_models  # noqa: E402

NAN, INF = np.nan, np.inf
X = np.array([NAN, INF, -INF, 0, -2, 1e-6, -40, 21], "float32")
ROWS = np.array([[-INF] * 4, [1, NAN, 5, 2], [3, 7, 7, -1]], "float32")
FAR = (np.random.default_rng(0).normal(size=(1, 2, 4096)) + 30000).astype("float32")
CENTRED = FAR.astype("float64") - FAR.astype("float64").mean(-1, keepdims=True)
BYTES = np.array([0, 100, 156, 200], "uint8")
# Each has its nodes, which make y from x, the value of x, and the right y.
CASES = {
    "relu": ("y = Relu(x)", X, [NAN, INF, 0, 0, 0, 1e-6, 0, 21]),
    "clip": ("y = Clip(x, zero, six)", X, [NAN, 6, 0, 0, 0, 1e-6, 0, 6]),
    "max": ("n = Neg(x) y = Max(x, n)", X, np.abs(X)),
    "elu": ("y = Elu(x)", X, np.where(X > 0, X, np.expm1(X))),
    "softplus": ("y = Softplus(x)", X, [NAN, INF, 0, np.log(2), 0.126928, 0.6931477, 4.248354e-18, 21]),
    "tanh": ("y = Tanh(x)", X, np.tanh(X)),
    "atanh": ("y = Atanh(x)", X[5:6], [1e-6]),
    "times zero": ("y = Mul(x, zero)", X, [NAN, NAN, NAN, 0, 0, 0, 0, 0]),
    "less itself": ("y = Sub(x, x)", X, [NAN, NAN, NAN, 0, 0, 0, 0, 0]),
    "rounded by a sum": ("a = Add(x, large) y = Sub(a, large)", X, [NAN, INF, -INF, 0, 0, 0, -40, 24]),
    "not less": ("a = Less(x, zero) y = Not(a)", X, [1, 1, 0, 1, 0, 1, 0, 1]),
    "equal to itself": ("y = Equal(x, x)", X, [0, 1, 1, 1, 1, 1, 1, 1]),
    "truth": ("y = Cast<to = 9>(x)", X, [1, 1, 1, 0, 1, 1, 1, 1]),
    "positive infinity": ("y = IsInf<detect_negative = 0>(x)", X, [0, 1, 0, 0, 0, 0, 0, 0]),
    "largest": ("y = ReduceMax<keepdims = 0>(x, last)", ROWS, [-INF, NAN, 7]),
    "its place": ("y = ArgMax<axis = 1, keepdims = 0>(x)", ROWS, [0, 1, 1]),
    "pool": (
        "y = MaxPool<kernel_shape = [3], strides = [3], pads = [1, 1]>(x)",
        ROWS[None],
        [[[-INF, -INF], [NAN, 5], [7, 7]]],
    ),
    "a mask stays finite": ("y = Pad(x, ends, lowest)", X[3:4], [np.finfo("float32").min, 0]),
    "far mean": ("y = InstanceNormalization(x, ones, zeros)", FAR, CENTRED / CENTRED.std(-1, keepdims=True)),
    "a byte wraps": ("a = Add(x, hundred) y = Less(a, hundred)", BYTES, [0, 0, 1, 1]),
    "a cast wraps": ("a = Cast<to = 3>(x) y = Less(a, nothing)", BYTES, [0, 0, 1, 1]),
    "quotient": ("y = Div(x, three)", np.array([-7, 7]), [-2, 2]),
    "remainder": ("y = Mod(x, three)", np.array([-7, 7]), [2, 1]),
    "half sum": ("y = ReduceSum<keepdims = 0>(x)", np.ones(5000, "float16"), 5000),
    "fractional scale": ("y = Resize(x, , half_more)", np.arange(5, dtype="float32"), [0, 0, 1, 2, 2, 3, 4]),
    "a long chain": (
        "a0 = Neg(x) "
        + " ".join(f"m{n} = Max(a{n}, x) a{n + 1} = Sub(m{n}, six)" for n in range(30))
        + " y = Relu(a30)",
        X[3:],
        [0, 0, 0, 0, 15],
    ),
    "nested tests": (
        "a0 = Neg(x) "
        + " ".join(f"t{n} = Less(a{n}, x) a{n + 1} = Where(t{n}, six, zero)" for n in range(7))
        + " y = Relu(a7)",
        np.array([-1, 3, 7, NAN], "float32"),
        [0, 6, 6, 0],
    ),
    "branch": (
        """t = ReduceSum<keepdims = 0>(x) c = Greater(t, zero) y = If(c) <
            then_branch = a () => (float[2] p) { p = Neg(x) }, else_branch = b () => (float[2] q) { q = Relu(x) } >""",
        np.array([3, -1], "float32"),
        [-3, 1],
    ),
}
CONSTANTS = """float zero = {0}, float six = {6}, float large = {1e8}, float lowest = {-3.4028235e38},
    float[2] ones = {1, 1}, float[2] zeros = {0, 0}, float[1] half_more = {1.5}, int64[1] last = {-1},
    int64[2] ends = {1, 0}, int64 three = {3}, uint8 hundred = {100}, int8 nothing = {0}"""


def model_of(nodes, x):
    text = f'<ir_version: 10, opset_import: ["": 19]> g (float x) => (float y) <{CONSTANTS}> {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", code, x.shape))
    model.graph.output[0].ClearField("type")
    return model


@pytest.fixture(scope="module")
def outputs():
    """A branch keeps its neighbours from being fused, so it has a library of its own."""
    found = {}
    for names in ([name for name in CASES if name != "branch"], ["branch"]):
        model = onnx_models.joined([model_of(*CASES[name][:2]) for name in names])
        given = {f"c{at}_x": CASES[name][1] for at, name in enumerate(names)}
        found |= zip(names, onnx_models.compiled(model, scheduled=True)(given).values(), strict=True)
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_value_is_the_standard_s(outputs, name):
    atol = 1e-4 if name == "far mean" else 0
    np.testing.assert_allclose(outputs[name].astype("float64"), CASES[name][2], rtol=1e-5, atol=atol)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Odd(x) b = Multinomial(a) y = Odd(b)", "not supported: Multinomial, Odd"),
        (
            "a = Odd(x) b = Gather(x, three) c = Gather(x, three) d = Tile(x, x, x) y = Sum(a, b, c, d)",
            "not supported: Odd; the Gather node and 1 more cannot be .*; the Tile node cannot be [^;]*$",
        ),
        (
            """y = Loop(, , x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] e) {
                e = Add(a, a) m = ReduceMax<keepdims = 0>(e) d = Less(m, m) }>""",
            "more than the 1024 steps",
        ),
        ("y = Relu<slope = 1.0>(x)", "the Relu node cannot be compiled.*slope"),
        ("y = Gather(x, three)", "the index 3 is outside an axis of 2"),
        ("t = Cast<to = 9>(six) y = Dropout(x, six, t)", "training mode"),
    ],
)
def test_a_refusal_names_its_cause(nodes, message):
    with pytest.raises(tircost.TircostError, match=message):
        onnx_models.compiled(model_of(nodes, X[:2]), scheduled=False)
