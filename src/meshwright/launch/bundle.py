"""What a TPU's hosts are sent: this package, the list of what it needs, and the job's local files."""

import importlib.metadata
import re
import tarfile
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from meshwright.config.load import flattened, is_config_name, read_settings
from meshwright.errors import InputError
from meshwright.io.terminal import memory_size, warn

_MOST_SENT_BYTES = 2**30
_DATA_FILE = re.compile(r"[\w./-]+\.(?:txt|jsonl?|csv|tsv|parquet|toml|ya?ml)(?:\.gz|\.zst)?")
_EXTRAS = ("tpu", "gcs", "s3", "vision", "video", "wandb")


def names_in_command(command: Sequence[str]) -> set[str]:
    """Every text that may be a path or a hub id: its words, their values, and the values in its config files."""
    names = {part for word in command[1:] for part in (word, word.partition("=")[2])}
    configs = [Path(name) for name in names if "train" in command and is_config_name(name)]
    for config in filter(Path.is_file, configs):
        for value in flattened(read_settings(config)).values():
            names.update(each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str))
    return {name for name in names if 0 < len(name) < 256 and name.isprintable()}


def check_files(command: Sequence[str]) -> None:
    """A name without a data file's ending may be a hub id, and an absolute path may be the hosts' own."""
    for name in sorted(names_in_command(command)):
        path = Path(name)
        if path.is_absolute() or ".." in path.parts:
            if path.is_file():
                warn(f"{name} is not sent, as it lies outside this folder. The hosts must have it at that path.")
        elif _DATA_FILE.fullmatch(name) and not path.exists():
            raise InputError(f"There is no file {name} to send to the TPU.", "Check its name, and the current folder.")


def requirements(extras: Collection[str]) -> list[str]:
    """Of this Meshwright with these extras, at the versions that are installed here."""
    wanted = [Requirement(each) for each in importlib.metadata.requires("meshwright") or ()]
    installed = {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    lines = []
    for each in wanted:
        is_wanted = each.marker is None or any(each.marker.evaluate({"extra": extra}) for extra in extras)
        if is_wanted and each.name != "meshwright":
            its_extras = f"[{','.join(sorted(each.extras))}]" if each.extras else ""
            lines.append(each.name + its_extras + (f"=={installed[each.name]}" if each.name in installed else ""))
    return lines


def pack(bundle: Path, command: Sequence[str]) -> None:
    """Of the files that the command names, those inside the working directory are sent."""
    named = map(Path, sorted(names_in_command(command)))
    sent = [path for path in named if not path.is_absolute() and ".." not in path.parts and path.exists()]
    size = sum(file.stat().st_size for path in sent for file in (path, *path.rglob("*")) if file.is_file())
    if size > _MOST_SENT_BYTES:
        raise InputError(f"The command names {memory_size(size)} of local files.", "Put them in a gs:// bucket.")
    runs_harness = any(word.partition("=")[0] == "--tasks" for word in command)
    listed = bundle.with_name("requirements.txt")
    listed.write_text("\n".join(requirements([*_EXTRAS, *(["eval"] if runs_harness else [])])), encoding="utf-8")
    with tarfile.open(bundle, "w:gz", dereference=True, compresslevel=1) as archive:
        archive.add(listed, listed.name)
        archive.add(Path(__file__).parents[1], "code/meshwright", filter=_without_caches)
        archive.add(".", "files", recursive=False)
        for path in sent:
            archive.add(path, f"files/{path}")


def _without_caches(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member
