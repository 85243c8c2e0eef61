"""Folders of printed programs with a CSV of their times."""

import json
import shutil

import pandas as pd
import pytest

import featurize
import tuning_logs
from costmodel import Dataset, Ranker
from costmodel.data import timetable


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """Six candidates of a sample kernel, fully lowered, and their times."""
    folder = tmp_path_factory.mktemp("printed")
    log = tuning_logs.read(tuning_logs.samples_dir() / "softmax_256x512")
    records = log.records[~log.records.failed].head(6)
    for at, schedule in enumerate(log.schedules(records)):
        (folder / f"{at}.py").write_text(featurize.stages(schedule, records.target.iloc[0])["final"].script())
    return folder, records.seconds.tolist()


@pytest.fixture
def folder(printed, tmp_path):
    folder = shutil.copytree(printed[0], tmp_path / "softmax")
    rows = [f"{at}.py,{seconds}" for at, seconds in enumerate(printed[1])]
    (folder / "times.csv").write_text("\n".join(["program,seconds", *rows]))
    return folder


@pytest.mark.slow
def test_features_train_rank_and_eval(folder, printed, cli, tmp_path):
    assert cli("features", folder, "-o", tmp_path / "features.parquet").returncode == 0
    table = pd.read_parquet(tmp_path / "features.parquet")
    assert table.groupby("candidate").seconds.first().tolist() == printed[1]
    assert set(table.workload) == {"softmax"} and "znver" in table.target[0]
    assert cli("train", tmp_path / "features.parquet", "-o", tmp_path / "own.model").returncode == 0
    ranked = json.loads(cli("rank", folder, "--model", tmp_path / "own.model", "--json").stdout)
    texts = [(folder / f"{at}.py").read_text() for at in range(6)]
    scores = Ranker.load(tmp_path / "own.model").predict(texts, table.target[0])
    assert [row["score"] for row in sorted(ranked, key=lambda row: row["line"])] == pytest.approx(scores)
    assert json.loads(cli("eval", folder / "times.csv", "--json").stdout)["mean"]["spearman"] > 0.5


def test_a_table_as_a_spreadsheet_saves_it(folder):
    text = "\ufeffProgram ; ms ;workload;\r\n0.py;1,5;a;\r\n;;;\r\n.\\1.py;FAILED;a;\r\n2.py;;b;\r\n"
    (folder / "times.csv").write_bytes(text.encode())
    records = Dataset.read(folder, workers=1).records
    assert records.seconds.fillna(0).tolist() == [0.0015, 0, 0] and records.line.tolist() == [2, 4, 5]
    assert records.workload.tolist() == ["a", "a", "b"] and records.blameless.tolist() == [False, False, True]


def test_columns_and_a_title_of_the_users_own_are_passed_over(folder):
    text = "My times\nnote;program;file;ms;why, when, who;note;devices\n;0.py;x;4,12;a, b;c;zen\n"
    (folder / "times.csv").write_text(text)
    with pytest.warns(UserWarning, match="'devices' is not read"):
        records = timetable.read(folder / "times.csv", "")
    assert records[["seconds", "source", "line"]].values.tolist() == [[0.00412, str(folder / "0.py"), 3]]


def test_a_name_is_the_same_however_its_accents_are_stored(folder):
    (folder / "times.csv").write_text(
        "program,ms,workload\n0.py,1,\xe9\n1.py,1,e\u0301\n2.py,1,\xc9", "utf-8"
    )
    with pytest.warns(UserWarning, match="count as two workloads"):
        assert timetable.read(folder / "times.csv", "").workload.tolist() == ["\xe9", "\xe9", "\xc9"]


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("program,seconds\n0.py,1\nlost.py,1", "row 3: there is no program"),
        ("program,time\n0.py,1", "one of seconds, ms, us. It has program, time"),
        ("program,seconds,ms\n0.py,1,1", "row 1: it needs the column program, and one of"),
        ("program,seconds\n0.py,fast", "row 2: seconds is 'fast'"),
        ("program,seconds\n0.py,-1", "row 2: seconds is '-1'"),
        ("program,seconds\n0.py,0", "row 2: seconds is '0'"),
        ("program,seconds\n0.py,1,5", "row 2: it has a cell under no column"),
        ("program,seconds,target\n0.py,1,abacus", "row 2: 'abacus' is not a target"),
        ("program,seconds\n0.py,1\ntimes.csv,1", "times.csv: it holds no @T.prim_func"),
        ("program,seconds\n", "it lists no programs"),
    ],
)
def test_a_mistake_gets_one_line_with_the_file_and_the_row(text, complaint, folder, cli):
    (folder / "times.csv").write_text(text)
    done = cli("rank", folder, "--workers", 1)
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert str(folder / "times.csv") in done.stderr and complaint in done.stderr


def test_programs_that_were_never_run_are_ranked_as_such(folder, cli):
    (folder / "times.csv").write_text("program,seconds\n0.py,\n1.py,failed")
    shown = cli("rank", folder, "--workers", 1).stdout
    assert (shown.count("not run"), shown.count("failed")) == (1, 1)
    (folder / "times.csv").unlink()
    assert "List them in a times.csv" in cli("rank", folder).stderr


def test_a_changed_program_is_read_again(folder):
    (folder / "times.csv").write_text("program,seconds\n0.py,1\n1.py,2")
    ranker = Ranker.pretrained({"kind": "llvm", "mcpu": "znver3"})
    before = ranker.predict_log(Dataset.read(folder, workers=1))
    shutil.copy(folder / "1.py", folder / "0.py")
    assert (
        before[0] != before[1]
        and ranker.predict_log(Dataset.read(folder, workers=1)).tolist() == [before[1]] * 2
    )


def test_a_log_beside_a_csv_of_the_users_is_still_a_log(tmp_path):
    folder = shutil.copytree(tuning_logs.samples_dir() / "softmax_256x512", tmp_path / "log")
    (folder / "mine.csv").write_text("anything\n")
    assert len(Dataset.read(folder)) == 40
