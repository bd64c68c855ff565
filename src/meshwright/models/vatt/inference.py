"""Evaluates a trained VATT, and embeds, searches or labels clips with it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshwright.config import ContrastiveConfig, finetune_config
from meshwright.config.contrastive import ClipColumns, ClipFormat
from meshwright.data.classes import class_numbers
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import take_split
from meshwright.data.clips.words import Vocabulary, words_of
from meshwright.data.images.checking import skipped
from meshwright.errors import InputError
from meshwright.io.terminal import counted, say, warn
from meshwright.models.batched import check_settings, execution_for
from meshwright.models.coatnet.inference import prediction
from meshwright.models.vatt.encoding import encode_clips, encode_sentences
from meshwright.models.vatt.family import open_trained
from meshwright.models.vatt.model import Vatt
from meshwright.models.vatt.retrieval import Retrieval
from meshwright.nn.weights import fill, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware
from meshwright.tasks.classify.task import judged
from meshwright.tasks.contrastive.batches import labelled, open_sources, paired

_KEYS = (
    *ClipFormat.model_fields,
    "views",
    "subtitles",
    "splits",
    "labels",
    "quoted",
    "reading",
    *(f"columns.{each}" for each in ClipColumns.model_fields),
)
_DAMAGED = "damaged within"


class Trained:
    """With the clips that it is to look at."""

    def __init__(
        self,
        model: str | Path,
        paths: Sequence[str],
        settings: Mapping[str, Any],
        dtype: str | None,
        mesh: str | None,
        hardware: Hardware,
    ) -> None:
        check_settings(settings, [f"data.{key}" for key in _KEYS])
        config = finetune_config(model, paths or ["none"], {}, {**settings, "compute.dtype": dtype}, "contrastive")
        assert isinstance(config, ContrastiveConfig)
        self._name, self._data = model, config.data
        self._execution, self._devices = execution_for(hardware, config.compute.dtype, mesh)
        with hosts.together():
            self._source = open_trained(model)
            self._description = self._source.description.changed(config.data.model_dump())
        self._paths = paths

    def _catalogue(self, *splits: str, with_subtitles: bool) -> Catalogue:
        if not self._paths:
            raise InputError("There are no clips to look at.", "Name files or folders after the model.")
        sources = open_sources(self._paths, self._data, every_file=splits == ("all",))
        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self._data.subtitles, with_subtitles)
        catalogue.notes += [note for source in sources for note in source.notes(catalogue.subtitle_files)]
        return catalogue

    def _load(self, clips: Sequence[Clip], catalogue: Catalogue | None) -> Vatt:
        if catalogue:
            say("Data", f"{counted(len(clips), 'clip')} from {catalogue.name}")
            for note in catalogue.notes:
                warn(note)
        say("Devices", self._devices)
        blueprint = self._description.blueprint()
        return fill(blueprint, self._source.load(named(blueprint), self._execution.mesh))

    def evaluate(self) -> dict[str, Any]:
        """The fields of an `Evaluation`."""
        described, views = self._description, self._data.views
        with hosts.together():
            catalogue = self._catalogue("test", "validation", "all", with_subtitles=described.task == "pretrain")
            if described.task == "pretrain":
                clips = paired(catalogue, described.clip, 1)
            else:
                clips = labelled(catalogue, described.task)
                labels = class_numbers([each.label for each in clips], described.class_names, catalogue.name)
        hosts.agree({"the data's fingerprint": catalogue.fingerprint(clips)[:12]})
        model = self._load(clips, catalogue)
        if described.task == "pretrain":
            retrieval = Retrieval(model, described.words, clips, views, self._execution)
            lost, found = retrieval.damaged, {"retrieval": retrieval.scores(), "examples": len(retrieval.gallery)}
            for note in retrieval.notes():
                warn(note)
        else:
            values, damaged = encode_clips(model, clips, views, self._execution)
            lost, figures = [clips[row] for row in np.flatnonzero(damaged)], judged(values["logits"], labels)  # type: ignore[arg-type]
            found = {key: float(np.asarray(each)[~damaged].mean(dtype=np.float64)) for key, each in figures.items()}
            found["examples"] = len(clips) - len(lost)
        _name_damaged(lost, catalogue.name)
        return found | {"unreadable": len(catalogue.unreadable) + len(lost)}

    def predict(self, top: int) -> list[dict[str, Any]]:
        """The fields of a `Prediction` for each clip, in order, and then for each unreadable file."""
        task, classes = self._description.task, self._description.class_names
        if task == "pretrain":
            raise InputError(f"{self._name} gives embeddings, not labels.", "Call meshwright.embed, or fine-tune it.")
        catalogue = self._catalogue("all", with_subtitles=False)
        clips = catalogue.whole("pictures" if task == "action" else "sound")
        values, damaged = encode_clips(self._load(clips, catalogue), clips, self._data.views, self._execution)
        results = []
        for clip, odds, lost in zip(clips, np.asarray(jax.nn.softmax(values["logits"])), damaged, strict=True):
            best = [(classes[each], float(odds[each])) for each in np.argsort(-odds, kind="stable")[:top]]
            results.append(prediction(clip.name, best, _DAMAGED if lost else None))
        return results + [prediction(name, [], reason) for name, reason in catalogue.unreadable.items()]

    def embed(self, sentences: Sequence[str]) -> dict[str, Any]:
        """The fields of `Embeddings`."""
        described = self._description
        if described.task != "pretrain":
            raise InputError(f"{self._name} is a classifier, and has no common spaces.", "Name its pretraining run.")
        for sentence in sentences:
            unknown = Vocabulary(described.words, described.clip.words).unknown(sentence)
            if len(unknown) == len(words_of(sentence)):
                examples = f"It knows words such as {', '.join(described.words[:12])}."
                raise InputError(
                    f"The model knows no word of {sentence[:80]!r}.",
                    examples if described.words else "Pretrain it on clips with subtitles.",
                )
            if unknown:
                warn(f"The model does not know {', '.join(map(repr, unknown[:8]))}, and goes by the other words.")
        catalogue = self._catalogue("all", with_subtitles=False) if self._paths or not sentences else None
        clips = (
            list({each[:3]: each for each in catalogue.cut(described.clip.seconds, 1, None)}.values())
            if catalogue
            else []
        )
        model, shape = self._load(clips, catalogue), described.architecture
        widths = {"video_for_audio": shape.video_audio_width, "video_for_text": shape.video_text_width}
        values = {
            name: np.zeros((0, width), np.float32)
            for name, width in (widths | {"audio": shape.video_audio_width}).items()
        }
        unreadable = {}
        if catalogue:
            values, damaged = encode_clips(model, clips, self._data.views, self._execution)
            unreadable = catalogue.unreadable | _name_damaged(
                [clips[row] for row in np.flatnonzero(damaged)], catalogue.name
            )
        return values | {
            "files": [str(each.file) for each in clips],
            "starts": np.array([each.start for each in clips]),
            "ends": np.array([each.end for each in clips]),
            "sentences": list(sentences),
            "text": encode_sentences(model, described.words, sentences, self._execution),
            "unreadable": unreadable,
        }


def _name_damaged(clips: Sequence[Clip], name: str) -> dict[str, str]:
    reasons = {each.name: _DAMAGED for each in clips}
    for note in skipped(reasons, "clip", name):
        warn(note)
    return reasons
