"""Finds a model's files, in a folder, in a bucket or on the Hugging Face hub."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import InputError
from meshwright.io.buckets import is_url, locate, mirror, names_in
from meshwright.io.files import read_json
from meshwright.io.hub import download, hub_id

# All that describes a model, other than its weights. Runs and exports keep a copy of each.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
PIPELINE_INDEX = "model_index.json"  # It lists the parts of one of diffusers' pipelines.
_DESCRIBING = (
    *("config.json", "generation_config.json", "adapter_config.json", "model.safetensors.index.json"),
    *(PIPELINE_INDEX, "scheduler_config.json", "diffusion_pytorch_model.safetensors.index.json", "class_names.json"),
    *TOKENIZER_FILES,
)
# Only an image model's are downloaded. The last is SigLIP's vocabulary, as transformers reads it.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "spiece.model")


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    repository: str | None = None
    bucket: str | None = None  # Where the folder was copied from.
    part_name: str | None = None  # Of the folder, if it holds one part of a pipeline.
    stem: str = "model"  # Of the weights' files.

    @property
    def reference(self) -> str:
        """Names these very files from any working directory, and after the hub's branch has moved on.

        A part has the name of its pipeline.
        """
        return f"{self.repository}@{self._root.name}" if self.repository else self.bucket or str(self._root)

    @property
    def _root(self) -> Path:
        return self.folder.parent if self.part_name else self.folder

    def _download(self, names: Sequence[str]) -> None:
        assert self.repository
        prefix = f"{self.part_name}/" if self.part_name else ""
        download(self.repository, self._root.name, [prefix + name for name in names], "model")

    def part(self, name: str) -> "ModelFiles":
        """A folder of a pipeline, which may not exist. Its weights are not yet downloaded."""
        if self.bucket and names_in(locate(self.bucket) / name):
            return dataclasses.replace(find_model(f"{self.bucket}/{name}"), bucket=self.bucket, part_name=name)
        part = dataclasses.replace(self, folder=self.folder / name, part_name=name)
        if self.repository:
            part._download(_DESCRIBING)
        return part

    def fetch_processor(self) -> None:
        if self.repository and not any((self.folder / name).exists() for name in PROCESSOR_FILES):
            self._download(PROCESSOR_FILES)

    @property
    def is_adapter(self) -> bool:
        """One of PEFT's. Some trainers save the base's config.json beside it, and some a merged model."""
        if not (self.folder / "adapter_config.json").exists():
            return False
        may_be_whole = self.repository or any(self.folder.glob("model*.safetensors"))
        return not (may_be_whole and (self.folder / "config.json").exists())

    def weight_files(self) -> list[Path]:
        """Downloads the weights if need be. They come last, so that a bad config costs no download."""
        single = f"{self.stem}.safetensors"
        index = self.folder / f"{single}.index.json"
        if self.part_name and not (index.exists() or (self.folder / single).exists()):
            # A pipeline may have been saved or downloaded in its half-precision variant alone.
            index = self.folder / f"{single}.index.fp16.json"
            single = next((each.name for each in self.folder.glob(f"{self.stem}.fp16.safetensors")), single)
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else [single]
        if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", str(name)) for name in names):
            raise InputError(f"{index} should list safetensors files in its own folder.", "Fetch it again.")
        if self.repository and not all((self.folder / name).exists() for name in names):
            self._download(names)
        for name in names:
            if not (self.folder / name).exists():
                raise InputError(
                    f"{self.repository or self.bucket or self.folder} has no {name}.",
                    "Fetch the missing file."
                    if index.exists()
                    else "Meshwright reads safetensors only, as .bin and .pt files can run code. Name a revision "
                    "that has them (owner/name@refs/pr/N), or load the model in its own library and call "
                    "save_pretrained.",
                )
        return [self.folder / name for name in names]


def find_model(reference: str) -> ModelFiles:
    """`reference` is a folder, here or in a bucket, or a hub id with an optional `@revision`."""
    if is_url(reference):
        folder = locate(reference)
        wanted = (*_DESCRIBING, *PROCESSOR_FILES)
        names = [name for name in names_in(folder) if name in wanted or name.endswith(".safetensors")]
        if not names:
            raise InputError(f"There is no model in {reference}.", "Name the folder that holds its config.json.")
        return ModelFiles(mirror([folder / name for name in names]), bucket=str(folder))
    path = Path(reference).expanduser()
    if path.is_dir():
        return ModelFiles(path.resolve())
    if path.is_file():
        raise InputError(
            f"{reference} is a file, and a model is a folder or a hub id.",
            "Name the model first, by its folder.",
        )
    found = hub_id(reference)
    if found is None or found.inner:
        raise InputError(
            f"There is no model folder {reference}.",
            "Check the path, or give a hub id such as openai-community/gpt2.",
        )
    return ModelFiles(download(found.repository, found.revision, list(_DESCRIBING), "model"), found.repository)
