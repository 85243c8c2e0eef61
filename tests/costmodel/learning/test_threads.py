import os
import subprocess
import sys

import psutil
import pytest

from costmodel.learning import threads


@pytest.mark.parametrize(
    ("cells", "busy", "count"),
    [(10**8, [3, 0, 0, 5], 4), (10**8, [100, 0, 60, 0], 2), (10**8, [100] * 4, 1), (10**5, [0] * 4, 1)],
)
def test_training_takes_only_idle_cores(monkeypatch, cells, busy, count):
    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: busy)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    assert threads.for_training(cells) == count


@pytest.mark.slow
def test_a_forked_child_loads_trains_and_explains_after_its_parent_used_threads(tmp_path):
    code = """
import multiprocessing, sys, numpy as np, pandas as pd, xgboost
from costmodel import Ranker

frame = pd.DataFrame({"x": range(50)})

def work(given):
    Ranker().fit_frame(frame, range(1, 51), [0] * 50).save(sys.argv[1])
    return [each.contributions(frame).to_numpy().tolist() for each in (given, Ranker.load(sys.argv[1]))]

xgboost.train({}, xgboost.DMatrix(np.eye(50), np.arange(50)))
ranker = Ranker().fit_frame(frame, range(1, 51), [0] * 50)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(work, [ranker]).get(timeout=60) == work(ranker)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "m"], env=environment).returncode == 0
