"""What `predict` does with a pretrained VATT's embeddings: saves them, searches them, or prints them."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError
from meshwright.io.files import replacing
from meshwright.io.terminal import counted

if TYPE_CHECKING:
    from meshwright import Embeddings


def check_destination(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise InputError(f"{out} is not the name of an .npz file.", "Write it as in --out embeddings.npz")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists.", "Choose another --out, or pass --overwrite.")
    out.parent.mkdir(parents=True, exist_ok=True)


def _matches(found: "Embeddings", top: int) -> dict[str, list[dict[str, Any]]]:
    rows = np.flatnonzero(found.video_for_text.any(1))
    return {
        sentence: [
            {"file": found.files[row], "start": found.starts[row], "end": found.ends[row], "score": float(scores[row])}
            for row in rows[(-scores[rows]).argsort(kind="stable")[:top]]
        ]
        for sentence, scores in zip(found.sentences, found.text @ found.video_for_text.T, strict=True)
    }


def show(found: "Embeddings", top: int, out: Path | None, as_json: bool) -> None:
    arrays: dict[str, Any] = {each.name: getattr(found, each.name) for each in dataclasses.fields(found)}
    result = {"unreadable": arrays.pop("unreadable"), "matches": _matches(found, top) if found.files else {}}
    if out:
        with replacing(out) as file:
            np.savez(file, format_version=1, **arrays)
    if as_json:
        listed = {name: np.asarray(each).tolist() for name, each in arrays.items() if not (out or result["matches"])}
        print_json(result | listed | ({"out": out} if out else {}))
        return
    for sentence, matches in result["matches"].items():
        print_text((sentence, "bold"))
        for each in matches:
            print_text(f"  {each['score']:5.2f}  {each['file']}  ", (f"{each['start']:.1f}-{each['end']:.1f} s", "dim"))
    count = f"{counted(len(found.files), 'clip')} and {counted(len(found.sentences), 'sentence')}"
    if out:
        print_text(f"Wrote the embeddings of {count} to {out}")
    elif not result["matches"]:
        print_text(f'Embedded {count}. Add --out FILE.npz or --json to keep the vectors, or --text "..." to search.')
