"""`meshwright compare`."""

import dataclasses
import sys
from typing import Annotated

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.io.terminal import printable


def compare(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="The folders of runs, finished or not.")],
    out: Annotated[str, Option(metavar="FILE", help="The page with their curves.")] = "comparison.html",
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Show runs side by side: their results, their curves, and the settings in which they differ."""
    result = meshwright.compare(runs, out=out)
    if json:
        print_json(dataclasses.asdict(result))
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("", *(run["name"] for run in result.runs)):
        table.add_column(Text(printable(heading)), overflow="fold")
    for rows in result.tables().values():
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        table.add_row()
    Console(file=sys.stdout, width=None if sys.stdout.isatty() else 1000).print(table)
    for note in result.notes:
        print_text((note, "yellow"))
    print_text(f"Page: {result.page}")
