"""Built-ins that sum products: matmuls, einsums and convolutions."""

from math import prod
from typing import Any

from tvm import te, topi
from tvm.target import Target

from tircost.kernels.graph import Graph, choose
from tircost.kernels.spec import KernelError

__all__ = [
    "attention_scores",
    "attention_values",
    "batch_matmul",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "dense",
    "depthwise",
    "einsum",
    "matmul",
]


def _contract(graph: Graph, equation: str, extents: dict[str, int], name: str) -> te.Tensor:
    left, _, output = equation.partition("->")
    terms = left.split(".")
    operands = [graph.input(chr(65 + at), *map(extents.__getitem__, term)) for at, term in enumerate(terms)]
    summed = {axis: te.reduce_axis((0, size), axis) for axis, size in extents.items() if axis not in output}

    def element(*indices: Any) -> Any:
        index = dict(zip(output, indices, strict=True)) | summed
        first, *rest = (x(*map(index.get, term)) for x, term in zip(operands, terms, strict=True))
        if not summed:
            return prod(rest, start=first)
        wide = graph.accumulator
        return te.sum(prod((x.astype(wide) for x in rest), start=first.astype(wide)), list(summed.values()))

    return te.compute([extents[axis] for axis in output], element, name, varargs_names=list(output))


def einsum(graph: Graph, *sizes: int, eq: str = "ik.kj->ij") -> te.Tensor:
    """One size a letter, in order of first appearance. A dot separates the operands."""
    left, arrow, output = eq.partition("->")
    letters = list(dict.fromkeys(left.replace(".", "")))
    if not (arrow and "".join(letters).isalpha() and len(set(output) & set(letters)) == len(output)):
        raise KernelError("write eq as in ik.kj->ij, with each output letter once and in some operand.")
    if len(letters) != len(sizes):
        raise KernelError(f"give one size for each of {', '.join(letters)}.")
    return _contract(graph, eq, dict(zip(letters, sizes, strict=True)), "einsum")


def _operands(layout: str) -> tuple[str, str]:
    a, b = list(choose("layout", layout, "nn", "nt", "tn", "tt"))
    return "ik" if a == "n" else "ki", "kj" if b == "n" else "jk"


def matmul(graph: Graph, m: int, n: int, k: int, *, layout: str = "nn") -> te.Tensor:
    """An M x K by a K x N matrix. A `t` in the layout stores that operand transposed."""
    a, b = _operands(layout)
    return _contract(graph, f"{a}.{b}->ij", {"i": m, "j": n, "k": k}, "C")


def batch_matmul(graph: Graph, batch: int, m: int, n: int, k: int, *, layout: str = "nn") -> te.Tensor:
    """A matmul for each item of a batch."""
    a, b = _operands(layout)
    return _contract(graph, f"b{a}.b{b}->bij", {"b": batch, "i": m, "j": n, "k": k}, "C")


def dense(graph: Graph, m: int, n: int, k: int) -> te.Tensor:
    """topi's dense, whose N x K weight the schedule may lay out anew."""
    return topi.nn.dense(graph.input("X", m, k), graph.input("W", n, k), out_dtype=graph.accumulator)


def attention_scores(graph: Graph, heads: int, queries: int, keys: int, depth: int) -> te.Tensor:
    """Queries times keys, both stored token first."""
    return _contract(graph, "qhd.khd->hqk", {"h": heads, "q": queries, "k": keys, "d": depth}, "scores")


def attention_values(graph: Graph, heads: int, queries: int, keys: int, depth: int) -> te.Tensor:
    """Attention weights times values, with the result stored token first."""
    return _contract(graph, "hqk.khd->qhd", {"h": heads, "q": queries, "k": keys, "d": depth}, "values")


def image(graph: Graph, layout: str, batch: int, space: tuple[int, ...], channels: int) -> te.Tensor:
    """An input with its channels first (as in nchw) or last (nhwc)."""
    axes = "dhw"[-len(space) :]
    if choose("layout", layout, f"n{axes}c", f"nc{axes}").endswith("c"):
        return graph.input("X", batch, *space, channels)
    graph.channel_axis = 1
    return graph.input("X", batch, channels, *space)


def padding(space: tuple[int, ...], window: int, pad: int) -> int:
    """The padding of each side. The default, -1, keeps the size at stride 1."""
    pad = (window - 1) // 2 if pad < 0 else pad
    if any(isinstance(size, int) and size + 2 * pad < window for size in space):
        raise KernelError("the window is larger than the padded input.")
    return pad


def _conv(
    graph: Graph,
    sizes: tuple[int, ...],
    kernel: int,
    stride: int,
    pad: int,
    dilation: int,
    groups: int,
    layout: str,
) -> te.Tensor:
    batch, space, (channels, filters) = sizes[0], sizes[1:-2], sizes[-2:]
    if channels % groups or filters % groups:
        raise KernelError("groups must divide both channel counts.")
    x, window, axes = (
        image(graph, layout, batch, space, channels),
        [kernel] * len(space),
        "DHW"[-len(space) :],
    )
    if layout.endswith("c"):
        w, weight_layout = graph.input("W", *window, channels // groups, filters), axes + "IO"
    else:
        w, weight_layout = graph.input("W", filters, channels // groups, *window), "OI" + axes
    pad = padding(space, (kernel - 1) * dilation + 1, pad)
    return topi.nn.conv(x, w, stride, pad, dilation, groups, layout.upper(), weight_layout, graph.accumulator)


# fmt: off
def conv1d(
    graph: Graph, batch: int, width: int, channels: int, filters: int, *,
    kernel: int = 3, stride: int = 1, pad: int = -1, dilation: int = 1, groups: int = 1, layout: str = "nwc",
) -> te.Tensor:
    """Layout nwc or ncw."""
    return _conv(graph, (batch, width, channels, filters), kernel, stride, pad, dilation, groups, layout)


def conv2d(
    graph: Graph, batch: int, height: int, width: int, channels: int, filters: int, *,
    kernel: int = 3, stride: int = 1, pad: int = -1, dilation: int = 1, groups: int = 1, layout: str = "nhwc",
) -> te.Tensor:
    """Layout nhwc, nchw, or channel blocks such as nchw8c."""
    block = layout.removeprefix("nchw").removesuffix("c")
    if not block.isdecimal():
        sizes = (batch, height, width, channels, filters)
        return _conv(graph, sizes, kernel, stride, pad, dilation, groups, layout)
    lanes = int(block)
    if not lanes or channels % lanes or filters % lanes or groups > 1:
        raise KernelError("the layout's block must divide both channel counts, with no groups.")
    x = graph.input("X", batch, channels // lanes, height, width, lanes)
    w = graph.input("W", filters // lanes, channels // lanes, kernel, kernel, lanes, lanes)
    pad, name = padding((height, width), (kernel - 1) * dilation + 1, pad), f"NCHW{lanes}c"
    with Target("llvm"):  # topi asks for a target here, and makes no use of it.
        return topi.nn.conv2d_NCHWc(x, w, stride, pad, dilation, name, name, graph.accumulator)


def conv3d(
    graph: Graph, batch: int, depth: int, height: int, width: int, channels: int, filters: int, *,
    kernel: int = 3, stride: int = 1, pad: int = -1, dilation: int = 1, groups: int = 1,
    layout: str = "ndhwc",
) -> te.Tensor:
    """Layout ndhwc or ncdhw."""
    sizes = (batch, depth, height, width, channels, filters)
    return _conv(graph, sizes, kernel, stride, pad, dilation, groups, layout)


def depthwise(
    graph: Graph, batch: int, height: int, width: int, channels: int, *,
    kernel: int = 3, stride: int = 1, pad: int = -1, layout: str = "nhwc",
) -> te.Tensor:
    """A 2-D convolution of each channel alone. Layout nhwc or nchw."""
    x, pad = image(graph, layout, batch, (height, width), channels), padding((height, width), kernel, pad)
    if layout == "nhwc":
        w = graph.input("W", kernel, kernel, channels, 1)
        return topi.nn.depthwise_conv2d_nhwc(x, w, stride, pad, 1, out_dtype=graph.accumulator)
    w = graph.input("W", channels, 1, kernel, kernel)
    return topi.nn.depthwise_conv2d_nchw(x, w, stride, pad, 1, out_dtype=graph.accumulator)


def conv2d_transpose(
    graph: Graph, batch: int, height: int, width: int, channels: int, filters: int, *,
    kernel: int = 4, stride: int = 2, pad: int = -1,
) -> te.Tensor:
    """Layout nchw."""
    x = image(graph, "nchw", batch, (height, width), channels)
    w = graph.input("W", channels, filters, kernel, kernel)
    pad = (kernel - 1) // 2 if pad < 0 else pad
    if pad >= kernel or (min(height, width) - 1) * stride + kernel <= 2 * pad:
        raise KernelError("pad must be less than kernel, and leave some output.")
    return topi.nn.conv2d_transpose_nchw(x, w, (stride, stride), pad, graph.accumulator, (0, 0))
# fmt: on
