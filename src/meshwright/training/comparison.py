"""Several runs side by side."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.config.load import flattened
from meshwright.errors import InputError
from meshwright.io.files import write_text
from meshwright.io.terminal import per_second
from meshwright.store.location import Location
from meshwright.store.run_folder import RunFolder
from meshwright.training.charts import Series, by_chart, chart, render
from meshwright.training.report import median_speed, run_series
from meshwright.training.validation import PREFIX, held_out_figures

_MOST_RUNS = 8  # As many as a chart has colours.
_LAST = ("Best", "Speed")  # Of the rows of results.
_OWN_PAGE = "Runs compared · Meshwright</title>"


@dataclass(frozen=True)
class RunComparison:
    """`runs` has each one's results. `settings` has each key in which they differ, with its value in each run."""

    runs: list[dict[str, Any]]
    settings: dict[str, list[Any]]
    notes: list[str]
    page: Path | None

    def tables(self) -> dict[str, list[list[str]]]:
        """As text. A row has its topic, and then a cell for each run."""
        results = [_cells(run) for run in self.runs]
        topics = sorted(dict.fromkeys(topic for each in results for topic in each), key=lambda each: each in _LAST)
        tables = {
            "Results": [[topic, *(each.get(topic, "") for each in results)] for topic in topics],
            "Settings that differ": [[key, *map(_setting_text, values)] for key, values in self.settings.items()],
        }
        return {title: rows for title, rows in tables.items() if rows}


def _setting_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cells(run: dict[str, Any]) -> dict[str, str]:
    cells = {"Steps": f"{run['steps']:,}" + ("" if run["finished"] else ", not finished")}
    if run["loss"] is not None:
        cells["Last training loss"] = f"{run['loss']:.4f}"
    for name, value in run["held_out"].items():
        before = run["held_out_before"].get(name)
        cells[f"Held-out {name}"] = ("" if before is None else f"{before:.4f} → ") + f"{value:.4f}"
    if run["best_step"]:
        cells["Best"] = f"step {run['best_step']:,}: {run['best_by']} {run['best_value']:.4f}"
    if run["speed"]:
        cells["Speed"] = f"{per_second(run['speed'])} {run['unit']}/s"
    return cells


def compare_runs(references: Sequence[str], out: str | Path | None) -> RunComparison:
    if not 1 <= len(references) <= _MOST_RUNS:
        raise InputError(f"There are {len(references):,} runs to compare.", f"Name up to {_MOST_RUNS}.")
    runs = list(map(_open, references))
    page = _checked_page(out) if out else None
    names = _short_names(runs)
    configs, origins = zip(*(run.read() for run in runs), strict=True)
    logs = list(map(run_series, runs, configs))
    results = [_results(name, run, *log) for name, run, log in zip(names, runs, logs, strict=True)]

    settings = [flattened(config.model_dump()) for config in configs]
    values = {key: [each.get(key) for each in settings] for own in settings for key in own}
    differing = {key: each for key, each in values.items() if any(value != each[0] for value in each)}
    notes = []
    if len({origin.get("data") for origin in origins}) > 1:
        notes.append("These runs' data, or the way in which it was cut, differ, so their held-out sets may too.")
    losses = {
        (each.recipe, each.method, own.get("preference.loss")) for each, own in zip(configs, settings, strict=True)
    }
    if len(losses) > 1:
        notes.append("These runs optimise different losses, whose values cannot be compared.")

    comparison = RunComparison(results, differing, notes, page)
    if page:
        charts = _charts(dict(zip(names, (series for series, _ in logs), strict=True)))
        shown = {"runs": results, "notes": notes, "tables": comparison.tables(), "charts": charts}
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, render("comparison.html.jinja", name="Runs compared", **shown))
    return comparison


def _open(reference: str) -> RunFolder:
    location = Location(reference)
    run = location.run
    if location.step is not None:
        raise InputError(f"{reference} is one checkpoint.", f"Name {run.location}, whose best is shown too.")
    if not run.exists():
        raise InputError(f"{reference} is not a run.", "Name the folders that were given as --out.")
    run.fetch_logs()
    return run


def _checked_page(out: str | Path) -> Path:
    page = Path(out).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"{out} cannot name the page.", "Name a file that ends in .html.")
    if page.exists() and _OWN_PAGE.encode() not in page.read_bytes()[:1000]:
        raise InputError(f"{out} exists, and is not an earlier comparison.", "Give --out another name.")
    return page


def _short_names(runs: Sequence[RunFolder]) -> list[str]:
    """As little of their paths as tells them apart."""
    paths = [str(run.location.resolve()) for run in runs]
    if len(set(paths)) < len(paths):
        raise InputError("One run is named twice.", "Name each once.")
    names = [run.name for run in runs]
    shared = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
    return names if len(set(names)) == len(names) else [path[len(shared) :].lstrip("/") for path in paths]


def _results(name: str, run: RunFolder, series: Series, last: dict[str, Any]) -> dict[str, Any]:
    summary = run.read_summary()
    best = run.standing()
    speed, unit = median_speed(series)
    return {
        "name": name,
        "run": str(run.location),
        "steps": last["step"],
        "finished": "after" in summary,
        "loss": last.get("loss"),
        "held_out_before": held_out_figures(summary.get("before", {})),
        "held_out": held_out_figures(last),
        "best_step": best.step,
        "best_by": best.metric.removeprefix(PREFIX),
        "best_value": best.value,
        "speed": speed,
        "unit": unit,
    }


def _charts(logs: dict[str, Series]) -> list[dict[str, Any]]:
    """One for each figure, with a line for each run."""
    last_step = max((int(points[-1][0]) for series in logs.values() for points in series.values()), default=0)
    keys = dict.fromkeys(key for series in logs.values() for key in series)
    return [
        chart(
            title if list(lines) == ["training"] else f"{title}, {label}",
            {name: series.get(key, []) for name, series in logs.items()},
            last_step,
        )
        for title, lines in by_chart(keys).items()
        for label, key in lines.items()
    ]
