"""`meshwright predict`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.config.overrides import parse_overrides
from meshwright.errors import InputError
from meshwright.io.terminal import counted

if TYPE_CHECKING:
    from meshwright import Prediction
    from meshwright.models.media.jobs import Jobs

_WITH_TEXT = "A model that reads text: CLIP, SigLIP, X-CLIP or VATT"


def predict(
    model: Annotated[str, Argument(metavar="MODEL", help="A model of images or clips: a hub id, a folder or a run.")],
    data: Annotated[
        list[str] | None,
        Argument(metavar="FILE...", help="Images, clips, folders or any data that train takes; or saved embeddings."),
    ] = None,
    top: Annotated[int, Option(help="Classes to give for each file, or matches for each sentence.")] = 3,
    labels: Annotated[
        str | None, Option(metavar="A,B,...", help="Choose among these, with no training.", rich_help_panel=_WITH_TEXT)
    ] = None,
    template: options.Template = None,
    text: Annotated[
        list[str] | None,
        Option(metavar="SENTENCE", help="Find what matches. Repeatable.", rich_help_panel=_WITH_TEXT),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the results as .csv, .jsonl or .html, or embeddings as .npz.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that file.")] = False,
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
    """Label, search or embed images or clips."""
    from meshwright import api
    from meshwright.cli.prediction_files import check_destination

    is_labelling = labels is not None or template is not None
    saves_embeddings = bool(out and out.suffix.lower() == ".npz")
    if is_labelling and (text or saves_embeddings):
        raise InputError("--labels and --template go with neither --text nor an .npz file.", "Run them separately.")
    if out:
        check_destination(out, overwrite)
    jobs = api.media_jobs(model, parse_overrides(settings or []), dtype, mesh, platform, cpu_devices)
    paths = data or []
    if text and paths:
        result = _search(jobs, paths, text, top, out, json)
    elif text or saves_embeddings or not (is_labelling or out or jobs.encoder.model.classes):
        result = _embed(jobs, paths, text or [], out, json)
    else:
        result = _label(jobs, paths, top, labels, template, out, json)
    if json:
        print_json(result | ({"out": out} if out else {}))


def _label(
    jobs: "Jobs", paths: list[str], top: int, labels: str | None, template: str | None, out: Path | None, quiet: bool
) -> dict[str, Any]:
    from meshwright.cli.prediction_files import write_predictions

    found = jobs.predict(paths, top, labels, template)
    if out:
        write_predictions(out, found, jobs.encoder)
    if out and not quiet:
        print_text(f"Wrote {counted(len(found.predictions), 'prediction')} to {out}")
    elif not quiet:
        for each in found.predictions:
            _print_prediction(each)
    return {"predictions": [dataclasses.asdict(each) for each in found.predictions]}


def _print_prediction(found: "Prediction") -> None:
    shown = [f"{name} {probability:.1%}" for name, probability in found.top.items()] or [f"unreadable: {found.error}"]
    count = 1 if found.labels is None else len(found.labels)
    sure = ", ".join(shown[:count]) or "none"
    others = "".join(f", {one}" for one in shown[count:])
    print_text(f"{found.file}  ", (sure, "red" if found.error else "bold"), (others, "dim"))


def _search(jobs: "Jobs", paths: list[str], text: list[str], top: int, out: Path | None, quiet: bool) -> dict[str, Any]:
    from meshwright.cli.prediction_files import write_matches
    from meshwright.models.media.embeddings import is_saved

    if out and is_saved(out):
        if saved := next(filter(is_saved, paths), None):
            raise InputError(f"{saved} holds embeddings already.", "Write the matches as .csv, .jsonl or .html.")
        embeddings = jobs.embed(paths, text).embeddings
        embeddings.save(out)
        found = jobs.search(embeddings, text, top)
    else:
        found = jobs.search(paths, text, top)
        if out:
            write_matches(out, found, jobs.encoder)
    for sentence, matches in () if quiet else found.matches.items():
        print_text((sentence, "bold"))
        for each in matches:
            times = "" if each.start is None else f"  {each.start:.1f}-{each.end:.1f} s"
            print_text(f"  {each.score:6.3f}  {each.file}", (times, "dim"))
    if out and not quiet:
        print_text(f"Wrote the {'embeddings' if is_saved(out) else 'matches'} to {out}")
    return {
        "unreadable": {name: reason for each in found.embeddings for name, reason in each.unreadable.items()},
        "matches": {sentence: list(map(dataclasses.asdict, each)) for sentence, each in found.matches.items()},
    }


def _embed(jobs: "Jobs", paths: list[str], text: list[str], out: Path | None, quiet: bool) -> dict[str, Any]:
    import numpy as np

    from meshwright.models.media.embeddings import arrays_of, is_saved

    model = jobs.encoder.model
    if out and not is_saved(out):
        raise InputError(f"There are no {model.medium}s to search.", "Name files or folders after the model.")
    embeddings = jobs.embed(paths, text).embeddings
    count = counted(len(embeddings.files), model.medium) + (f" and {counted(len(text), 'sentence')}" if text else "")
    if out:
        embeddings.save(out)
    if not quiet:
        more = ', --text "..." to search, or --labels a,b to classify' if model.reads_text else ""
        advice = f"Embedded {count}. Add --out FILE.npz or --json to keep the vectors{more}."
        print_text(f"Wrote the embeddings of {count} to {out}" if out else advice)
    arrays = {name: np.asarray(each).tolist() for name, each in arrays_of(embeddings).items() if quiet and not out}
    return {"unreadable": embeddings.unreadable, "matches": {}, **arrays}
