import json
import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def pictures(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
def test_it_runs_and_is_committed_with_its_pictures(path):
    pytest.importorskip("nbclient")
    executed = runpy.run_path(str(FOLDER / "execute.py"))["execute"](path)
    assert pictures(json.loads(path.read_text("utf-8"))) == pictures(executed) > 0
