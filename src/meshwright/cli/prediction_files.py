"""The files that `predict --out` writes: a table, JSON lines, or a page of thumbnails."""

import base64
import contextlib
import csv
import dataclasses
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from meshwright.errors import InputError, Unreadable
from meshwright.io.files import write_text
from meshwright.io.terminal import counted, warn, working

if TYPE_CHECKING:
    from meshwright.models.media.embeddings import Match
    from meshwright.models.media.encoder import MediaEncoder
    from meshwright.models.media.jobs import Predicted, Searched

_SUFFIXES = (".csv", ".jsonl", ".html", ".npz")
_MOST_THUMBNAILS = 500
_THUMBNAIL_SIDE = 256


class _Card(NamedTuple):
    item: Any  # None if there is nothing to show.
    title: str
    details: str
    file: str


def check_destination(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in _SUFFIXES or out.is_dir():
        raise InputError(
            f"{out} is not the name of an .npz file, or of a .csv, .jsonl or .html one.",
            "Write it as in --out results.csv, or for embeddings --out embeddings.npz",
        )
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists.", "Choose another --out, or pass --overwrite.")
    out.parent.mkdir(parents=True, exist_ok=True)


def write_predictions(out: Path, found: "Predicted", encoder: "MediaEncoder") -> None:
    predictions = found.predictions
    if out.suffix.lower() == ".jsonl":
        return _write_lines(out, [dataclasses.asdict(each) for each in predictions])
    if out.suffix.lower() == ".html":
        sections: dict[str, list[_Card]] = {}
        for row, each in sorted(enumerate(predictions), key=lambda pair: (pair[1].label is None, pair[1].label or "")):
            best, *others = [f"{name} {probability:.0%}" for name, probability in each.top.items()] or [str(each.error)]
            card = _Card(None if each.error else found.items[row], best, ", ".join(others), each.file)
            headings = [each.label or "Unreadable"] if each.labels is None else each.labels or ["No label"]
            for heading in headings:
                sections.setdefault(heading, []).append(card)
        return _write_page(out, "Labels", sections, encoder)
    rows = []
    for each in predictions:
        cells: dict[str, Any] = {"file": each.file, "label": each.label, "probability": each.probability}
        if each.labels is not None:
            cells["labels"] = ";".join(each.labels)
        for rank, (name, probability) in enumerate(list(each.top.items())[1:], 2):
            cells.update({f"label_{rank}": name, f"probability_{rank}": probability})
        rows.append(cells | {"error": each.error})
    return _write_table(out, rows, ["file"])


def write_matches(out: Path, found: "Searched", encoder: "MediaEncoder") -> None:
    if out.suffix.lower() == ".html":
        sections = {
            sentence: [_Card(found.items.get(each) or _saved_item(each, encoder), *_of_match(each)) for each in matches]
            for sentence, matches in found.matches.items()
        }
        return _write_page(out, "Search", sections, encoder)
    rows = [
        {"sentence": sentence, "rank": rank, **dataclasses.asdict(each)}
        for sentence, matches in found.matches.items()
        for rank, each in enumerate(matches, 1)
    ]
    return _write_lines(out, rows) if out.suffix.lower() == ".jsonl" else _write_table(out, rows, ["sentence"])


def _of_match(match: "Match") -> tuple[str, str, str]:
    return f"{match.score:.3f}", "" if match.start is None else f"{match.start:.1f} to {match.end:.1f} s", match.file


def _saved_item(match: "Match", encoder: "MediaEncoder") -> Any:
    """Saved embeddings have only a name for it, and the file may have gone."""
    with contextlib.suppress(Unreadable):
        item = encoder.whole_file(Path(match.file), match.file)
        return item if match.start is None else item._replace(start=match.start, end=match.end)
    return None


def _write_lines(out: Path, rows: Sequence[dict[str, Any]]) -> None:
    write_text(out, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run such a cell as a formula."""
    is_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if is_formula else cell


def _write_table(out: Path, rows: Sequence[dict[str, Any]], first: list[str]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*first, *(name for row in rows for name in row)])))
    writer.writeheader()
    writer.writerows({name: _as_text(cell) for name, cell in row.items()} for row in rows)
    content = text.getvalue()
    write_text(out, content if content.isascii() else f"\ufeff{content}")  # Without the mark, Excel misreads UTF-8.


def _thumbnail(item: Any, encoder: "MediaEncoder") -> str | None:
    """As a JPEG in base64."""
    from PIL import Image

    if item is None:
        return None
    file = io.BytesIO()
    try:
        Image.fromarray(encoder.thumbnail(item, _THUMBNAIL_SIDE)).save(file, "JPEG", quality=80)
    except Unreadable:
        return None
    return base64.b64encode(file.getvalue()).decode()


def _write_page(out: Path, title: str, sections: dict[str, list[_Card]], encoder: "MediaEncoder") -> None:
    from meshwright.data.images.checking import each_of

    is_long = sum(map(len, sections.values())) > _MOST_THUMBNAILS
    most = max(1, _MOST_THUMBNAILS // len(sections)) if is_long else _MOST_THUMBNAILS
    shown: list[dict[str, Any]] = []
    with working("Writing", "the thumbnails"):
        for heading, cards in sections.items():
            pictures = each_of(lambda card: _thumbnail(card.item, encoder), cards[:most], encoded=True)
            shown.append({"heading": heading, "count": len(cards), "cards": list(zip(cards, pictures, strict=False))})
    if missing := [card.file for each in shown for card, jpeg in each["cards"] if not (jpeg or card.item)]:
        warn(f"The page has no picture of {counted(len(missing), 'file')}, such as {missing[0]}.")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("meshwright.cli", "."), autoescape=True, trim_blocks=True
    )
    write_text(
        out,
        environment.get_template("thumbnails.html.jinja").render(title=title, model=encoder.model.name, sections=shown),
    )
