"""Curves of whatever a run logs, laid out for the pages' SVG."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from meshwright.io.terminal import per_second

Series = dict[str, list[tuple[float, float]]]  # Steps and values, by the key in the log.

_MAX_POINTS = 400
_LEFT = 58
_RIGHT = 448
_TOP = 10
_BOTTOM = 205
_FIRST_TITLES = {"reward": "Reward", "loss": "Loss", "top": "Held-out accuracy", "accuracy": "Accuracy"}
_LAST_TITLES = {
    "tokens_per_second": "Tokens a second",
    "examples_per_second": "Examples a second",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "busiest_expert": "Load of a layer's busiest expert, where 1 is even",
}
_TITLES = {
    **_FIRST_TITLES,
    **_LAST_TITLES,
    "kl": "KL divergence from the reference",
    "clipped": "Share of tokens that are clipped",
    "reply_tokens": "Tokens in a reply",
    "replies_cut": "Share of replies that are cut",
    "groups_without_signal": "Share of groups whose rewards are all equal",
}
# Bookkeeping, and another program's names for what is drawn already.
_UNDRAWN = re.compile(
    r"step|time|share_of_peak|input_wait_seconds|packed_rows|micro_.*|trained_.*|train/.*|.*_processed"
)


def read_series(records: Iterable[Mapping[str, Any]]) -> Series:
    series: Series = {}
    for record in records:
        for key, value in record.items():
            if isinstance(value, int | float) and math.isfinite(value) and not _UNDRAWN.fullmatch(key):
                series.setdefault(key, []).append((record["step"], value))
    return series


def by_chart(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """Each chart's title, with the key of each of its lines by their labels. A held-out figure joins its own."""
    charts: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=lambda each: each.startswith("validation_")):
        name = key.removeprefix("validation_")
        label = "held out" if name != key else "training"
        if name in ("top1", "top5"):
            name, label = "top", f"top {name[3:]}"
        elif name.startswith("implicit_reward/"):
            name, label = name.split("/")
        charts.setdefault(name, {})[label] = key
    order = [*_FIRST_TITLES, *(name for name in charts if name not in {**_FIRST_TITLES, **_LAST_TITLES}), *_LAST_TITLES]
    return {_title(name): charts[name] for name in order if name in charts}


def _title(name: str) -> str:
    kind, slash, own = name.partition("/")
    return _TITLES.get(name) or kind.replace("_", " ").capitalize() + (f": {own}" if slash else "")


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


def _line(label: str, colour: int, points: Sequence[tuple[float, float]], x: _Scale, y: _Scale) -> dict[str, Any]:
    """A long run is drawn as means over neighbouring steps, in front of their extremes, so that no spike is hidden."""
    parts = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    extremes = [part[row] for part in parts for row in sorted({part[:, 1].argmin(), part[:, 1].argmax()})]
    return {
        "label": label,
        "colour": colour,
        "points": [(x(step), y(value)) for step, value in (part.mean(0) for part in parts)],
        "extremes": [(x(step), y(value)) for step, value in extremes] if len(points) > _MAX_POINTS else [],
    }


def chart(title: str, lines: Series, last_step: int) -> dict[str, Any]:
    """`lines` are by their labels. One without points keeps its colour, and is not drawn."""
    values = [value for points in lines.values() for _, value in points]
    lowest = min(values) if title.startswith("Loss") else min(0, *values)
    x = _Scale.covering(0, last_step, _LEFT, _RIGHT, finest=1)
    y = _Scale.covering(lowest, max(values), _BOTTOM, _TOP, finest=1e-4 * max(map(abs, values)))
    drawn = [_line(label, colour, points, x, y) for colour, (label, points) in enumerate(lines.items(), 1) if points]
    return {"title": title, "lines": drawn, "x": x.labels(), "y": y.labels()}


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshwright.training", "."), autoescape=True, trim_blocks=True
    )
    frame = {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM}
    return environment.get_template(template).render(frame=frame, per_second=per_second, **values)
