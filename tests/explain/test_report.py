import base64
import json
from html.parser import HTMLParser
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import costmodel
import tuning_logs
from tircost import plots
from tircost.tuning.display import result_html

Figure = pytest.importorskip("matplotlib.figure").Figure
HOSTILE = '<img src=x onerror="alert(1)">$\\x$'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def pictures(self):
        assert not {tag for tag, _ in self.tags} & {"script", "link", "iframe"}
        assert all(attrs["href"].startswith("#") for _, attrs in self.tags if "href" in attrs)
        sources = [attrs["src"].split(",") for tag, attrs in self.tags if tag == "img"]
        assert all(source[0] == "data:image/svg+xml;base64" for source in sources)
        return ["".join(ElementTree.fromstring(base64.b64decode(source[1])).itertext()) for source in sources]


@pytest.fixture(scope="module")
def hostile(matmul, tmp_path_factory):
    """A log whose folder, device and cause of failure are markup, beside an Ansor log whose name is."""
    folder = tmp_path_factory.mktemp("report") / HOSTILE
    writer, row = tuning_logs.Writer(folder, HOSTILE), matmul.records.iloc[0]
    for trace, seconds in zip(matmul.steps(range(4)), (3e-3, None, 1e-3, 2e-3), strict=True):
        writer.add(
            matmul.module(row["workload"]),
            trace,
            row["target"],
            seconds and [seconds],
            None if seconds else HOSTILE,
        )
    (folder / "ansor.json").write_text(
        json.dumps({"i": [[json.dumps([HOSTILE]), "llvm"], [[], []]], "r": [[1e10], 2]})
    )
    return folder


def test_the_page_is_whole_self_contained_and_escaped(cli, hostile, model, tmp_path):
    result = cli("report", hostile, "-o", tmp_path / "report.html", "--model", model, "--json")
    assert [row["best_seconds"] for row in json.loads(result.stdout)["workloads"]] == [0.001, None]
    page = Page((tmp_path / "report.html").read_text())
    failures, importance, curve, scatter = page.pictures()
    assert HOSTILE in failures and "host compile error" in failures
    assert "error removed" in importance and "Trials" in curve and "Spearman" in scatter
    assert f"{hostile}/database_tuning_record.json:3" in page.text
    assert "@T.prim_func" in page.text and "Every record failed" in page.text


def test_it_overwrites_no_log(cli, hostile):
    result = cli("report", hostile, "-o", hostile / "ansor.json")
    assert result.returncode == 2 and "also an input" in result.stderr


@pytest.mark.slow
def test_plots_take_and_return_axes(matmul, ranker):
    explanation = costmodel.explain(matmul, "worst", "best", ranker=ranker)
    axes = Figure().subplots(6)
    seconds = matmul.records["seconds"]
    assert plots.tuning_curve(matmul, axes[0]) is axes[0]
    assert list(axes[0].lines[0].get_ydata()) == list(seconds.cummin())
    assert plots.predicted_against_measured(matmul, -np.log(seconds), axes[1]) is axes[1]
    assert np.allclose(*axes[1].collections[0].get_offsets().T)
    assert plots.failures(matmul, axes[2]) is axes[2]
    assert (
        plots.importance(ranker, axes[3]).get_yticklabels()[0].get_text()[:20]
        == ranker.importance().index[0][:20]
    )
    assert [bar.get_width() for bar in plots.contributions(explanation, axes[4]).patches] == list(
        explanation.drivers()["effect"]
    )
    assert (
        plots.roofline(explanation, axes[5]).lines[-1].get_ydata()[0]
        == explanation.candidates[1].roofline.gflops
    )


def test_logs_and_results_display_in_jupyter(hostile, matmul):
    log = tuning_logs.read(hostile)
    page = Page(log._repr_html_())
    assert HOSTILE in page.text and "5 records" in page.text and not page.pictures()
    result = SimpleNamespace(
        name=HOSTILE,
        target='{"kind": "llvm"}',
        work_dir=hostile,
        seconds=0.001,
        gflops=33.5,
        trials=4,
        log=log,
        failures={"timeout": 1},
        checked=True,
        check="matches",
        stopped_by="trials",
        reason=None,
        rule="cpu",
        variant=None,
        schedule=next(matmul.schedules()),
    )
    page = Page(result_html(result))
    assert HOSTILE in page.text and "1 ms" in page.text and len(page.pictures()) == 1
