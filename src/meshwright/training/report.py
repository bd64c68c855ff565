"""report.html: a run's curves, samples and settings on one page that needs no network and no script."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from meshwright.io.files import write_text
from meshwright.io.terminal import per_second
from meshwright.store.run_folder import RunFolder

_MAX_POINTS = 400
_LEFT = 58
_RIGHT = 448
_TOP = 10
_BOTTOM = 205
_CHARTS = (
    ("Loss", {"loss": "training", "validation_loss": "held out"}),
    ("Held-out accuracy", {"validation_top1": "top 1", "validation_top5": "top 5"}),
    ("Tokens a second", {"tokens_per_second": ""}),
    ("Examples a second", {"examples_per_second": ""}),
    ("Learning rate", {"learning_rate": ""}),
    ("Gradient norm, before clipping", {"grad_norm": ""}),
    ("Load of a layer's busiest expert, where 1 is even", {"busiest_expert": ""}),
)


@dataclass(frozen=True)
class _Scale:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(cls, low: float, high: float, start: float, end: float, finest: float = 0) -> "_Scale":
        rough = max((high - low) / 5 or abs(high) / 5 or 1, finest)
        power = 10 ** math.floor(math.log10(rough))
        unit = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
        first = math.floor(low / unit + 1e-6)
        return cls(
            [unit * each for each in range(first, max(first + 1, math.ceil(high / unit - 1e-6)) + 1)],
            start,
            end,
        )

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)

    def labels(self) -> list[tuple[float, str]]:
        return [(self(tick), _label(tick, self.ticks)) for tick in self.ticks]


def _label(tick: float, ticks: Sequence[float]) -> str:
    """Short enough for the margin, with all the digits that tell it from its neighbours."""
    largest = max(abs(ticks[0]), abs(ticks[-1]))
    if not tick:
        return "0"
    if not 0.01 <= largest < 1e15:
        return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{tick:.4e}")
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if largest >= max(size, 1e5):
            return f"{tick / size:.9g}{letter}"
    return f"{tick:,.9g}"


def _line(label: str, points: Sequence[tuple[float, float]], x: _Scale, y: _Scale) -> dict[str, Any]:
    """A long run is drawn as means over neighbouring steps, in front of their extremes, so that no spike is hidden."""
    parts = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    extremes = [part[row] for part in parts for row in sorted({part[:, 1].argmin(), part[:, 1].argmax()})]
    return {
        "label": label,
        "points": [(x(step), y(value)) for step, value in (part.mean(0) for part in parts)],
        "extremes": [(x(step), y(value)) for step, value in extremes] if len(points) > _MAX_POINTS else [],
    }


def _chart(title: str, lines: dict[str, list[tuple[float, float]]], last_step: int) -> dict[str, Any]:
    values = [value for points in lines.values() for _, value in points]
    x = _Scale.covering(0, last_step, _LEFT, _RIGHT, finest=1)
    y = _Scale.covering(min(values) if title == "Loss" else 0, max(values), _BOTTOM, _TOP, finest=1e-4 * max(values))
    drawn = [_line(label, points, x, y) for label, points in lines.items()]
    return {"title": title, "lines": drawn, "x": x.labels(), "y": y.labels()}


def _held_out(losses: Sequence[tuple[float, float]], first_step: int) -> dict[str, Any]:
    """The held-out loss before training, the latest since, and the lowest, each as a step and a value."""
    since = [each for each in losses if each[0] > first_step]
    return {
        "before": next((each for each in losses if each[0] == first_step), None),
        "latest": since[-1] if since else None,
        "lowest": min(losses, key=lambda each: each[1], default=None),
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
    before = summary.get("before", {})
    series: dict[str, list[tuple[float, float]]] = {key: [] for _, keys in _CHARTS for key in keys}
    last: dict[str, Any] = {"step": config.first_step, **before}
    for record in (last.copy(), *run.read_metrics()):
        last |= record
        for key, points in series.items():
            if record.get(key) is not None and math.isfinite(record[key]):
                points.append((record["step"], record[key]))
    charts = [
        _chart(title, lines, last["step"])
        for title, keys in _CHARTS
        if (lines := {label: series[key] for key, label in keys.items() if series[key]})
    ]
    samples: dict[str, dict[str, str]] = {}
    for moment in ("before", "after"):
        for sample in summary.get(moment, {}).get("samples", []):
            samples.setdefault(sample["prompt"], {})[moment] = sample["text"]
    unit = "examples" if series["examples_per_second"] else "tokens"
    speeds = [speed for _, speed in series[f"{unit}_per_second"]]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshwright.training", "."), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("report.html.jinja").render(
        name=run.name,
        steps=config.steps,
        last=last,
        held_out=_held_out(series["validation_loss"], config.first_step),
        top1=next(reversed(series["validation_top1"]), None),
        checkpoint=run.checkpoints.latest(),
        training_rose=_training_rose(series["loss"]),
        speed=float(np.median(speeds)) if speeds else None,
        unit=unit,
        per_second=per_second,
        summary=summary,
        figures=[
            *before.get("exhibits", []),
            *summary.get("during", []),
            *summary.get("after", {}).get("exhibits", []),
        ],
        charts=charts,
        frame={"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        samples=samples,
        settings=json.dumps(config.model_dump(), indent=2, ensure_ascii=False),
    )
    write_text(run.report_file, page)
