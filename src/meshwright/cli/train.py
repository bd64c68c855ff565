"""`meshwright train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from meshwright.cli import options
from meshwright.cli.output import print_batch, print_result
from meshwright.config import Config, load_config, parse_overrides, preset_names
from meshwright.errors import InputError


def train(
    config: Annotated[
        str,
        Argument(metavar="CONFIG", help=f"A TOML, YAML or JSON file, or one of: {', '.join(preset_names())}."),
    ],
    settings: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.path=corpus/ steps=100.")
    ] = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    show_batch: options.ShowBatch = False,
    show_step: options.ShowStep = 1,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Train as a config file or a preset says, from scratch or from a model."""
    resolved = load_config(config, parse_overrides(settings or []) | ({"mesh": mesh} if mesh else {}))
    run_config(resolved, out, overwrite, show_step if show_batch else None, platform, cpu_devices, json)


def run_config(
    config: Config,
    out: Path | None,
    overwrite: bool,
    shown_step: int | None,
    platform: str | None,
    cpu_devices: int | None,
    json: bool,
) -> None:
    if shown_step is not None:
        from meshwright.recipes.language.preview import preview_batch
        from meshwright.recipes.language.recipe import LanguageRecipe

        print_batch(preview_batch(LanguageRecipe(config, scan=False), shown_step), json)
        return
    if out is None:
        raise InputError("The run needs a folder.", "Add --out runs/NAME")
    from meshwright.recipes.start import start
    from meshwright.runtime.devices import find_hardware

    print_result(start(config, out, overwrite, find_hardware(platform, cpu_devices)), json)
