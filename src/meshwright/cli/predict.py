"""`meshwright predict`."""

import dataclasses
from typing import Annotated

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.config import parse_overrides


def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A classifier's run, or one of timm's CoAtNets.")],
    data: Annotated[list[str], Argument(metavar="PICTURES...", help="Files, folders, or any data that train takes.")],
    top: Annotated[int, Option(help="Classes to give for each picture.")] = 3,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as data.image_size=384.")
    ] = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Label pictures with an image classifier."""
    given = parse_overrides(settings or [])
    predictions = meshwright.predict(
        model, data, top=top, settings=given, dtype=dtype, mesh=mesh, platform=platform, cpu_devices=cpu_devices
    )
    if json:
        print_json({"predictions": [dataclasses.asdict(each) for each in predictions]})
        return
    for each in predictions:
        best, *others = [f"{name} {odds:.1%}" for name, odds in each.top.items()] or [f"unreadable: {each.error}"]
        print_text(
            f"{each.file}  ", (best, "red" if each.error else "bold"), ("".join(f", {one}" for one in others), "dim")
        )
