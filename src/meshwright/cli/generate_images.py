"""What `generate` does with a diffusion model."""

from pathlib import Path
from typing import Any

import meshwright
from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError


def draw(model: str, prompts: list[Any] | None, out: Path | None, as_json: bool, **options: Any) -> None:
    if not all(isinstance(each, str) for each in prompts or ()):
        raise InputError("An image needs a prompt of plain text.", "Give a PROMPT, or --prompts FILE with one a line.")
    if out is None:
        from meshwright.registry import LOADER, family_of

        LOADER.open(family_of(model), model)  # A model that cannot be used at all is the first thing to know.
        raise InputError("The images need a folder.", "Add --out samples/")
    drawings = meshwright.draw(model, prompts, out=out, **options)
    if as_json:
        print_json({"pictures": [{"file": each.file, "prompt": each.prompt, **each.settings} for each in drawings]})
        return
    for each in drawings:
        print_text(str(each.file))
