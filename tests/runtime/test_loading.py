"""A library is the one that its description means, whole, or it is refused."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import tircost
from tircost.runtime import description, host, huge_pages, weights

SIZE = 2**16
ONES = np.ones(SIZE, "float32")


@pytest.fixture(scope="module")
def builds(module, build):
    """`a * 2 - b`, and `a * 3 - b` with its arguments in the other order."""

    def scaled(names, factor):
        inputs = {name: ((SIZE,), "float32") for name in names}
        return build(module(inputs, lambda a, b: [op.multiply(a, relax.const(ONES * factor)) - b]))

    return scaled("ab", 2), scaled("ba", 3)


def deploy(library, folder):
    for suffix in "", ".json":
        shutil.copyfile(f"{library}{suffix}", folder / f"model.so{suffix}")  # In place, as `cp` does.
    return folder / "model.so"


def edit(library, change):
    path = description.description_path(library)
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def without_digest(library):
    edit(library, lambda fields: [fields.pop(name) for name in ("digest", "cpu")])
    return library


def value(model):
    (found,) = set(model(a=ONES, b=ONES)["output"])
    return found


def test_a_new_library_at_the_same_path_loads_while_the_old_one_serves(builds, tmp_path):
    models = [tircost.CompiledModel(deploy(each, tmp_path)) for each in (*builds, *builds)]
    (tmp_path / "model.so").write_bytes(b"")
    assert list(map(value, models)) == [1, 2, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_deleted_model_is_unloaded(builds):
    def mapped():
        return Path("/proc/self/maps").read_text().count("tircost-library")

    before, model = mapped(), tircost.CompiledModel(builds[0])
    output = model(a=ONES, b=ONES)["output"]
    assert mapped() > before
    del model
    assert mapped() <= before and output.mean() == 1


DAMAGES = {
    "half": lambda code: code[: len(code) // 2],
    "all but a byte": lambda code: code[:-1],
    "half, then zeros": lambda code: code[: len(code) // 2].ljust(len(code), b"\0"),
    "empty": lambda code: b"",
    "a bit": lambda code: code.replace(np.float32(2).tobytes() * 4, np.float32(8).tobytes() * 4, 1),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_refused(builds, tmp_path, damage):
    library = deploy(builds[0], tmp_path)
    library.write_bytes(DAMAGES[damage](library.read_bytes()))
    with pytest.raises(tircost.TircostError, match="does not match model"):
        tircost.CompiledModel(library)
    if damage != "a bit" and sys.platform == "linux":
        with pytest.raises(tircost.TircostError, match=r"is cut short|cannot be loaded"):
            tircost.CompiledModel(without_digest(library))


def test_another_library_s_description_is_refused(builds, tmp_path):
    library = deploy(builds[0], tmp_path)
    shutil.copyfile(builds[1], library)
    with pytest.raises(tircost.TircostError, match="does not match"):
        tircost.CompiledModel(library)
    with pytest.raises(tircost.TircostError, match="takes other inputs"):
        tircost.CompiledModel(without_digest(library))


def test_a_changed_description_is_refused(builds, tmp_path):
    library = deploy(builds[0], tmp_path)
    edit(library, lambda fields: fields["inputs"].reverse())
    with pytest.raises(tircost.TircostError, match="does not match"):
        tircost.CompiledModel(library)


def test_a_description_with_no_digest_is_read(builds, tmp_path):
    assert value(tircost.CompiledModel(without_digest(deploy(builds[0], tmp_path)))) == 1


def test_a_library_loads_where_no_file_can_be_kept_in_memory(builds, tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert [value(tircost.CompiledModel(deploy(each, tmp_path))) for each in builds] == [1, 2]


def test_a_cpu_that_lacks_a_feature_is_not_taken_to_run_the_library(builds):
    cpu = description.read_description(builds[0]).cpu
    assert not host._is_known_to_run(cpu | {"features": [*cpu["features"], "xop", "sve"]})
    assert not host._is_known_to_run(cpu | {"architecture": "riscv64"})


def test_large_weights_are_read_in_place_and_the_library_is_unloaded(module, build, monkeypatch):
    table = np.random.default_rng(0).standard_normal((200, 64), "float32")
    path = build(module({"x": ((64,), "float32")}, lambda x: [relax.op.add(x, relax.const(table))]))
    sizes, read = [], weights._executable_at
    monkeypatch.setattr(weights, "_LARGE_BYTES", table.nbytes)
    monkeypatch.setattr(weights, "_executable_at", lambda at, size: sizes.append(size) or read(at, size))
    before = Path("/proc/self/maps").read_text().count("tircost-library")
    model = tircost.CompiledModel(path)
    assert len(sizes) == 1 and not model._library.imports[0].implements_function("vm_load_executable")
    np.testing.assert_equal(*model(x=table[0]).values(), table + table[0])
    del model
    assert Path("/proc/self/maps").read_text().count("tircost-library") <= before


def test_only_whole_pages_that_are_new_become_huge():
    mb = 2**20
    before = [range(0, 5 * mb), range(20 * mb, 24 * mb), range(40 * mb, 44 * mb)]
    after = [range(0, 9 * mb), range(15 * mb, 24 * mb), range(31 * mb, 33 * mb), before[-1]]
    assert sorted(huge_pages._new_pages(before, after)) == [4 * mb, 6 * mb, 16 * mb, 18 * mb]


def test_a_mapped_file_may_have_any_name(tmp_path):
    mapped = np.memmap(tmp_path / "a\rb", mode="w+", shape=1)
    assert not any(mapped.ctypes.data in each for each in huge_pages._allocated())


@pytest.mark.skipif(not huge_pages._are_on_request(), reason="the system does not give huge pages on request")
def test_huge_pages_are_asked_for_and_the_weights_stay(module, build, monkeypatch):
    table = np.random.default_rng(0).standard_normal((2**17 + 5, 64), "float32")  # More than malloc recycles.
    path = build(module({"x": ((64,), "float32")}, lambda x: [relax.op.add(x, relax.const(table))]))
    pages, find = [], huge_pages._new_pages
    monkeypatch.setattr(huge_pages, "_new_pages", lambda *maps: pages.extend(find(*maps)) or pages)
    tircost.CompiledModel(path, huge_pages=False)
    assert not pages
    np.testing.assert_equal(*tircost.CompiledModel(path)(x=table[0]).values(), table + table[0])
    assert len(pages) >= 15
