"""report.html: a run's curves, samples and settings on one page that needs no network and no script."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from meshwright.files import write_text
from meshwright.terminal import per_second
from meshwright.training.run_folder import RunFolder

_MAX_POINTS = 400
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 448, 10, 205
_CHARTS = (
    ("Loss", {"loss": "training", "validation_loss": "held out"}),
    ("Held-out accuracy", {"validation_top1": "top 1", "validation_top5": "top 5"}),
    ("Tokens a second", {"tokens_per_second": ""}),
    ("Examples a second", {"examples_per_second": ""}),
    ("Learning rate", {"learning_rate": ""}),
    ("Gradient norm, before clipping", {"grad_norm": ""}),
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
        if self.ticks[-1] < 0.01:
            return [
                (self(tick), f"{tick:.1e}".replace(".0", "").replace("e-0", "e-") if tick else "0")
                for tick in self.ticks
            ]
        return [(self(tick), f"{tick:,.0f}" if tick >= 1000 else f"{tick:.5g}") for tick in self.ticks]


def _thinned(points: Sequence[tuple[float, float]]) -> np.ndarray:
    """A long run is drawn as means over neighbouring steps."""
    return np.array([part.mean(0) for part in np.array_split(np.array(points), min(len(points), _MAX_POINTS))])


def _chart(title: str, lines: dict[str, np.ndarray], last_step: int) -> dict[str, Any]:
    values = np.concatenate([points[:, 1] for points in lines.values()])
    x = _Scale.covering(0, last_step, _LEFT, _RIGHT, finest=1)
    y = _Scale.covering(values.min() if title == "Loss" else 0, values.max(), _BOTTOM, _TOP)
    drawn = [
        {"label": label, "points": [(x(step), y(value)) for step, value in points]} for label, points in lines.items()
    ]
    return {"title": title, "lines": drawn, "x": x.labels(), "y": y.labels()}


def write_report(run: RunFolder) -> None:
    (config, _), summary = run.read(), run.read_summary()
    before = summary.get("before", {})
    series: dict[str, list[tuple[float, float]]] = {key: [] for _, keys in _CHARTS for key in keys}
    last: dict[str, Any] = {"step": config.first_step, **before}
    for record in (last.copy(), *run.read_metrics()):
        last |= record
        for key, points in series.items():
            if record.get(key) is not None:
                points.append((record["step"], record[key]))
    charts = [
        _chart(title, lines, last["step"])
        for title, keys in _CHARTS
        if (lines := {label: _thinned(series[key]) for key, label in keys.items() if series[key]})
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
        before=before,
        speed=float(np.median(speeds)) if speeds else None,
        unit=unit,
        per_second=per_second,
        summary=summary,
        exhibits=[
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
