"""A run's clips: what they are for, and which are held out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from meshwright.config import ContrastiveConfig
from meshwright.config.contrastive import ClipData, ClipFormat
from meshwright.data.classes import check_single_labels, class_numbers, classes_of
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import ClipSource, Source, take_split
from meshwright.data.order import shuffled
from meshwright.data.v1 import clips as v1
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.training.setup import hold_out


def open_sources(names: Sequence[str], data: ClipData, every_file: bool = False) -> list[Source]:
    if data.reading == 1:
        return [v1.ClipSource(name, data.columns) for name in names]
    return [ClipSource(name, data.columns, data.splits, data.labels, every_file, data.quoted) for name in names]


def labelled(catalogue: Catalogue, task: str) -> list[Clip]:
    clips = catalogue.whole("pictures" if task == "action" else "sound")
    without = [each for each in clips if each.label is None]
    if len(without) == len(clips):
        raise InputError(
            f"The clips of {catalogue.name} have no labels.",
            "Put each class in a folder of its own, or list them in a CSV with the header path,label.",
        )
    account = Account()
    account.skip("clip", "with no label", *(each.name for each in without))
    catalogue.notes += account.notes(catalogue.name)
    return [each for each in clips if each.label is not None]


def paired(catalogue: Catalogue, form: ClipFormat, num_narrations: int) -> list[Clip]:
    clips = catalogue.cut(form.seconds, num_narrations, "pictures")
    if not any(each.texts or each.recording.has_sound for each in clips):
        raise InputError(
            f"The videos of {catalogue.name} have neither sound nor text to be paired with.",
            "Put an .srt or .vtt file of the same name beside each, or list them in a CSV with the header path,text.",
        )
    return clips


def _implied_task(catalogue: Catalogue, config: ContrastiveConfig) -> str:
    labels = {each.label for each in catalogue.entries} - {None}
    if config.model.path and len(labels) > 1 and (config.model.freeze_backbone or not catalogue.has_text):
        return "action" if catalogue.has_pictures else "sound"
    return "pretrain"


class Dataset:
    def __init__(self, config: ContrastiveConfig, form: ClipFormat, task: str | None) -> None:
        data, self._config, self._form = config.data, config, form
        self.sources = open_sources(data.path, data)
        self.validation_sources = open_sources(data.validation_path, data)
        self._subtitles: list[Path] = []
        catalogue = self._catalogue(self.sources, "train", "unsplit")
        self.task, self.notes = task or _implied_task(catalogue, config), catalogue.notes
        self.training = self._clips(catalogue)
        self.fingerprint, self.classes = catalogue.fingerprint(self.training), list[str]()
        if self.task != "pretrain":
            self.classes, clashes = classes_of([each.label for each in self.training], catalogue.name)
            self.notes += clashes
            if data.reading > 1:
                account = Account()
                check_single_labels([(each.name, str(each.label)) for each in self.training], catalogue.name, account)
                self.notes += account.notes(catalogue.name)
        self.held_out, self.held_out_from = self._hold_out(catalogue.name)
        for source in (*self.sources, *self.validation_sources):
            self.notes += source.notes(self._subtitles)
        self.labels, self.held_out_labels = (
            class_numbers([each.label for each in clips], self.classes, name) if self.classes else np.zeros(len(clips))
            for clips, name in ((self.training, catalogue.name), (self.held_out, self.held_out_from))
        )

    def _catalogue(self, sources: list[Source], *splits: str) -> Catalogue:
        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self._config.data.subtitles)
        self._subtitles += catalogue.subtitle_files
        return catalogue

    def _clips(self, catalogue: Catalogue) -> list[Clip]:
        if self.task == "pretrain":
            return paired(catalogue, self._form, self._config.data.narrations)
        return labelled(catalogue, self.task)

    def _hold_out(self, name: str) -> tuple[list[Clip], str]:
        """Whole files are held out, as neighbouring clips are much alike."""
        apart = self.validation_sources or [each for each in self.sources if each.first_of("validation", "test")]
        if apart:
            catalogue = self._catalogue(apart, "validation", "test", "unsplit")
            clips = self._clips(catalogue)
            self.notes += catalogue.notes
            return clips, catalogue.name
        files = list(dict.fromkeys(each.file for each in self.training))
        held = {files[row] for row in hold_out(len(files), self._config.data.validation_fraction, self.notes)[1]}
        clips, self.training = ([one for one in self.training if (one.file in held) == out] for out in (True, False))
        return clips, name

    def rows_at(self, positions: np.ndarray) -> np.ndarray:
        return shuffled(positions, len(self.training), self._config.seed, "all")
