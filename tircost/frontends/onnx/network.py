"""An ONNX file with its input shapes settled, and onnxruntime as its reference."""

import copy
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from _tircost_base.errors import TircostError
from _tircost_base.files import scratch_folder
from tircost.frontends.input_shapes import UNNAMED, resolve_shapes
from tircost.frontends.network import Arrays, Extreme, Network, latency
from tircost.frontends.onnx import external_weights, inline_weights, probes, random_numbers
from tircost.frontends.onnx.converter import COMPUTED_AT, from_onnx
from tircost.frontends.onnx.for_onnxruntime import with_float_activations, with_steps_first
from tircost.frontends.ranges import COMPUTED, FIXED, USUAL_COMPUTED, Range, Ranges, Shape
from tircost.text import first_line

_QUANTIZED = re.compile("Quantize|QLinear|QGemm|QAttention|Integer|NBits")
_FALLBACK = "onnx.reference"
_KEEP_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_WITH_BODIES = {"If", "Loop", "Scan"}  # A body may read any value.
_TAKE_ANY_VALUE = {"Equal", "Shape", "Size"}


Runner = Callable[[Arrays], Arrays]


def read(path: Path, scratch: Path | None = None) -> tuple[onnx.ModelProto, Path]:
    """The model, and the folder of its external weights. With them it may pass 2 GB, which protobuf cannot write.

    Given a `scratch` folder, its large weights become external too.
    """
    try:
        if scratch and path.stat().st_size > inline_weights.LARGE_BYTES:
            model, is_moved = inline_weights.read(path, scratch)
        else:
            model, is_moved = onnx.load(path, format="protobuf", load_external_data=False), False
    except OSError:
        raise
    except Exception as error:  # protobuf's and onnx's own types.
        raise TircostError(f"{path} is not an ONNX model that can be read: {first_line(error)}") from None
    if not model.graph.output:
        raise TircostError(f"{path} is not an ONNX model: it has no graph with an output.")
    # Weights that are listed as inputs may be overridden, so onnxruntime would not fold or pack them.
    weights = {each.name for each in model.graph.initializer}
    for each in [each for each in model.graph.input if each.name in weights]:
        model.graph.input.remove(each)
    model.ir_version = max(model.ir_version, 4)  # Before that, they had to be listed.
    return model, scratch if scratch and is_moved else _weights_folder(model, path)


def inputs_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Each input's tensor type."""
    return {each.name: each.type.tensor_type for each in model.graph.input}


def _declared(tensor: Any, zero_is_open: bool = False) -> Shape:
    least = 1 if zero_is_open else 0
    return tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= least
        else size.dim_param or UNNAMED
        for size in tensor.shape.dim
    )


def fix_shapes(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[Any]], bindings: Mapping[str, Any]
) -> Ranges:
    """Write a number into every input dimension, or the name of a size that varies."""
    inputs = inputs_of(model)
    for name in (name for name, tensor in inputs.items() if not tensor.elem_type):
        raise TircostError(f"the input {name} is not a tensor, and only tensors are supported.")
    # Some exporters write 0 for a size that they do not know.
    declared = {
        name: _declared(each, name in shapes) if each.HasField("shape") else None
        for name, each in inputs.items()
    }
    found, ranges = resolve_shapes(declared, shapes, bindings)
    for name, tensor in inputs.items():
        sizes = [{"dim_param" if isinstance(size, str) else "dim_value": size} for size in found[name]]
        tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=sizes))
    return ranges


def _index_limit(graph: onnx.GraphProto, name: str) -> float:
    """The length of the shortest table that these values pick from, or 0 if they have any other use."""
    tables, limit = {each.name: each.dims for each in graph.initializer}, math.inf
    for node in (node for node in graph.node if name in node.input and node.op_type not in _TAKE_ANY_VALUE):
        if node.op_type.endswith("EmbedLayerNormalization") and name in node.input[:2]:
            table = node.input[2 if node.input[0] == name else 4]
            limit = min(limit, tables[table][0] if table in tables else 0)
        elif node.op_type in ("Gather", "GatherBlockQuantized") and node.input[0] in tables:
            axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
            limit = min(limit, tables[node.input[0]][axis])
        elif node.op_type in _KEEP_VALUES and node.input[0] == name:
            limit = min(limit, _index_limit(graph, node.output[0]))
        else:
            return 0
    return limit


def _allows_int8(model: onnx.ModelProto) -> bool:
    """Whether a matmul by low-bit weights may quantize its activations."""
    return any(
        each.name == "accuracy_level" and each.i == 4 for node in model.graph.node for each in node.attribute
    )


class Onnx(Network):
    reference, has_quirks, knows_what_is_undefined = "onnxruntime", True, True

    def __init__(
        self, model: onnx.ModelProto, folder: Path, ranges: Ranges = FIXED, computed: Range = USUAL_COMPUTED
    ) -> None:
        self._model, self._folder = model, folder  # External weights are in the folder.
        self.ranges, self._computed = ranges, computed
        self._runners: dict[int, Runner] = {}  # By their threads.
        self.inputs = {
            name: (
                _declared(tensor),
                onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type),
            )
            for name, tensor in inputs_of(model).items()
        }
        self.outputs = [each.name for each in model.graph.output]
        self.operators = {node.op_type for node in model.graph.node}
        limits = {name: _index_limit(model.graph, name) for name in self.inputs}
        self.index_limits = {name: int(limit) for name, limit in limits.items() if 0 < limit < math.inf}

    def _with_model(self, model: onnx.ModelProto) -> "Onnx":
        network = Onnx(model, self._folder, self.ranges, self._computed)
        network.seed_input = self.seed_input
        return network

    def _session(
        self, cores: int, level: str = "ENABLE_ALL", written: Path | None = None, is_exact: bool = True
    ) -> Any:
        """Unless it `is_exact`, onnxruntime may quantize what it multiplies by low-bit weights."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = cores, 4
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        config = {"model_external_initializers_file_folder_path": str(self._folder)}
        if level == "ENABLE_EXTENDED":
            config["x64quantprecision"] = "1"  # Without VNNI, its sums of 8-bit products otherwise saturate.
        if is_exact:
            config["qdq_matmulnbits_accuracy_level"] = "1"
        if written is not None:
            options.optimized_model_filepath = str(written)
            config["optimized_model_external_initializers_file_name"] = "weights"
        for name, value in config.items():
            options.add_session_config_entry(f"session.{name}", value)
        model = with_steps_first(with_float_activations(self._model) if is_exact else self._model)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _by_onnxruntime(self, cores: int = 1, level: str = "ENABLE_ALL", is_exact: bool = True) -> Runner:
        session = self._session(cores, level, is_exact=is_exact)
        return lambda inputs: self._named(session.run(self.outputs, inputs))

    def _by_definition(self) -> Runner:
        """The evaluator that comes with the standard. It is written in numpy, and slow."""
        from onnx.reference import ReferenceEvaluator

        model = copy.deepcopy(self._model)
        onnx.load_external_data_for_model(model, str(self._folder))
        evaluator = ReferenceEvaluator(model)

        def outputs(inputs: Arrays) -> Arrays:
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                return self._named(evaluator.run(self.outputs, inputs))

        return outputs

    def _named(self, outputs: Any) -> Arrays:
        return dict(zip(self.outputs, map(np.asarray, outputs), strict=True))

    def _runner(self, cores: int = 1) -> Runner:
        if cores not in self._runners:
            is_fallback = self.reference == _FALLBACK
            self._runners[cores] = self._by_definition() if is_fallback else self._by_onnxruntime(cores)
        return self._runners[cores]

    def _probe(self, model: onnx.ModelProto) -> Runner:
        """Runs a changed model as it is written, with no optimization."""
        probe = self._with_model(model)
        return (
            probe._by_definition() if self.reference == _FALLBACK else probe._by_onnxruntime(1, "DISABLE_ALL")
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def to_relax(self) -> Any:
        model, weights = external_weights.mapped(self._model, self._folder)
        return from_onnx(model, self.inputs, self.ranges, weights, self._computed)

    def simplified(self) -> "Onnx":
        """Once onnxruntime has worked out what depends only on shapes and constants."""
        with scratch_folder() as scratch:
            self._session(1, "ENABLE_BASIC", scratch / "folded.onnx")
            return self._with_model(onnx.load(scratch / "folded.onnx"))

    def limited_like(self, mod: Any) -> "Onnx":
        places = list(map(str, mod["main"].attrs.get(COMPUTED_AT, ())))
        return self._with_model(probes.limited(self._model, places, self._computed)) if places else self

    def with_fallback_reference(self) -> "Onnx":
        """onnxruntime lacks kernels for some operators and types, and its Python takes only numpy's own types."""
        network = self._with_model(self._model)
        network.reference, network.extremes = _FALLBACK, (Extreme.POSITIVE, Extreme.TINY)
        return network

    def evaluate(self, inputs: Arrays) -> Arrays:
        return self._runner()(inputs)

    def run(self, inputs: Arrays, cores: int) -> tuple[Arrays, float]:
        if self.reference == _FALLBACK:
            return self.evaluate(inputs), math.nan
        timed = runner = self._runner(cores)
        if "MatMulNBits" in self.operators or "DequantizeLinear" in self.operators:
            timed = self._by_onnxruntime(cores, is_exact=False)  # As its users run it.
            timed(inputs)
        return runner(inputs), latency(lambda: timed(inputs), cores == 1)

    def _other_sessions(self) -> Iterator[Callable[[], Runner]]:
        yield lambda: self._probe(self._model)
        if _allows_int8(self._model):
            yield lambda: self._by_onnxruntime(1, "DISABLE_ALL", is_exact=False)
        if any(map(_QUANTIZED.search, self.operators)):
            yield lambda: self._by_onnxruntime(1, "ENABLE_EXTENDED")

    def variations(self, inputs: Arrays, is_rounded: bool = False) -> Iterator[Arrays]:
        """With fewer of its optimizations, and then with other rounding in every operator that rounds."""
        for session in () if self.reference == _FALLBACK else self._other_sessions():
            with suppress(Exception):  # Some of onnxruntime's rewritings break a valid model.
                yield session()(inputs)
        for seed in itertools.count():
            # onnxruntime draws new numbers at each run. The stand-in needs a new seed.
            if not seed or self.reference == _FALLBACK:
                nudged = self._probe(probes.nudged(self._model, seed, is_rounded))
            yield nudged(inputs)

    def second_opinion(self, inputs: Arrays) -> Arrays | None:
        return None if self.reference == _FALLBACK else self._by_definition()(inputs)

    def is_undefined_on(self, inputs: Arrays) -> bool:
        return probes.is_undefined(self._model, lambda model: self._probe(model)(inputs))

    def evaluate_each_operator(self, inputs: Arrays, values: Arrays) -> Arrays:
        model, operands = probes.cut(self._model, values)
        return self._probe(model)(inputs | operands)

    def opened(self) -> tuple["Onnx", dict[str, str]]:
        model, varying, makers = copy.deepcopy(self._model), set(self.inputs), dict[str, str]()
        for node in model.graph.node:
            if node.op_type in ("Shape", "Size") or (
                varying.isdisjoint(node.input) and node.op_type not in _WITH_BODIES
            ):
                continue
            varying.update(filter(None, node.output))
            if "Sequence" not in node.op_type:
                label = f"the {node.op_type} node {node.name}".strip()
                makers |= {name: f"{label}, which makes {name}" for name in node.output if name}
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers)
        return self._with_model(model), makers


def _weights_folder(model: onnx.ModelProto, path: Path) -> Path:
    """Where the external weights lie. Hugging Face's cache has the model and its weights as links into one folder.

    ONNX follows no link, so each weight is given the name of the file that its link leads to.
    """
    weights = filter(onnx.external_data_helper.uses_external_data, model.graph.initializer)
    locations = [entry for each in weights for entry in each.external_data if entry.key == "location"]
    for file in (path.parent / each.value for each in locations):
        if not file.is_file():
            raise TircostError(f"{path} keeps its weights in {file}, which is missing.")
    real = [(path.parent / each.value).resolve() for each in locations]
    if not path.is_symlink() or {each.parent for each in real} != {path.resolve().parent}:
        return path.parent.absolute()
    for location, file in zip(locations, real, strict=True):
        location.value = file.name
    return path.resolve().parent


def load(
    source: Any, shapes: Mapping[str, Sequence[Any]], bindings: Mapping[str, Any], scratch: Path | None = None
) -> Onnx:
    model, folder = read(Path(source).expanduser(), scratch)
    seed, bindings = random_numbers.add_seed(model), dict(bindings)
    is_taken = any(COMPUTED in _declared(each) for each in inputs_of(model).values())
    computed = USUAL_COMPUTED if is_taken else bindings.pop(COMPUTED, USUAL_COMPUTED)
    if not isinstance(computed, Range) or computed.step > 1:
        raise TircostError(f"{COMPUTED} must be a range with no step, such as {USUAL_COMPUTED}.")
    network = Onnx(model, folder, fix_shapes(model, shapes, bindings), computed)
    network.seed_input = seed
    return network
