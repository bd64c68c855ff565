"""Downloads from the Hugging Face hub, with its failures put into words."""

import contextlib
import fnmatch
import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import errors, utils

from meshwright.errors import InputError, first_line, suggest

_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+))?(?:@([\w./-]+))?", re.ASCII)


class HubId(NamedTuple):
    repository: str
    inner: str | None  # A data set's subset.
    revision: str | None


def hub_id(reference: str) -> HubId | None:
    """Reads `owner/name[:subset][@revision]`, unless it is more likely a mistyped local path."""
    match = _ID.fullmatch(reference)
    if match is None or ("/" in match[1] and Path(match[1]).parent.is_dir()):
        return None
    return HubId(*match.groups())


@contextlib.contextmanager
def _explained(repository: str, kind: str) -> Iterator[None]:
    page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repository}"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"The {kind} {repository} is gated, and this machine has no token that opens it.",
            f"Accept its terms at {page}, then run: hf auth login",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"The {kind} {repository} has no such revision.", f"Look it up at {page}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{repository} is neither a path on this machine nor a {kind} on the Hugging Face hub.",
            "Check the spelling. If it is private, run: hf auth login",
        ) from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
        reason = first_line(error.__cause__ or error)
        raise InputError(
            f"{repository} is not a path on this machine, and the Hugging Face hub did not serve it ({reason})",
            "Check the spelling, the network and HF_HUB_OFFLINE. If it is gated or private, run: hf auth login",
        ) from error


def download(repository: str, revision: str | None, patterns: Sequence[str], kind: str) -> Path:
    """The cache folder, named after its commit, that holds the matching files. Works offline once cached."""
    # Bars are for weights and data. The few small files that every command checks need none.
    is_large = kind == "dataset" or any(each.endswith(".safetensors") for each in patterns)
    with _explained(repository, kind), contextlib.ExitStack() as afterwards:
        if not (is_large or utils.are_progress_bars_disabled()):
            utils.disable_progress_bars()
            afterwards.callback(utils.enable_progress_bars)
        folder = huggingface_hub.snapshot_download(
            repository, repo_type=kind, revision=revision, allow_patterns=list(patterns)
        )
    return Path(folder)


def download_split(name: HubId, split: str) -> list[Path]:
    """The files of a data set's split: those that its card lists, or else those named so. Only `train` must exist."""
    folder = download(name.repository, name.revision, ["README.md"], "dataset")
    patterns = _listed_in_card(folder / "README.md", name, split)
    guesses = [[f"{split}*", f"*/{split}*", f"*[-_.]{split}*"], *[["*"]] * (split == "train")]
    for choice in [patterns] if patterns else guesses:
        choice = [f"{glob.escape(name.inner)}/{each}" for each in choice] if name.inner and not patterns else choice
        download(name.repository, folder.name, choice, "dataset")
        files = [
            path
            for path in sorted(folder.rglob("*"))
            if path.is_file()
            and path.name not in ("README.md", "dataset_infos.json")
            and any(fnmatch.fnmatch(path.relative_to(folder).as_posix(), pattern) for pattern in choice)
        ]
        if files:
            return files
    return []


def _listed_in_card(card: Path, name: HubId, split: str) -> list[str]:
    metadata = huggingface_hub.metadata_load(card) if card.exists() else None
    subsets = {each["config_name"]: each for each in (metadata or {}).get("configs") or []}
    if not subsets:
        return []
    defaults = [key for key, each in subsets.items() if each.get("default") or key == "default" or len(subsets) == 1]
    wanted = name.inner or next(iter(defaults), "")
    if wanted not in subsets:
        raise InputError(
            f"The data set {name.repository} has several subsets" + (f", and none is {wanted!r}." if wanted else "."),
            f"Name one as {name.repository}:SUBSET. {suggest(wanted, subsets)}",
        )
    files = subsets[wanted].get("data_files") or []
    patterns: list[str] = []
    for entry in [files] if isinstance(files, str) else files:
        owner, path = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        if owner == split:
            patterns += [path] if isinstance(path, str) else path
    if files and not patterns and split == "train":
        raise InputError(
            f"The data set {name.repository} has no train split.",
            "Download the split that you want, and name its files.",
        )
    return patterns
