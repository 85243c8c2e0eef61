"""Small kernels that each keep one part of a CPU busy, as TVMScript. Each repeats its work `n` times."""

SUMS = 8  # Vectors that `reading` takes in one step.
UPDATES = 64  # Statements in one step of `scalar_updates`.
CALLS = 256
CHAIN = 32  # Operations in one step of `clock`, each of which waits for the one before it.
ROW = 4096  # Elements of `X` that each thread has to itself.

_HEAD = """
@T.prim_func(s_tir=True)
def main(X: T.Buffer(({size},), "{dtype}"), n: T.int32, a: T.int32, b: T.int32):
"""


def _kernel(lines: list[str], size: int, dtype: str = "float32") -> str:
    return _HEAD.format(size=size, dtype=dtype) + "".join(f"    {line}\n" for line in lines)


def clock() -> str:
    """An addition and an exclusive or take one cycle each on every CPU, and no compiler can merge them."""
    step = ["    x[0] = T.bitwise_xor(x[0] + a, b)"] * (CHAIN // 2)
    start = ['x = T.alloc_buffer((1,), "int32")', "x[0] = X[0]"]
    return _kernel([*start, "for i in range(n):", *step, "X[0] = x[0]"], ROW, "int32")


def multiply_adds(chains: int, lanes: int) -> str:
    """So many independent chains, each in a register."""
    part = f"c * {lanes} + j"

    def each(statement: str, indent: str = "") -> list[str]:
        loops = [f"for c in T.unroll({chains}):", f"    for j in T.vectorized({lanes}):"]
        return [indent + line for line in (*loops, f"        {statement}")]

    lines = [f'x = T.alloc_buffer(({chains * lanes},), "float32")']
    lines += each(f"x[{part}] = X[{part}]")
    lines += [
        "for i in range(n):",
        *each(f"x[{part}] = x[{part}] * T.float32(0.75) + T.float32(0.25)", "    "),
    ]
    return _kernel(lines + each(f"X[{part}] = x[{part}]"), ROW)


def scalar_updates(threads: int) -> str:
    """`a` and `b` are unknown to the compiler, so a store may feed the next load, and nothing is vectorized."""
    lines = [
        f"for t in T.{'parallel' if threads > 1 else 'serial'}({threads}):",
        "    for i in range(n):",
        f"        for k in T.unroll({UPDATES}):",
        f"            X[t * {ROW} + 3 * k] = X[t * {ROW} + a + 3 * k] * T.float32(0.75) + X[t * {ROW} + b + 3 * k]",
    ]
    return _kernel(lines, threads * ROW)


def calls() -> str:
    return _kernel(
        ["for i in range(n):", f"    for k in range({CALLS}):", "        X[k] = T.exp(X[a + k])"], ROW
    )


def launches(threads: int) -> str:
    lines = [
        "for i in range(n):",
        f"    for t in T.parallel({threads}):",
        f"        X[t * {ROW}] = T.float32(1)",
    ]
    return _kernel(lines, threads * ROW)


def reading(size: int, lanes: int, threads: int) -> str:
    """Each thread adds up `a` steps of its own part of `X`, from step `b` on."""
    step, part = SUMS * lanes, size // threads
    each = [f"for c in T.unroll({SUMS}):", f"    for j in T.vectorized({lanes}):"]
    at = f"c * {lanes} + j"
    lines = [
        f'x = T.alloc_buffer(({step},), "int32")',
        *each,
        f"        x[{at}] = 0",
        "for i, k in T.grid(n, a):",
        *(f"    {line}" for line in each),
        f"            x[{at}] = x[{at}] + X[t * {part} + (b + k) * {step} + {at}]",
        *each,
        f"        X[t * {part} + {at}] = x[{at}]",
    ]
    head = f"for t in T.{'parallel' if threads > 1 else 'serial'}({threads}):"
    return _kernel([head, *(f"    {line}" for line in lines)], size, "int32")
