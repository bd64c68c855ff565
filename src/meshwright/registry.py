"""Where each recipe's code is. It is imported only when wanted, as it may need an extra."""

import importlib
from typing import Any, NamedTuple

from meshwright.errors import InputError, require_extra


class Registered(NamedTuple):
    what: str  # What its runs are, in words.
    commands: str
    extra: str = ""
    modules: tuple[str, ...] = ()


RECIPES = {
    "language": Registered("a language model", "generate, serve, eval, export, finetune and plan"),
    "classify": Registered("an image classifier", "predict, eval, finetune and plan", "vision", ("PIL", "pillow_heif")),
    "contrastive": Registered(
        "a VATT model", "predict, eval, finetune and plan", "video", ("av", "PIL", "pillow_heif")
    ),
    "diffusion": Registered("a diffusion model", "generate, eval, finetune and plan", "vision", ("PIL", "pillow_heif")),
}


def part_of(recipe: str, name: str) -> Any:
    """The module `recipe`, `outline` or `use` of a recipe's package. An outline needs no extra."""
    if name != "outline":
        require_extra(RECIPES[recipe].extra, *RECIPES[recipe].modules)
    return importlib.import_module("meshwright." + _PARTS[name].format(*_PACKAGES[recipe]))


def wrong_kind(name: object, recipe: str, wanted: str) -> InputError:
    return InputError(f"{name} is {RECIPES[recipe].what}, not {wanted}.", f"It works with {RECIPES[recipe].commands}.")


_PARTS = {"recipe": "tasks.{0}.setup", "outline": "tasks.{0}.outline", "use": "models.{1}.inference"}
_PACKAGES = {
    "language": ("next_token", "decoder"),
    "classify": ("classify", "coatnet"),
    "contrastive": ("contrastive", "vatt"),
    "diffusion": ("denoise", "imagen"),
}
