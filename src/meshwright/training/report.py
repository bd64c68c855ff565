"""report.html: a run's curves, samples and settings on one page that needs no network and no script."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright.config.run import RunConfig
from meshwright.io.files import write_text
from meshwright.store.best import is_better
from meshwright.store.run_folder import RunFolder
from meshwright.training.charts import Series, by_chart, chart, read_series, render
from meshwright.training.validation import PREFIX

_MOSTLY = 0.9
_PAST_ITS_BEST = 0.02  # A smaller change than this share may be noise.


def run_series(run: RunFolder, config: RunConfig) -> tuple[Series, dict[str, Any]]:
    """All that it logged, from before training on, and the latest value of each."""
    last: dict[str, Any] = {"step": config.first_step, **run.read_summary().get("before", {})}

    def records() -> Any:
        yield last.copy()
        for record in run.read_metrics():
            last.update(record)
            yield record

    return read_series(records()), last


def median_speed(series: Series) -> tuple[float | None, str]:
    """With the unit that it counts each second."""
    unit = "examples" if "examples_per_second" in series else "tokens"
    speeds = [speed for _, speed in series.get(f"{unit}_per_second", [])]
    return float(np.median(speeds)) if speeds else None, unit


def _held_out(metric: str, series: Series, first_step: int) -> dict[str, Any]:
    """A metric before training, the latest since, and the best, each as a step and a value."""
    points = series.get(metric, [])
    before = next((each for each in points if each[0] == first_step), None)
    latest = points[-1] if points and points[-1][0] > first_step else None
    best = (min if metric.endswith("loss") else max)(points, key=lambda each: each[1], default=None)
    return {
        "name": metric.removeprefix(PREFIX),
        "verb": ("rose", "risen") if metric.endswith("loss") else ("fell", "fallen"),
        "before": before,
        "latest": latest,
        "best": best,
        "is_worse": bool(before and latest and is_better(metric, before[1], latest[1])),
        "is_past_its_best": bool(best and latest and abs(latest[1] - best[1]) > _PAST_ITS_BEST * abs(best[1])),
    }


def _training_rose(losses: Sequence[tuple[float, float]]) -> tuple[float, float] | None:
    """The mean losses of the first and the last tenth of the steps, if the last is clearly higher."""
    count = max(1, len(losses) // 10)
    if len(losses) < 2:
        return None
    first, last = (float(np.mean([loss for _, loss in part])) for part in (losses[:count], losses[-count:]))
    # A diffusion model's loss swings widely from step to step. The median keeps a real blow-up out of that estimate.
    changes = np.diff([loss for _, loss in losses])
    standard_error = 1.48 * np.median(np.abs(changes - np.median(changes))) / math.sqrt(count)
    return (first, last) if last - first > max(0.1 * first, 3 * standard_error) else None


def write_report(run: RunFolder) -> None:
    config, _ = run.read()
    summary = run.read_summary()
    series, last = run_series(run, config)
    charts = [
        chart(title, {label: series[key] for label, key in keys.items()}, last["step"])
        for title, keys in by_chart(series).items()
    ]
    samples: dict[str, dict[str, str]] = {}
    for moment in ("before", "after"):
        for sample in summary.get(moment, {}).get("samples", []):
            own = samples.setdefault(sample["prompt"], {})
            own |= {moment: sample["text"]} | ({"expected": sample["expected"]} if "expected" in sample else {})
    speed, unit = median_speed(series)
    without_signal = [share for _, share in series.get("groups_without_signal", [])]
    others = [f"{PREFIX}{name}" for name in ("loss", "reward", "accuracy") if f"{PREFIX}{name}" != config.best_metric]
    page = render(
        "report.html.jinja",
        name=run.name,
        steps=config.steps,
        last=last,
        held_out=_held_out(config.best_metric, series, config.first_step),
        other_held_out=[_held_out(metric, series, config.first_step) for metric in others],
        top1=next(reversed(series.get("validation_top1", [])), None),
        checkpoint=run.checkpoints.latest(),
        best_step=run.best_step(),
        training_rose=None if "reward" in series else _training_rose(series.get("loss", [])),
        had_no_signal=bool(without_signal) and np.mean(without_signal) > _MOSTLY,
        speed=speed,
        unit=unit,
        summary=summary,
        figures=[
            *summary.get("before", {}).get("exhibits", []),
            *summary.get("during", []),
            *summary.get("after", {}).get("exhibits", []),
        ],
        charts=charts,
        samples=samples,
        settings=json.dumps(config.model_dump(), indent=2, ensure_ascii=False),
    )
    write_text(run.report_file, page)
