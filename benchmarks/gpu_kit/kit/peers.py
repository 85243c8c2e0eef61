"""torch's counterparts of the kernels, and the networks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

Call = Callable[[], torch.Tensor]


class Peer(NamedTuple):
    library: str
    bind: Callable[..., Call]  # To the kernel's inputs. What it does before the call is not timed.


def _product(options: dict[str, str], a: torch.Tensor, b: torch.Tensor) -> Call:
    first, second = options.get("layout", "nn")
    return partial(torch.matmul, a.mT if first == "t" else a, b.mT if second == "t" else b)


def _convolution(options: dict[str, str], x: torch.Tensor, weight: torch.Tensor) -> Call:
    sizes = {"stride": int(options.get("stride", 1)), "padding": int(options.get("kernel", 3)) // 2}
    if options.get("layout") == "nchw":
        return partial(functional.conv2d, x, weight, **sizes)
    x, weight = (
        x.permute(0, 3, 1, 2),
        weight.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last),
    )
    return lambda: functional.conv2d(x, weight, **sizes).permute(0, 2, 3, 1)


def _attention(_: dict[str, str], *operands: torch.Tensor) -> Call:
    batches = [each[None] for each in operands]  # torch's fused kernels take only four axes.
    return lambda: functional.scaled_dot_product_attention(*batches)[0]


_PEERS = {
    "matmul": Peer("cuBLAS", _product),
    "batch_matmul": Peer("cuBLAS", _product),
    "conv2d": Peer("cuDNN", _convolution),
    "attention": Peer("torch's attention", _attention),
    "softmax": Peer("torch", lambda _, x: partial(torch.softmax, x, -1)),
    "layer_norm": Peer("torch", lambda _, x, *terms: partial(functional.layer_norm, x, x.shape[-1:], *terms)),
}


def peer_of(spec: str) -> Peer:
    """For a built-in kernel with no `then` but `half`, or for `attention:HEADSxTOKENSxDEPTH`."""
    family, _, rest = spec.partition(":")
    options = dict(each.split("=") for each in rest.split(",")[1:])
    return _PEERS[family]._replace(bind=partial(_PEERS[family].bind, options))


def without_tf32() -> None:
    """float32 then means for torch what it means for us."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


class _EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first_norm = heads, nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normal, split = self.first_norm(x), (*x.shape[:2], self.heads, -1)
        parts = (each(normal).reshape(split).transpose(1, 2) for each in (self.query, self.key, self.value))
        x = x + self.output(functional.scaled_dot_product_attention(*parts).transpose(1, 2).reshape(x.shape))
        return x + self.feed_forward(x)


def _classifier() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10), nn.Softmax(-1))


# The module, the shape of its input, and its type.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], torch.dtype]] = {
    "encoder": (
        lambda: nn.Sequential(_EncoderLayer(256, 4), _EncoderLayer(256, 4)),
        (8, 256, 256),
        torch.float16,
    ),
    "classifier": (_classifier, (8, 3, 64, 64), torch.float32),
    "perceptron": (lambda: nn.Sequential(nn.Linear(24, 16), nn.Tanh()), (4, 24), torch.float32),
}


def network(name: str) -> tuple[nn.Module, torch.Tensor]:
    """It and its input. numpy draws the weights, so that they do not depend on torch's release."""
    build, shape, dtype = NETWORKS[name]
    module, rng = build().eval().requires_grad_(False), np.random.default_rng(0)
    for parameter in module.parameters():
        scale = 2 * (parameter.shape[0] / parameter.numel()) ** 0.5 if parameter.ndim > 1 else 0.5
        parameter.copy_(torch.from_numpy((2 * rng.random(tuple(parameter.shape)) - 1) * scale))
    return module.to(dtype), torch.from_numpy(2 * rng.random(shape) - 1).to(dtype)
