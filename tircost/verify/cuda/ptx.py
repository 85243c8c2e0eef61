"""Inline PTX, as C++ that calls the emulator's runtime. An instruction that is not known here is refused."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tircost.verify.verdict import Unchecked

_START = re.compile(r"\b(?:__asm__|asm)\s*(?:__volatile__|volatile)?\s*\(")
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[()]')
_TEXT = re.compile(r'\s*"((?:\\.|[^"\\])*)"')
_CONSTRAINT = re.compile(r'"[=+]?\w"\s*\(')
_INSTRUCTION = re.compile(r"(?:@(!?)(\w+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_TYPES = {
    "pred": "bool",
    "f16": "half",
    "bf16": "nv_bfloat16",
    "f32": "float",
    "f64": "double",
    **{f"{kind}{bits}": f"uint{bits}_t" for kind in "ub" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
}
_TESTS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PRODUCT_DEPTHS = {"f16": (8, 16), "bf16": (8, 16), "tf32": (4, 8), "s8": (16, 32), "u8": (16, 32)}


class _Instruction(NamedTuple):
    words: list[str]  # Its name, split at the dots.
    operands: list[list[str]]  # C++ expressions. A vector has several, and so has an address with an offset.

    @property
    def types(self) -> list[str]:
        return [_TYPES[word] for word in self.words if word in _TYPES]

    def value(self, position: int, kind: str | None = None) -> str:
        (operand,) = self.operands[position]
        return f"simt::bits_as<{kind or self.types[-1]}>({operand})"

    def address(self, position: int) -> str:
        return " + ".join(f"(size_t){each}" for each in self.operands[position])

    def pointer(self, position: int, kind: str) -> str:
        is_shared = any(word.startswith("shared") for word in self.words)
        return f"({kind}*){'simt::shared_pointer' if is_shared else ''}({self.address(position)})"

    def result(self, value: str) -> str:
        return f"simt::set_bits({self.operands[0][0]}, {value});"


def _addresses(registers: list[str]) -> str:
    return ", ".join(f"simt::address_of({each})" for each in registers)


def _product(of: _Instruction) -> str:
    _, _, _, shape, *layouts, d, a, b, c = of.words
    depth = int(shape.removeprefix("m16n8k"))
    if layouts != ["row", "col"] or depth not in _PRODUCT_DEPTHS[a]:
        raise ValueError
    types = ", ".join(f"simt::{each.upper()}" for each in (a, b, c, d))
    return f"simt::mma({depth}, {types}, {_addresses([each for group in of.operands for each in group])});"


def _warpgroup_product(of: _Instruction) -> str:
    match of.words[1:]:
        case ["fence", *_]:
            return ";"
        case ["commit_group", *_]:
            return "simt::commit_products();"
        case ["wait_group", *_]:
            return f"simt::wait_for_products({of.operands[0][0]});"
        case ["mma_async", "sync", "aligned", _, "f32", "f16" | "bf16" as kind, _]:
            sums, left, (right,), *flags, (is_depth_first,) = of.operands
            is_held = len(left) > 1
            # It adds to the sums, negates neither operand, and does not transpose the left one.
            if flags == [["1"]] * 3 + [["0"]] * (not is_held):
                shape = f"{2 * len(sums)}, simt::{kind.upper()}, {int(is_held)}, {is_depth_first}"
                given = f"{shape}, {0 if is_held else left[0]}, {right}"
                return f"simt::start_product({{{given}}}, {_addresses(sums + left * is_held)});"
    raise ValueError


def _matrix_load(of: _Instruction) -> str:
    if "m8n8" not in of.words:
        raise ValueError
    registers, is_transposed = of.operands[0], int("trans" in of.words)
    row = f"simt::shared_address({of.pointer(1, 'char')})"
    return f"simt::load_matrices({row}, {len(registers)}, {is_transposed}, {_addresses(registers)});"


def _async_copy(of: _Instruction) -> str:
    match of.words[1:3]:
        case ["async", "commit_group"]:
            return "simt::commit_copies();"
        case ["async", "wait_group"]:
            return f"simt::wait_for_copies({of.operands[0][0]});"
        case ["async", "wait_all"]:
            return "simt::commit_copies(); simt::wait_for_copies(0);"
        case ["async", "ca" | "cg"] if "L2::cache_hint" not in of.words:
            size, last = of.operands[2][0], of.operands[-1][0]
            # The last operand is how many bytes to read, or a predicate that says to read none.
            read = f"__is_same(decltype(({last})), bool&) ? ({last} ? 0 : {size}) : {last}"
            return f"simt::copy_async({of.address(0)}, (char*)({of.address(1)}), {size}, {read});"
    raise ValueError


def _load(of: _Instruction) -> str:
    kind, registers = of.types[-1], of.operands[0]
    size = f"sizeof({kind}) * {len(registers)}"
    moves = "".join(f"simt::set_bits({each}, ptx_lanes[{at}]);" for at, each in enumerate(registers))
    read = f"simt::copy(ptx_lanes, {of.pointer(1, kind)}, {size}, {size});"
    return f"{kind} ptx_lanes[{len(registers)}]; {read} {moves}"


def _store(of: _Instruction) -> str:
    kind = of.types[-1]
    values = ", ".join(f"simt::bits_as<{kind}>({each})" for each in of.operands[1])
    write = f"simt::copy({of.pointer(0, kind)}, ptx_lanes, sizeof ptx_lanes, sizeof ptx_lanes);"
    return f"{kind} ptx_lanes[] = {{{values}}}; {write}"


def _atomic(of: _Instruction) -> str:
    (operation,) = {"add", "min", "max", "and", "or", "xor", "exch"}.intersection(of.words)
    call = f"atomic{operation.title()}({of.pointer(-2, of.types[-1])}, {of.value(-1)})"
    return f"{call};" if of.words[0] == "red" else of.result(call)


def _conversion(of: _Instruction) -> str:
    *modes, to, source = of.words[1:]
    if to in ("f16x2", "bf16x2") and modes == ["rn"]:
        return of.result(f"simt::Vector2<{_TYPES[to[:-2]]}>({of.value(2)}, {of.value(1)})")
    if modes not in ([], ["rn"]):
        raise ValueError
    return of.result(f"({_TYPES[to]}){of.value(1, _TYPES[source])}")


def _address_conversion(of: _Instruction) -> str:
    if of.words[1:3] != ["to", "shared"]:
        raise ValueError
    return of.result(f"simt::shared_address((const void*){of.value(1)})")


def _comparison(of: _Instruction) -> str:
    _, test, _ = of.words
    return of.result(f"{of.value(1)} {_TESTS[test]} {of.value(2)}")


def _barrier(of: _Instruction) -> str:
    if of.words[1:] == ["warp", "sync"]:
        return f"__syncwarp({of.operands[0][0]});"
    if of.words[-1] != "sync" or of.operands != [["0"]]:
        raise ValueError
    return "__syncthreads();"


# Each raises a ValueError or a LookupError for a form that it does not know.
_INSTRUCTIONS: dict[str, Callable[[_Instruction], str]] = {
    "mma": _product,
    "wgmma": _warpgroup_product,
    "fence": lambda of: ";" if of.words[1:3] == ["proxy", "async"] else _refuse(),
    "ldmatrix": _matrix_load,
    "cp": _async_copy,
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cvt": _conversion,
    "cvta": _address_conversion,
    "setp": _comparison,
    "bar": _barrier,
    "selp": lambda of: of.result(f"{of.value(3, 'bool')} ? {of.value(1)} : {of.value(2)}"),
    "mov": lambda of: of.result(of.value(1)) if len(of.operands[0]) == 1 else _refuse(),
    "ex2": lambda of: of.result(f"({of.types[-1]})exp2f({of.value(1)})"),
}


def _refuse() -> str:
    raise ValueError


def _closing(text: str, start: int) -> int:
    """Where the parenthesis ends that is open at `start`."""
    depth = 1
    for token in _TOKEN.finditer(text, start):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise Unchecked("its inline PTX has no end")


def _expression(operand: str, bound: list[str]) -> str:
    if operand.startswith("%"):
        return f"({bound[int(operand[1:])]})"
    if re.fullmatch("0[fF][0-9a-fA-F]{8}", operand):
        return f"0x{operand[2:]}u"
    return f"ptx_{operand}" if operand.isidentifier() else str(int(operand, 0))


def _statement(text: str, bound: list[str]) -> str:
    if declared := re.fullmatch(r"\.reg\s+\.(\w+)\s+(.*)", text):
        names = (f"ptx_{name.strip()}" for name in declared[2].split(","))
        return f"{_TYPES[declared[1]]} {', '.join(names)};"
    parts = _INSTRUCTION.fullmatch(text)
    if parts is None:
        raise ValueError
    negation, predicate, name, rest = parts.groups()
    operands = [
        [_expression(each, bound) for each in re.findall(r"[%\w.-]+", operand)]
        for operand in _OPERAND.findall(rest)
    ]
    words = name.split(".")
    guard = f"if ({negation}ptx_{predicate}) " if predicate else ""
    return f"{guard}{{ {_INSTRUCTIONS[words[0]](_Instruction(words, operands))} }}"


def _block(arguments: str) -> str:
    """`arguments` is all between the parentheses of one `asm`."""
    template, at = "", 0
    while piece := _TEXT.match(arguments, at):
        template, at = template + re.sub(r"\\[nt]", " ", piece[1]), piece.end()
    bound = [
        arguments[each.end() : _closing(arguments, each.end())]
        for each in _CONSTRAINT.finditer(arguments, at)
    ]
    statements = []
    for text in filter(None, (each.lstrip("{} \t").rstrip() for each in template.split(";"))):
        try:
            statements.append(_statement(text, bound))
        except (ValueError, LookupError):
            raise Unchecked(f"the emulator does not know the PTX instruction {text[:60]}") from None
    return f"do {{ {' '.join(statements)} }} while (0)"


def without_ptx(source: str) -> str:
    pieces, at = [], 0
    while start := _START.search(source, at):
        end = _closing(source, start.end())
        pieces += [source[at : start.start()], _block(source[start.end() : end])]
        at = end + 1
    return "".join([*pieces, source[at:]])
