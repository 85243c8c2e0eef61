"""How a scheduled kernel is compared with the plain one, on what a network gave that."""

import numpy as np
import pytest
import tvm

from tircost.compiler.checks.workers import _differs
from tircost.verify.network_compare import NetworkTolerance

TIES = np.arange(4000, dtype="float32") + 0.5


def rounding_up(offset):
    return lambda x, y: y.copyfrom((np.floor(x.numpy() + 0.5) + offset).astype("int32"))


@pytest.mark.parametrize(("offset", "differs"), [(0, False), (np.arange(4000) == 7, True)])
def test_thousands_of_ties_are_excused_and_one_wrong_step_is_not(offset, differs):
    given, wanted = (
        [tvm.runtime.tensor(TIES), tvm.runtime.tensor(each.astype("int32"))]
        for each in (0 * TIES, np.rint(TIES))
    )
    assert _differs(rounding_up(2 * offset), given, wanted, NetworkTolerance()) == differs
