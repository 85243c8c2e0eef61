"""Writes the real networks that `networks.py` times, as ONNX files with fixed shapes.

    pip install torch transformers timm onnx      # in any environment; tircost is not needed
    python benchmarks/models/export.py FOLDER

The weights are downloaded from Hugging Face. MiniLM comes as ONNX already. FOLDER/others gets five more architectures,
and FOLDER/ranged gets some with open sizes, for `ranges.py`.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

_TOKENS = 64
_OPEN_AXES = {2: {1: "length"}, 4: {2: "height", 3: "width"}}  # By the rank of the input.


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def _export(module: torch.nn.Module, x: torch.Tensor, path: Path) -> None:
    open_axes = {"x": _OPEN_AXES[x.ndim]} if path.parent.name == "ranged" else None
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(
        module.eval(), (x,), path, opset_version=17, dynamo=False, dynamic_axes=open_axes, **names
    )


def _images(name: str) -> Callable[[Path], None]:
    return lambda path: _export(timm.create_model(name, pretrained=True), torch.rand(1, 3, 224, 224), path)


def _untrained(name: str, path: Path) -> None:
    """With random weights. Its batch norms get their statistics from random images, so that no layer fades out."""
    model = timm.create_model(name).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model(torch.rand(4, 3, 224, 224))
    _export(model, torch.rand(1, 3, 224, 224), path)


def _vit(path: Path) -> None:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")
    # Its table of positions is for larger images, and would be interpolated at each call.
    positions = model.embeddings.interpolate_pos_encoding(torch.zeros(1, 257, 384), 224, 224).detach()
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    _export(_FirstOutput(model), torch.rand(1, 3, 224, 224), path)


def _gpt2(path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    mask = torch.full((1, 1, _TOKENS, _TOKENS), torch.finfo().min).triu(1)  # Its own needs `diff`.
    _export(_FirstOutput(model, use_cache=False, attention_mask=mask), torch.arange(_TOKENS)[None], path)


def _whisper(path: Path) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager")
    _export(_FirstOutput(model.encoder), torch.rand(1, 80, 3000), path)


def _segformer(path: Path) -> None:
    model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=150))
    _export(_FirstOutput(model), torch.rand(1, 3, 256, 256), path)


def _t5(path: Path) -> None:
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    _export(_FirstOutput(model), torch.arange(_TOKENS)[None], path)


def _wav2vec2(path: Path) -> None:
    model = transformers.Wav2Vec2ForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", attn_implementation="eager"
    )
    _export(_FirstOutput(model), torch.rand(1, 16000), path)


def _minilm(file: str) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
        for value in (*model.graph.input, *model.graph.output):
            batch, tokens, *_ = value.type.tensor_type.shape.dim
            batch.dim_value, tokens.dim_value = 1, _TOKENS
        onnx.save(model, path)

    return write


NETWORKS = {
    "minilm": _minilm("model.onnx"),
    "minilm-int8": _minilm("model_quantized.onnx"),
    "resnet18": _images("resnet18.a1_in1k"),
    "resnet50": _images("resnet50.a1_in1k"),
    "mobilenet": partial(_untrained, "mobilenetv2_100"),
    "vit": _vit,
    "distilgpt2": _gpt2,
    "whisper-encoder": _whisper,
    "others/densenet121": partial(_untrained, "densenet121"),
    "others/swin-tiny": partial(_untrained, "swin_tiny_patch4_window7_224"),
    "others/segformer-b0": _segformer,
    "others/t5-encoder": _t5,
    "others/wav2vec2": _wav2vec2,
    "ranged/minilm": lambda path: shutil.copy(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path
    ),
    "ranged/resnet18": _images("resnet18.a1_in1k"),
    "ranged/mobilenet": partial(_untrained, "mobilenetv2_100"),
    "ranged/segformer-b0": _segformer,
    "ranged/wav2vec2": _wav2vec2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, write in NETWORKS.items():
        if not (path := folder / f"{name}.onnx").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)


if __name__ == "__main__":
    main()
