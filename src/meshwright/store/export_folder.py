"""Decides whether an export may go into a folder, and which of the files there it replaces."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import InputError
from meshwright.io.buckets import files_in, is_url, locate, names_in
from meshwright.io.files import read_cached_json, write_text
from meshwright.io.ownership import is_bookkeeping, own_files, recorded_files, staged
from meshwright.io.terminal import counted, listed, warn
from meshwright.store.location import Location
from meshwright.store.model_files import PROCESSOR_FILES
from meshwright.store.run_folder import MODEL_FILES

CARD = "README.md"
# A file of such a name would be replaced by an export, or be loaded as a part of it.
_WEIGHTS = re.compile(
    r"(model(-\d{5}-of-\d{5})?|adapter_model)\.safetensors|step_\d+/shard_\d+/\d+\.npz|(model|text|audio)\.onnx(\.data)?"
    r"|(stage-\d/)?(model|adapter_model|unet/diffusion_pytorch_model)\.safetensors|model\.gguf"
)
_DESCRIPTIONS = (*MODEL_FILES, *PROCESSOR_FILES, "adapter_config.json", "model.safetensors.index.json", "meta.json")


@dataclass(frozen=True)
class ExportRequest:
    folder: Path
    format: str
    dtype: str
    shards: int | None
    slim: bool
    tokenizer: str | Path | None
    overwrite: bool
    card: str = ""
    repository: str | None = None  # On the hub, if it will be pushed there.

    def staging(self, model: str, *read_too: str | Path | None) -> AbstractContextManager[Path]:
        """Checks `folder` at once. Gives a folder to write into, which takes its place once it is whole."""
        return self._staged(*check_destination(self.folder, model, read_too, self.overwrite))

    @contextlib.contextmanager
    def _staged(self, own: list[str], in_the_way: list[str]) -> Iterator[Path]:
        """A card that the user wrote, or edited, stays in place of ours."""
        has_users_card = CARD in names_in(self.folder) and CARD not in own
        with staged(self.folder, own, in_the_way) as folder:
            yield folder
            if self.card and not has_users_card:
                write_text(folder / CARD, self.card)


def check_destination(
    folder: Path, model: str, read_too: Iterable[str | Path | None], overwrite: bool
) -> tuple[list[str], list[str]]:
    """An earlier export's files, to be deleted; and those that very likely are one's too, but without the proof."""
    if folder.is_file():
        raise InputError(f"{folder} is a file.", "Name a new folder.")
    if all(map(is_bookkeeping, names_in(folder))):
        return [], []
    if not overwrite:
        raise InputError(
            f"{folder} is not empty.",
            "Name a new folder, or pass --overwrite to replace an earlier export and keep your other files.",
        )
    for used in filter(None, (*read_too, *_lineage(model))):
        if f"{locate(str(used)).resolve()}/".startswith(f"{folder}/"):
            raise InputError(
                f"{folder} holds the model that is being exported, or one that it was made from.", "Name a new folder."
            )

    held = [name for name in files_in(folder) if not is_bookkeeping(name)]
    model_files = [name for name in held if name in _DESCRIPTIONS or _WEIGHTS.fullmatch(name)]
    recorded = recorded_files(folder)
    own: list[str] = []
    in_the_way: list[str] = []
    if any(map(_WEIGHTS.fullmatch, recorded)):
        own = own_files(folder)
    elif _is_unrecorded_export(folder, model_files):
        in_the_way = model_files
    elif others := [name for name in held if name in model_files or name.endswith(".safetensors")]:
        raise InputError(f"{folder} holds {listed(others)}, which no export wrote.", "Name a new folder.")

    kept = [name for name in held if name not in (*own, *in_the_way)]
    for name in kept:
        if (name in recorded and name != CARD) or name in model_files:
            origin = "has changed since it was exported" if name in recorded else "was written by no export"
            raise InputError(f"{folder / name} {origin}, and is in the way.", "Move it away, or name a new folder.")
    if kept:
        warn(f"{folder}: kept {counted(len(kept), 'file')} that no export wrote: {listed(kept)}.")
    return own, in_the_way


def _lineage(reference: str) -> list[str]:
    """A model, the one that its run started from, and so on."""
    models = [reference]
    while is_url(models[-1]) or Path(models[-1]).exists():
        run = Location(models[-1]).run
        base = run.read()[0].model.path if run.exists() else None
        if base is None or base in models:
            break
        models.append(base)
    return models


def _is_unrecorded_export(folder: Path, model_files: list[str]) -> bool:
    """The first release wrote no manifest. These are the traits of its three formats."""
    if not any(map(_WEIGHTS.fullmatch, model_files)):
        return False
    config, adapter, meta = (
        read_cached_json(folder / name) if name in model_files else {}
        for name in ("config.json", "adapter_config.json", "meta.json")
    )
    is_hf = config.keys() >= {"dtype", "torch_dtype"}  # transformers writes one or the other.
    is_peft = "rank_pattern" in adapter and "lora_dropout" not in adapter  # PEFT writes all of its settings.
    return is_hf or is_peft or "exported_by" in meta
