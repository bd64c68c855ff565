"""Turns a config into its recipe, and hands that to the loop."""

from pathlib import Path

from meshwright.config import Config
from meshwright.errors import InputError
from meshwright.recipes.language.recipe import LanguageRecipe
from meshwright.runtime.devices import Hardware
from meshwright.runtime.mesh import parse_mesh
from meshwright.training.metrics import check_wandb
from meshwright.training.run_folder import RunFolder
from meshwright.training.session import TrainResult, run_recipe


def start(config: Config, out: str | Path, overwrite: bool, hardware: Hardware) -> TrainResult:
    run = RunFolder(out)
    if config.mesh:
        parse_mesh(config.mesh, len(hardware.devices))
    check_wandb(config)
    for read in filter(None, (config.model.path, config.model.tokenizer, config.data.chat_template)):
        if Path(read).expanduser().resolve().is_relative_to(run.path.resolve()):
            raise InputError(f"{read} would be both read and written.", "Give --out a new folder.")
    with run.claimed():
        # On a CPU a scan copies every layer's weights; elsewhere it saves minutes of compiling.
        # A checkpoint holds its layers one way or the other, so a run keeps its first choice.
        stored = run.read()[0].compute.scan if run.exists() and not overwrite else None
        recipe = LanguageRecipe(config, scan=hardware.platform != "cpu" if stored is None else stored)
        return run_recipe(recipe, hardware, run, overwrite)
