"""`meshwright predict`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.config.overrides import parse_overrides

_VATT = "A pretrained VATT"


def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A classifier's or VATT's run, or one of timm's CoAtNets.")],
    data: Annotated[
        list[str] | None, Argument(metavar="FILE...", help="Images, clips, folders, or any data that train takes.")
    ] = None,
    top: Annotated[int, Option(help="Classes to give for each file, or clips for each sentence.")] = 3,
    text: Annotated[
        list[str] | None,
        Option(metavar="SENTENCE", help="Find the clips that match. Repeatable.", rich_help_panel=_VATT),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.npz", help="Write the embeddings.", rich_help_panel=_VATT)] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.", rich_help_panel=_VATT)] = False,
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
    """Label images or clips with a classifier, or embed and search clips with a pretrained VATT."""
    from meshwright.cli.embedding_output import check_destination, show
    from meshwright.registry import gives_embeddings

    given: Any = {"settings": parse_overrides(settings or []), "dtype": dtype, "mesh": mesh}
    given |= {"platform": platform, "cpu_devices": cpu_devices}
    if (text or out or gives_embeddings(model)) and top > 0:
        if out:
            check_destination(out, overwrite)
        show(meshwright.embed(model, data or (), sentences=text or (), **given), top, out, json)
        return
    predictions = meshwright.predict(model, data or (), top=top, **given)
    if json:
        print_json({"predictions": [dataclasses.asdict(each) for each in predictions]})
        return
    for each in predictions:
        best, *others = [f"{name} {probability:.1%}" for name, probability in each.top.items()] or [
            f"unreadable: {each.error}"
        ]
        print_text(
            f"{each.file}  ", (best, "red" if each.error else "bold"), ("".join(f", {one}" for one in others), "dim")
        )
