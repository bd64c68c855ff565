"""`meshwright demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from meshwright.cli import options
from meshwright.cli.train import train_and_print
from meshwright.config.load import finetune_config

_TEXT = Path(__file__).with_name("lighthouse.txt")
_SETTINGS = {"data.validation_fraction": 0.15, "samples.prompts": ["Night 52."], "samples.max_tokens": 70}


def demo(
    out: options.Out = "runs/demo",
    model: Annotated[str, Option(help="The model to start from.")] = "HuggingFaceTB/SmolLM2-135M",
    overwrite: options.Overwrite = False,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Teach a small model to write an invented lighthouse log, in a few minutes on a laptop."""
    flags = {"steps": 18, "batch_size": 4, "seq_len": 128, "lr": 1.5e-3, "lora": 16, "mesh": mesh}
    config = finetune_config(model, [str(_TEXT)], flags, _SETTINGS)
    train_and_print(config, out, overwrite, None, platform, cpu_devices, json)
