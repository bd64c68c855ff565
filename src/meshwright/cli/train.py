"""`meshwright train`."""

from typing import Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_batch, print_result
from meshwright.compat.mtj.config import refuse_v2
from meshwright.config.load import preset_names, train_config
from meshwright.config.overrides import parse_overrides
from meshwright.config.run import RunConfig
from meshwright.errors import InputError

_MTJ = "mesh-transformer-jax"


def train(
    config: Annotated[
        str | None,
        Argument(metavar="CONFIG", help=f"A TOML, YAML or JSON file, or one of: {', '.join(preset_names())}."),
    ] = None,
    settings: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as data.path=corpus/ steps=100.")
    ] = None,
    more_settings: options.MoreSettings = None,
    out: options.Out = None,
    mtj_config: Annotated[
        str | None, Option("--config", metavar="FILE", help="In place of CONFIG.", rich_help_panel=_MTJ)
    ] = None,
    tune_model_path: Annotated[
        str | None, Option(metavar="CKPT", help="Fine-tune this checkpoint, from step 0.", rich_help_panel=_MTJ)
    ] = None,
    fresh_opt: Annotated[
        bool, Option("--fresh-opt", help="Leave the checkpoint's Adam moments behind.", rich_help_panel=_MTJ)
    ] = False,
    version: Annotated[int, Option(hidden=True)] = 1,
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
    if version != 1:
        raise refuse_v2(f"--version {version} asks for")
    source, *rest = [each for each in (mtj_config, config, *(settings or ())) if each is not None] or [None]
    if source is None:
        raise InputError("train needs a config.", f"Name a file, or one of: {', '.join(preset_names())}.")
    overrides = parse_overrides(filter(None, [*rest, *(more_settings or ())])) | ({"mesh": mesh} if mesh else {})
    resolved = train_config(source, overrides, tune_model_path, fresh_opt)
    train_and_print(resolved, out, overwrite, show_step if show_batch else None, platform, cpu_devices, json)


def train_and_print(
    config: RunConfig,
    out: str | None,
    overwrite: bool,
    shown_step: int | None,
    platform: str | None,
    cpu_devices: int | None,
    json: bool,
) -> None:
    from meshwright import api, registry
    from meshwright.parallel.hosts import is_leader

    if shown_step is not None:
        print_batch(api.preview_batch(config, shown_step, None if overwrite else out), json)
        return
    result = api.run_config(config, out, overwrite, platform, cpu_devices)
    if is_leader():
        print_result(result, registry.family_named(result.recipe), json)
