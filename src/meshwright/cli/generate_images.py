"""What `generate` does with a diffusion run."""

from pathlib import Path
from typing import Any

import meshwright
from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError


def draw(model: str, prompts: list[Any], out: Path | None, as_json: bool, **options: Any) -> None:
    if not all(isinstance(each, str) for each in prompts):
        raise InputError("An image needs a prompt of plain text.", "Give a PROMPT, or --prompts FILE with one a line.")
    if out is None:
        raise InputError("The images need a folder.", "Add --out samples/")
    drawings = meshwright.draw(model, prompts, out=out, **options)
    if as_json:
        print_json({"pictures": [{"file": each.file, "prompt": each.prompt, **each.settings} for each in drawings]})
        return
    for each in drawings:
        print_text(str(each.file))
