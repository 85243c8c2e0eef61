import numpy as np
import pytest
import tvm

import featurize
from tircost import targets
from tircost.measure import calibrating, microkernels
from tircost.measure.building import compile_kernel


def test_reading_starts_at_its_place():
    kernel = tvm.IRModule({"main": tvm.script.from_source(microkernels.reading(256, 4, 1))})
    data = np.arange(256, dtype="int32")
    compile_kernel(kernel, targets.resolve("native", 1), False)["main"](
        tensor := tvm.runtime.tensor(data), 1, 2, 4
    )
    np.testing.assert_array_equal(tensor.numpy()[:32], data[128:160] + data[160:192])


@pytest.mark.parametrize("unlucky", range(3))
def test_one_place_whose_pages_collide_does_not_set_the_rate_of_l1(unlucky):
    machine = featurize.machine(targets.resolve("znver3", 1))
    rates = dict.fromkeys(["multiply_adds", "scalar_updates", "latency", "call", "l2", 2**21, 2**29], 1.0)
    rates |= {("l1", at): 90.0 if at == unlucky else 192.0 for at in range(3)}
    assert calibrating._as_cpu(rates, 3.0, machine.cpu, machine).loads == 2
