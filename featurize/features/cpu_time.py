"""A store's nanoseconds on a typical CPU of the target's kind, by cause.

A core is bound by its vector pipes, its ports to the l1 cache, the instructions that it can issue, a chain of
dependent updates, the streams from the outer caches, or main memory.
"""

import numpy as np

from featurize.cpus import missing_share
from featurize.features.caches import PAGE_BYTES, refetched_lines
from featurize.features.prices import Prices
from featurize.tables import Column, Stores, first, products_inside, ratio
from featurize.walks import LINE_BYTES

# Cycles for each result. A column is in the target's own cycles wherever `cpus.toml` has a rate for it.
PRICES = Prices(
    limits={
        "pipes": {
            "multiply_add_slots": 1.0,
            "other_slots": 0.1,
            "cast_slots": 1.4,
            "widening_slots": 0.85,
            "half_slots": 7.2,
        },
        "ports": {"load_slots": 1.2, "store_slots": 0.084, "reload_slots": 1.5},
        "issue": {
            "multiply_add_slots": 0.75,
            "unmarked_slots": 0.05,
            "other_slots": 0.045,
            "load_slots": 0.2,
            "store_slots": 0.74,
            "reload_slots": 0.24,
            "spill_slots": 1.5,
            "unmarked_elements": 0.023,
            "shuffle_slots": 0.17,
            "gather_slots": 0.069,
            "masked_slots": 1.1,
            "rebuild_slots": 0.78,
            "odd_slots": 0.45,
            "division_slots": 1.7,
            "vector_division_slots": 0.17,
            "branch_slots": 0.064,
            "test_slots": 0.12,
            "entry_slots": 1.5,
        },
        "chain": {"sum_waits": 0.65, "comparison_waits": 3.1, "half_waits": 8.5},
        "streams": {"l2_cycles": 0.64, "l3_cycles": 0.38},
        "memory": {"memory_cycles": 1.0},
    },
    stalls={
        "call_cycles": 1.4,
        "l2_cycles": 0.17,
        "l3_cycles": 0.2,
        "conflict_misses_per_element": 0.75,
        "l1_jumps_per_element": 0.34,
        "l2_jumps_per_element": 0.41,
        "new_pages": 0.95,
        "allocations_per_element": 22.0,
        "launches_per_element": 320.0,
        "wakeup_cycles": 1.1,
    },
    causes={
        "arithmetic": ("multiply_add_slots", "other_slots", "cast_slots", "widening_slots", "half_slots"),
        "scalar": ("unmarked_elements", "unmarked_slots"),
        "latency": ("sum_waits", "comparison_waits", "half_waits"),
        "l1": ("load_slots", "store_slots"),
        "l2": ("l2_cycles", "conflict_misses_per_element", "l1_jumps_per_element", "new_pages"),
        "l3": ("l3_cycles", "l2_jumps_per_element"),
        "memory": ("memory_cycles",),
        "spills": ("reload_slots", "spill_slots"),
        "shuffles": ("shuffle_slots", "gather_slots", "masked_slots", "rebuild_slots", "odd_slots"),
        "control": ("division_slots", "vector_division_slots", "branch_slots", "test_slots", "entry_slots"),
        "libm": ("call_cycles",),
        "launch": ("allocations_per_element", "launches_per_element", "wakeup_cycles"),
    },
    squarings=2,
)

# Counts of instructions that a core of any kind takes at its general pace.
_PACED = {
    "shuffle_slots": "shuffles_per_element",
    "gather_slots": "gathered_per_element",
    "masked_slots": "masked_stores_per_element",
    "rebuild_slots": "rebuilt_per_element",
    "odd_slots": "odd_operations_per_element",
    "branch_slots": "branches_per_element",
    "test_slots": "tests_per_element",
    "entry_slots": "loop_entries_per_element",
}
_PAGES = 64  # Whose addresses a core translates at once.
_USABLE = 0.75  # The share of a cache that a loop nest's own lines can count on.
_NARROW_RATE = (
    2.0  # Vectors that are narrower than a register run at least so many a cycle, if two halves can.
)


@Stores.derived
def true_pieces(s: Stores) -> Column:
    """The instructions for each that `simd_width` expects: LLVM may prefer other vectors than the registers."""
    machine = s.machine
    usable = np.where(s.vector_length > 1, machine.explicit_vector_bytes, machine.compiler_vector_bytes)
    lanes = np.maximum(s.machine_lanes * usable / machine.vector_bytes, 1.0)
    return np.minimum(s.simd_length, s.machine_lanes) / np.minimum(s.simd_length, lanes)


@Stores.derived
def true_fill(s: Stores) -> Column:
    widest = max(s.machine.explicit_vector_bytes, s.machine.compiler_vector_bytes)
    return np.minimum(s.simd_fill / s.true_pieces * (s.machine.vector_bytes / widest), 1.0)


def _rate(s: Stores, whole: float) -> Column:
    """How many of the instructions that `simd_width` expects run in a cycle."""
    return np.maximum(np.minimum(whole / s.true_fill, _NARROW_RATE), whole) / s.true_pieces


def _lines_beyond(s: Stores, cache_bytes: float, touched_bytes: Column) -> Column:
    """The lines that come from beyond a cache for each result, when a program touches so much again and again."""
    a = s.accesses
    level = a.of(first(s.cached_bytes > _USABLE * cache_bytes))
    lines = refetched_lines(a, level, cache_bytes)
    return ratio(s.total(lines), s.executions * s.lanes) * missing_share(touched_bytes, cache_bytes)


@Stores.derived
def l2_cycles(s: Stores) -> Column:
    cpu = s.machine.cpu
    lines = _lines_beyond(s, cpu.l1_kib * 1024, s.program_bytes / s.parallel_speedup)
    return lines * (LINE_BYTES * cpu.ghz / cpu.l2_gbs)


@Stores.derived
def l3_cycles(s: Stores) -> Column:
    """Each core has an l2 cache of its own, and gets the same part of the work in every run."""
    cpu = s.machine.cpu
    lines = _lines_beyond(s, cpu.l2_kib * 1024, s.program_bytes / s.parallel_speedup)
    return lines * (LINE_BYTES * cpu.ghz / cpu.l3_gbs)


@Stores.derived
def memory_cycles(s: Stores) -> Column:
    cpu = s.machine.cpu
    lines = _lines_beyond(s, cpu.l3_kib * 1024, s.program_bytes)
    return lines * (LINE_BYTES * cpu.ghz) * cpu.memory_ns(s.parallel_speedup)


@Stores.derived
def new_pages(s: Stores) -> Column:
    """Pages whose address has to be translated again, for each result."""
    a = s.accesses
    growth = np.maximum(
        a.of(s.loop_extent) * np.minimum(a.level_stride * a.element_bytes / PAGE_BYTES, 1.0), 1.0
    )
    pages = np.minimum(np.minimum(products_inside(growth), a.level_lines), a.storage_bytes / PAGE_BYTES + 1)
    level = a.of(first(s.total(pages) > _PAGES))
    each = ratio(s.total(a.at(pages, level) * a.at(a.outside, level)), s.executions * s.lanes)
    return each * missing_share(s.program_bytes, _PAGES * PAGE_BYTES)


@Stores.derived
def emulates_half(s: Stores) -> Column:
    """Whether each operation on float16 is one on float32 between conversions."""
    is_half = (s.accesses.scalar_bytes[s.write] == 2) & (s.float_ops > 0) & (s.casts == 0)
    return is_half & (not s.machine.half_arithmetic)


@Stores.derived
def is_dot_product(s: Stores) -> Column:
    """Whether it adds up an integer intrinsic, whose operands are only reinterpreted."""
    return (s.int_other > 0) & (s.int_mul + s.float_ops == 0) & (s.casts > 0) & (s.reduction_iterations > 1)


@Stores.derived
def dot_instructions(s: Stores) -> Column:
    """Each as so many multiply-adds as take as long."""
    rate = np.where(s.float_other > 0, s.machine.dot_rate("float32"), s.machine.dot_rate("int32"))
    return np.maximum(s.dots / s.lanes, np.where(s.is_dot_product, 1.0, 0.0)) / rate


@Stores.derived
def conversions(s: Stores) -> Column:
    """The casts for each result. Beside a dot product they only reinterpret its operands."""
    return s.casts / s.lanes * (s.dot_instructions == 0)


@Stores.derived
def fused_instructions(s: Stores) -> Column:
    return np.minimum(s.float_mad / s.lanes, s.kept_instructions) + s.dot_instructions


@Stores.derived
def exps_per_element(s: Stores) -> Column:
    """The `calls_per_element`, each as so many calls of exp as take as long. The walker counts in tenths."""
    return (s.loop_library_cost / 10 / s.inside).sum(axis=0)


Stores.formulas.update(
    pipe_rate=lambda s: _rate(s, s.machine.cpu.multiply_adds),
    port_rate=lambda s: _rate(s, s.machine.cpu.loads),
    slots_per_instruction=lambda s: 1 / (s.simd_width * s.pipe_rate),
    multiply_add_slots=lambda s: s.fused_instructions * s.slots_per_instruction,
    cast_slots=lambda s: s.conversions * (s.float_ops > 0) * s.slots_per_instruction,
    widening_slots=lambda s: s.conversions * (s.float_ops == 0) * s.slots_per_instruction,
    other_slots=lambda s: (
        np.maximum(s.kept_instructions - s.fused_instructions - 2 * s.casts / s.lanes, 0)
        * s.slots_per_instruction
    ),
    division_slots=lambda s: s.divisions_per_element * (s.vector_length == 1) / s.machine.cpu.issue,
    # TVM often simplifies these away, where the walker cannot.
    vector_division_slots=lambda s: (
        np.minimum(s.divisions_per_element, 1) * (s.vector_length > 1) / s.machine.cpu.issue
    ),
    half_slots=lambda s: s.emulates_half * s.float_ops / s.lanes / s.simd_width / s.pipe_rate,
    load_slots=lambda s: s.loads_per_element / s.port_rate,
    store_slots=lambda s: 2 * s.stores_per_element / s.port_rate,
    reload_slots=lambda s: s.reloads_per_element / s.port_rate,
    spill_slots=lambda s: 2 * (s.spills_per_element + s.operand_spills_per_element) / s.port_rate,
    # What LLVM makes of these is a guess, and when it is wrong, they are scalar.
    unmarked_elements=lambda s: (s.vector_length == 1) / s.machine.cpu.issue,
    unmarked_slots=lambda s: (s.vector_length == 1) * s.multiply_add_slots,
    sum_waits=lambda s: s.waits_per_element * (s.float_ops > 0) * s.machine.cpu.latency,
    comparison_waits=lambda s: s.waits_per_element * (s.float_cmp > 0),
    half_waits=lambda s: s.waits_per_element * s.emulates_half,
    call_cycles=lambda s: s.exps_per_element * s.machine.cpu.call,
    results_per_core=lambda s: s.executions * s.lanes / s.hoisted_iterations / s.parallel_speedup,
    allocations_per_element=lambda s: ratio(s.heap_allocations / s.parallel_speedup, s.results_per_core),
    launches_per_element=lambda s: ratio(s.parallel_launches, s.results_per_core),
    wakeup_cycles=lambda s: (
        ratio(s.thread_wakeups, s.results_per_core) * (1000 * s.machine.cpu.launch_us * s.machine.cpu.ghz)
    ),
)
Stores.formulas.update(
    {name: lambda s, count=count: getattr(s, count) / s.machine.cpu.issue for name, count in _PACED.items()}
)


@Stores.derived
def cpu_ns_per_cycle(s: Stores) -> Column:
    """What the store takes for one cycle of each result."""
    return s.results_per_core / s.machine.cpu.ghz


@Stores.derived
def cpu_ns(s: Stores) -> dict[str, Column]:
    times = {cause: cycles * s.cpu_ns_per_cycle for cause, cycles in PRICES.by_cause(s).items()}
    times["scalar"] += (times["arithmetic"] + times["l1"]) * (1 - s.true_fill)
    times |= {cause: times[cause] * s.true_fill for cause in ("arithmetic", "l1")}
    work = [cause for cause in times if cause != "launch"]
    times["idle"] = sum(times[cause] for cause in work) * (1 - s.core_utilization)
    return times | {cause: times[cause] * s.core_utilization for cause in work}
