"""Finds a mesh-transformer-jax checkpoint: a step's folder, a run with a meta.json, or an archive of either."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright.compat.mtj.config import refuse_v2
from meshwright.data.archives import open_archive
from meshwright.errors import InputError
from meshwright.io.buckets import locate, names_in, reaching
from meshwright.io.cache import cache_folder, cache_key, cached_folder
from meshwright.io.files import read_json
from meshwright.io.terminal import memory_size, progress, say
from meshwright.store.model_files import TOKENIZER_FILES

_ARCHIVE = re.compile(r".*\.(tar(\.(zstd?|gz|xz|bz2))?|tzst|tgz)", re.IGNORECASE)
_STEP = re.compile(r"step_(\d+)")
_SHARD = re.compile(r"shard_\d+")
_BESIDE = ("meta.json", "config.json", "generation_config.json", *TOKENIZER_FILES)
_MAX_FILES = 100_000


@dataclass(frozen=True)
class StepFiles:
    folder: Path  # Holds the shards' folders.
    step: int | None = None  # As the folder's name or meta.json has it.
    aux: dict[str, Any] = field(default_factory=dict)

    def beside(self, name: str) -> Path | None:
        """In the step's folder, or in its run's. Any other parent may hold another model's files."""
        folders = [self.folder, self.folder.parent] if (self.folder.parent / "meta.json").is_file() else [self.folder]
        return next((each / name for each in folders if (each / name).is_file()), None)


def holds_checkpoint(reference: str | Path) -> bool:
    path = locate(reference)
    names = names_in(path)
    if "config.json" in names and any(name.endswith(".safetensors") for name in names):
        return False
    is_ours = any(name == "meta.json" or _STEP.fullmatch(name) or _SHARD.fullmatch(name) for name in names)
    return is_ours or bool(_ARCHIVE.fullmatch(path.name) and path.is_file())


def last_listed(folder: Path) -> StepFiles | None:
    """The last checkpoint in the folder's meta.json. Later folders may be half written."""
    if "meta.json" not in names_in(folder):
        return None
    meta = read_json(folder / "meta.json")
    if "param_order" in meta:
        raise refuse_v2(f"{folder} is a checkpoint of")
    steps = meta.get("checkpoints")
    if not (isinstance(steps, list) and all(type(step) is int and step >= 0 for step in steps)):
        raise InputError(f"{folder / 'meta.json'} has no list of checkpoints.", "Name a step_N folder instead.")
    return _step_in(folder / f"step_{steps[-1]}") if steps else None


def _step_in(folder: Path) -> StepFiles:
    names = names_in(folder)
    match = _STEP.fullmatch(folder.name)
    if {"params", "opt_state"} & set(names):
        raise refuse_v2(f"{folder} is a checkpoint of")
    if not any(map(_SHARD.fullmatch, names)):
        raise InputError(
            f"{folder} is missing, or holds no shard_N folders.", "Fetch it, or name another step's folder."
        )
    if not match:
        return StepFiles(folder)
    aux: Any = read_json(folder.parent / "meta.json") if (folder.parent / "meta.json").is_file() else {}
    for key in ("aux", match[1]):
        aux = aux[key] if isinstance(aux.get(key), dict) else {}
    return StepFiles(folder, int(match[1]), aux)


def find_checkpoint(reference: str | Path) -> StepFiles:
    folder = locate(reference)
    if _ARCHIVE.fullmatch(folder.name) and folder.is_file():
        folder = _unpacked(folder)
        while len(names := names_in(folder)) == 1 and not _SHARD.fullmatch(names[0]) and (folder / names[0]).is_dir():
            folder /= names[0]
    names = names_in(folder)
    if any(map(_SHARD.fullmatch, names)):
        return _step_in(folder)
    if listed := last_listed(folder):
        return listed
    if steps := [int(match[1]) for match in map(_STEP.fullmatch, names) if match]:
        return _step_in(folder / f"step_{max(steps)}")
    raise InputError(
        f"{reference} holds no mesh-transformer-jax checkpoint.",
        "Name a step_N folder, the folder with meta.json, or a .tar.zstd archive of either.",
    )


def _unpacked(archive: Path) -> Path:
    """Every weight is spread over the whole archive, which can only be read in order, so it goes to disk once."""
    with reaching(archive):
        status = archive.stat()

    def unpack(folder: Path) -> None:
        place = cache_folder("unpacked")
        say("Unpacking", f"{archive} into {place}, where it stays for later commands until you delete it")
        _unpack(archive, status.st_size, folder)

    return cached_folder("unpacked", cache_key(str(archive), status.st_size, status.st_mtime), unpack)


def _unpack(archive: Path, size: int, folder: Path) -> None:
    done = 0
    with open_archive(archive) as members, progress("Unpacking", 1.3 * size) as update:
        for count, member in enumerate(members):
            if count > _MAX_FILES or len(member.path.parts) > 32:
                raise InputError(
                    f"{archive} has over {_MAX_FILES:,} files, or 32 levels.", "Pack the checkpoint alone."
                )
            if member.path.suffix != ".npz" and member.path.name not in _BESIDE:
                continue
            if member.size > shutil.disk_usage(folder).free - 2**28:
                raise InputError(
                    f"{archive} does not fit on the disk of {folder.parent}, which is full after {memory_size(done)}.",
                    "Set MESHWRIGHT_CACHE to a folder on a larger disk.",
                )
            target = folder.joinpath(*member.path.parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(member.content, file, 2**20)
            done += member.size
            update(min(done, 1.29 * size), f"{memory_size(done)} so far")
