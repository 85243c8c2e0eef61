"""Quantizes networks, for `networks.py`.

    python benchmarks/models/quantize.py nets/resnet50.onnx nets/mobilenet.onnx nets/minilm.onnx -o int8

onnxruntime's own tools make each a QDQ model with int8 weights, a scale for each filter, and activations that are
calibrated on random inputs.
"""

from pathlib import Path

import click

from tircost import frontends
from tircost.frontends.onnx.quantizing import write_int8

_SAMPLES = 4


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path))
@click.option("--activations", type=click.Choice(["QUInt8", "QInt8"]), default="QUInt8", show_default=True)
def main(models: tuple[Path, ...], output: Path, activations: str) -> None:
    output.mkdir(parents=True, exist_ok=True)
    for path in models:
        network = frontends.load(path, {}, {})
        samples = [network.sample_inputs({}, seed) for seed in range(_SAMPLES)]
        write_int8(path, output / f"{path.stem}-qdq.onnx", samples, activations)


if __name__ == "__main__":
    main()
