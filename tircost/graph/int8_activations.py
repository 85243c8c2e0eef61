"""A matmul by 4-bit weights multiplies bytes, if the model allows its activations to be quantized.

Each chunk of 32 activations gets a scale of its own. `space/variants/nibble_dot.py` supplies the instructions.
"""

from functools import reduce
from operator import add, or_
from typing import Any

import tvm
from tvm import relax, te, tirx

from tircost.ir.attributes import CONTRACTION, MAY_QUANTIZE, NIBBLE_DOT, OP_PATTERN
from tircost.ir.dataflow import is_kernel_call, kernel_called, kernel_inputs
from tircost.ir.rewrite import rewrite_calls
from tircost.space.variants.dot_instructions import dot_for_small_quads

_CHUNK = 32
_STEPS_A_WORD = 8
_WORDS_A_CHUNK = _CHUNK // _STEPS_A_WORD
_MIDDLE_STEP = 8
_LARGEST_BYTE = 127
_WIDEST_PANEL = 32


def _peaks(x: te.Tensor) -> te.Tensor:
    """The largest magnitude in each chunk."""
    at = te.reduce_axis((0, tirx.const(_CHUNK, "int64")), "at")
    return te.compute(
        [*x.shape[:-1], x.shape[-1] // _CHUNK],
        lambda *index: te.max(tirx.abs(x[(*index[:-1], index[-1] * _CHUNK + at)]), at),
        name="peaks",
    )


def _quantized(x: te.Tensor, peaks: te.Tensor) -> te.Tensor:
    def element(*index: Any) -> Any:
        *row, chunk, at = index
        share = x[(*row, chunk * _CHUNK + at)] / peaks[(*row, chunk)]
        # A chunk of zeros, or one that is not finite, has no shares. Its scale alone decides the result.
        steps = tirx.Select(tirx.abs(share) <= 1, share * _LARGEST_BYTE, tirx.const(0, "float32"))
        return tirx.nearbyint(steps).astype("int32").astype("int8")

    return te.compute([*peaks.shape, tirx.const(_CHUNK, "int64")], element, name="steps")


def _totals(steps: te.Tensor) -> te.Tensor:
    at = te.reduce_axis((0, steps.shape[-1]), "at")
    return te.compute(
        steps.shape[:-1], lambda *index: te.sum(steps[(*index, at)].astype("float32"), at), name="totals"
    )


def _shift(at: int) -> int:
    """A word's first four steps are the low halves of its bytes, and the others the high halves."""
    return 8 * (at % 4) + 4 * (at // 4)


def _interleaved(words: te.Tensor, are_signed: bool) -> te.Tensor:
    """By chunk, word and column, with unsigned steps."""
    blocks, per_block, width = words.shape

    def element(chunk: Any, word: Any, column: Any) -> Any:
        place = chunk * _WORDS_A_CHUNK + word
        given = words[place // per_block, place % per_block, column]
        steps = [((given >> 4 * at) & 15) ^ (_MIDDLE_STEP * are_signed) for at in range(_STEPS_A_WORD)]
        return reduce(or_, (each << _shift(at) for at, each in enumerate(steps)))

    shape = [blocks * per_block // _WORDS_A_CHUNK, tirx.const(_WORDS_A_CHUNK, "int64"), width]
    return te.compute(shape, element, name="interleaved")


def _matmul(
    steps: te.Tensor,
    peaks: te.Tensor,
    totals: te.Tensor,
    words: te.Tensor,
    scales: te.Tensor,
    *zeros: te.Tensor,
) -> te.Tensor:
    chunk = te.reduce_axis((0, words.shape[0]), "chunk")
    block = chunk // (int(words.shape[0]) // int(scales.shape[0]))

    def element(*index: Any) -> Any:
        *row, column = index
        products = [
            steps[(*row, chunk, word * _STEPS_A_WORD + at)].astype("int32")
            * ((words[chunk, word, column] >> _shift(at)) & 15)
            for word in range(_WORDS_A_CHUNK)
            for at in range(_STEPS_A_WORD)
        ]
        zero = zeros[0][block, column].astype("float32") if zeros else tirx.const(_MIDDLE_STEP, "float32")
        centred = reduce(add, products).astype("float32") - zero * totals[(*row, chunk)]
        scale = peaks[(*row, chunk)] * (scales[block, column].astype("float32") * (1 / _LARGEST_BYTE))
        return te.sum(centred * scale, chunk)

    return te.compute([*peaks.shape[:-1], words.shape[2]], element, name="matmul", attrs={NIBBLE_DOT: 1})


def quantize_activations(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    """The marked kernel takes activations, words, scales and maybe zero points, as `PackedRows.products` has them."""
    if dot_for_small_quads(target) is None:
        return mod

    def rewrite(builder: relax.BlockBuilder, call: Any) -> Any:
        if not is_kernel_call(call) or MAY_QUANTIZE not in mod[kernel_called(call)].attrs:
            return call
        x, words, *parameters = kernel_inputs(call)
        _, per_block, width = map(int, words.ty.shape.values)
        if per_block % _WORDS_A_CHUNK or width % _WIDEST_PANEL:
            return call
        peaks = builder.emit_te(_peaks, x, primfunc_name_hint="peaks")
        steps = builder.emit_te(_quantized, x, peaks, primfunc_name_hint="quantize")
        totals = builder.emit_te(_totals, steps, primfunc_name_hint="totals")
        words = builder.emit_te(lambda each: _interleaved(each, len(parameters) == 1), words)
        operands = steps, peaks, totals, words, *parameters
        return builder.call_te(
            _matmul, *operands, primfunc_name_hint="nibble_matmul", primfunc_attrs={OP_PATTERN: CONTRACTION}
        )

    return relax.transform.DeadCodeElimination()(rewrite_calls(mod, rewrite))
