"""Downloads from the Hugging Face hub, with its failures put into words."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import errors, utils

from meshwright.errors import InputError, first_line
from meshwright.io.outages import raise_if_outage
from meshwright.io.terminal import warn

_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w.-]+(?::[\w.-]+)?))?(?:@([\w./-]+))?", re.ASCII)


class HubId(NamedTuple):
    repository: str
    inner: str | None  # A data set's subset, its split, or both.
    revision: str | None


def hub_id(reference: str) -> HubId | None:
    """Reads `owner/name[:subset][:split][@revision]`, unless it is more likely a mistyped local path."""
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
        raise_if_outage(error, f"{repository} is not a path on this machine, and the hub did not serve it")
        reason = first_line(error.__cause__ or error)
        raise InputError(
            f"{repository} is not a path on this machine, and the Hugging Face hub did not serve it ({reason})",
            "Check the spelling, the network and HF_HUB_OFFLINE. If it is gated or private, run: hf auth login",
        ) from error


def _is_news(record: logging.LogRecord) -> bool:
    """Callers also ask for files that a repository need not have, and say so themselves if one is needed."""
    return not record.getMessage().startswith("No files matched")


def download(repository: str, revision: str | None, patterns: Sequence[str], kind: str) -> Path:
    """The cache folder, named after its commit, that holds the matching files. Works offline once cached."""
    # Bars are for weights and data. The few small files that every command checks need none.
    is_large = kind == "dataset" or any(each.endswith(".safetensors") for each in patterns)
    with _explained(repository, kind), contextlib.ExitStack() as afterwards:
        hub_log = logging.getLogger(huggingface_hub.snapshot_download.__module__)
        hub_log.addFilter(_is_news)
        afterwards.callback(hub_log.removeFilter, _is_news)
        if not (is_large or utils.are_progress_bars_disabled()):
            utils.disable_progress_bars()
            afterwards.callback(utils.enable_progress_bars)
        folder = huggingface_hub.snapshot_download(
            repository, repo_type=kind, revision=revision, allow_patterns=list(patterns)
        )
    return Path(folder)


def is_gated(repository: str, token: str | None) -> bool:
    """Whether the hub refuses this model or data set to one who has only this token. False if it does not say."""
    for kind in ("model", "dataset"):
        try:
            huggingface_hub.auth_check(repository, repo_type=kind, token=token or False)
        except errors.GatedRepoError:
            return True
        except errors.RepositoryNotFoundError:
            continue
        except Exception:  # This machine may be offline, and each HTTP client has error classes of its own.
            return False
        return False
    return False


def list_dataset(repository: str, snapshot: Path) -> list[str]:
    """The paths of a data set's files at the snapshot's commit. Offline, those that are in the cache."""
    try:
        return huggingface_hub.list_repo_files(repository, repo_type="dataset", revision=snapshot.name)
    except Exception as error:  # Each HTTP client has error classes of its own.
        warn(f"The hub did not list {repository} ({first_line(error)}), so only the files in its cache are read.")
        return [each.relative_to(snapshot).as_posix() for each in snapshot.rglob("*") if each.is_file()]
