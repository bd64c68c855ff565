"""`meshwright export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text


def export(
    model: options.Model,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    format: Annotated[str, Option(metavar="hf|peft", help="The whole model, or a LoRA run's adapters.")] = "hf",
    dtype: Annotated[str, Option(metavar="TYPE", help="float32, bfloat16 or float16.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export in DIR.")] = False,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a folder that transformers or PEFT loads. This needs no mesh, and runs on the CPU."""
    from meshwright.runtime.devices import find_hardware

    find_hardware(platform or "cpu", cpu_devices)  # By default, leaves the accelerators to a run in progress.
    path = meshwright.export(model, folder, format=format, dtype=dtype, overwrite=overwrite)
    files = sorted(each.name for each in path.iterdir())
    if json:
        print_json({"path": path, "format": format.lower(), "dtype": dtype.lower(), "files": files})
    else:
        print_text(f"Wrote {folder}: {', '.join(files)}")
