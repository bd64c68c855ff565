"""What report.html says of a run that did not go well."""

import html
import json
import re
import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import MeshwrightError
from meshwright.store.run_folder import RunFolder
from meshwright.training.charts import _Scale
from meshwright.training.report import write_report
from tests.support import tiny
from tests.support.interrupting import Crash, after_step, crash

HELD_OUT = {"data.validation_fraction": 0.1, "validate_every": 8}


def words(run):
    return html.unescape(re.sub(r"<[^>]*>", "", (run / "report.html").read_text().partition("<body>")[2]))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: signal.raise_signal(signal.SIGTERM), "Stopped on request, and saved at step 3"),
        (crash, "Failed with Crash"),
    ],
    ids=["stopped", "failed"],
)
def test_an_unfinished_run_gives_its_cause_and_no_figure_for_after(llama, story, tmp_path, monkeypatch, action, cause):
    with monkeypatch.context() as patch, pytest.raises((MeshwrightError, Crash)):
        after_step(patch, 2, action)
        tiny.finetune(llama, story, tmp_path, HELD_OUT, steps=8)
    page = words(tmp_path)
    assert cause in page
    assert "Held-out loss, before training" in page and "→" not in page

    result = tiny.finetune(llama, story, tmp_path, HELD_OUT, steps=8)
    assert cause not in words(tmp_path)
    assert f"Held-out loss{result.validation_loss_before:.3f} → {result.validation_loss:.3f}" in words(tmp_path)


def test_the_page_that_a_killed_run_leaves_says_so(llama, story, tmp_path, monkeypatch):
    pages = []
    after_step(monkeypatch, 2, lambda: pages.append(words(tmp_path)))
    tiny.finetune(llama, story, tmp_path)
    assert "killed without warning" in pages[0] and "Not finished" in pages[0]
    assert "killed without" not in words(tmp_path)


@pytest.fixture(scope="module")
def finished(llama, story, tmp_path_factory):
    return tiny.finetune(llama, story, tmp_path_factory.mktemp("report"), HELD_OUT).run


@pytest.fixture
def rewritten(finished, tmp_path):
    """Gives the run as if it had logged these losses, by step, after a held-out loss of 3."""

    def rewrite(losses, held_out):
        run = RunFolder(shutil.copytree(finished, tmp_path / "run"))
        first = next(run.read_metrics())
        lines = [first | {"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
        for step, loss in held_out.items():
            lines[step - 1]["validation_loss"] = loss
        run.metrics_file.write_text("".join(json.dumps(each) + "\n" for each in lines))
        run.update_summary(before={"validation_loss": 3.0})
        write_report(run)
        return run.path

    return rewrite


@pytest.mark.parametrize(
    ("losses", "held_out", "verdict"),
    [
        ([3, 2, 2, 1], {2: 2.5, 4: 2.0}, None),
        ([3, 2, 2, 1], {2: 2.5, 4: 3.5}, "The model got worse. Its held-out loss rose from 3.000 to 3.500."),
        ([3, 2, 2, 1], {2: 2.0, 4: 2.5}, "The model is past its best. Its held-out loss was 2.000 at step 2,"),
        ([7, 12, 6, 7, 7, 10], {}, None),
        ([3, 3.1, 2.9, 3, 3.1, 40], {}, "Its training loss rose from 3.000 to 40.000."),
        ([3, 4, 5, 6], {}, "The model may have got worse. Its training loss rose from 3.000 to 6.000."),
    ],
)
def test_a_run_that_got_worse_says_so(rewritten, losses, held_out, verdict):
    page = words(rewritten(losses, held_out))
    assert verdict in page if verdict else "The model" not in page


def test_a_spike_of_one_step_in_ten_thousand_is_drawn_at_its_height(rewritten):
    page = (rewritten([2] * 5000 + [10] + [2] * 5000, {}) / "report.html").read_text()
    chart = page[page.index("<svg") : page.index("</svg>")]
    heights = [float(y) for points in re.findall(r'points="([^"]*)"', chart) for y in re.findall(r",([\d.]+)", points)]
    top_of_axis = min(float(y) for y in re.findall(r'<line [^>]*y1="([\d.]+)"', chart))
    assert ">10<" in chart and min(heights) == top_of_axis


@given(st.floats(1e-9, 1e14), st.floats(1.001, 1000))
def test_an_axis_label_is_short_and_is_its_ticks_value(low, ratio):
    scale = _Scale.covering(low, low * ratio, 0, 1)
    for tick, (_, label) in zip(scale.ticks, scale.labels(), strict=True):
        number = label.replace(",", "").translate({ord(each): f"e{3 * power}" for power, each in enumerate("KMBT", 1)})
        assert (float(number), len(label) <= 9) == (pytest.approx(tick), True)
