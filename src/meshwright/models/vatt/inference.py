"""Evaluates a trained VATT, and embeds, searches or labels clips with it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from meshwright.config.contrastive import ClipColumns, ClipData, ClipFormat
from meshwright.data.classes import class_numbers
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import take_split
from meshwright.data.clips.opening import labelled_clips, open_clip_sources, paired_clips
from meshwright.data.clips.words import Vocabulary, words_of
from meshwright.data.images.checking import skipped
from meshwright.errors import InputError
from meshwright.io.terminal import counted, warn
from meshwright.models.batched import InferenceRequest, Prediction, prediction
from meshwright.models.vatt.embeddings import Embeddings
from meshwright.models.vatt.encoding import encode_clips, encode_sentences
from meshwright.models.vatt.family import VattModel
from meshwright.models.vatt.model import Vatt
from meshwright.models.vatt.retrieval import Retrieval
from meshwright.nn.losses import classification_scores
from meshwright.parallel import hosts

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


class ClipEncoder:
    def __init__(self, request: InferenceRequest) -> None:
        model, config = request.open(VattModel, [f"data.{key}" for key in _KEYS])
        self._request = request
        self._execution = request.execution
        self._model = model.for_run(config)
        self._description = self._model.description
        self._data: ClipData = config.data

    def _catalogue(self, *splits: str, with_subtitles: bool) -> Catalogue:
        if not self._request.paths:
            raise InputError("There are no clips to look at.", "Name files or folders after the model.")
        sources = open_clip_sources(self._request.paths, self._data, every_file=splits == ("all",))
        name, entries = take_split(sources, *splits)
        catalogue = Catalogue(entries, name, self._data.subtitles, with_subtitles)
        catalogue.notes += [note for source in sources for note in source.notes(catalogue.subtitle_files)]
        return catalogue

    def _load(self, clips: Sequence[Clip], catalogue: Catalogue | None) -> Vatt:
        if catalogue:
            self._request.announce(f"{counted(len(clips), 'clip')} from {catalogue.name}", catalogue.notes)
        else:
            self._request.announce()
        return self._model.on_devices(self._execution.mesh)

    def evaluate(self) -> dict[str, Any]:
        """The fields of an `Evaluation`."""
        described = self._description
        with hosts.together():
            catalogue = self._catalogue("test", "validation", "all", with_subtitles=described.task == "pretrain")
            if described.task == "pretrain":
                clips = paired_clips(catalogue, described.clip, 1)
            else:
                clips = labelled_clips(catalogue, described.task)
                labels = class_numbers([each.label for each in clips], described.class_names, catalogue.name)
        hosts.agree({"the data's fingerprint": catalogue.fingerprint(clips)[:12]})

        model = self._load(clips, catalogue)
        found: dict[str, Any]
        if described.task == "pretrain":
            retrieval = Retrieval(model, described.words, clips, self._data.views, self._execution)
            lost = retrieval.damaged
            found = {"retrieval": retrieval.scores(), "examples": len(retrieval.gallery)}
            for note in retrieval.notes():
                warn(note)
        else:
            values, damaged = encode_clips(model, clips, self._data.views, self._execution)
            lost = list(itertools.compress(clips, damaged))
            scores = classification_scores(values["logits"], labels)
            found = {key: float(np.asarray(each)[~damaged].mean(dtype=np.float64)) for key, each in scores.items()}
            found["examples"] = len(clips) - len(lost)
        _name_damaged(lost, catalogue.name)
        return found | {"unreadable": len(catalogue.unreadable) + len(lost)}

    def predict(self, top: int) -> list[Prediction]:
        """For each clip, in order, and then for each unreadable file."""
        task = self._description.task
        if task == "pretrain":
            raise InputError(
                f"{self._request.model} gives embeddings, not labels.", "Call meshwright.embed, or fine-tune it."
            )
        catalogue = self._catalogue("all", with_subtitles=False)
        clips = catalogue.whole("pictures" if task == "action" else "sound")
        values, damaged = encode_clips(self._load(clips, catalogue), clips, self._data.views, self._execution)

        classes = self._description.class_names
        predictions = []
        for clip, probabilities, lost in zip(clips, np.asarray(jax.nn.softmax(values["logits"])), damaged, strict=True):
            likeliest = np.argsort(-probabilities, kind="stable")[:top]
            best = [(classes[each], float(probabilities[each])) for each in likeliest]
            predictions.append(prediction(clip.name, best, _DAMAGED if lost else None))
        return predictions + [prediction(name, [], reason) for name, reason in catalogue.unreadable.items()]

    def embed(self, sentences: Sequence[str]) -> Embeddings:
        described = self._description
        if described.task != "pretrain":
            raise InputError(
                f"{self._request.model} is a classifier, and has no common spaces.", "Name its pretraining run."
            )
        for sentence in sentences:
            self._check_words(sentence)

        values: dict[str, Any]
        if self._request.paths or not sentences:
            catalogue = self._catalogue("all", with_subtitles=False)
            # A file that is listed with several texts is embedded once.
            clips = list({each[:3]: each for each in catalogue.cut(described.clip.seconds, 1, None)}.values())
            model = self._load(clips, catalogue)
            values, damaged = encode_clips(model, clips, self._data.views, self._execution)
            unreadable = catalogue.unreadable | _name_damaged(itertools.compress(clips, damaged), catalogue.name)
        else:
            clips = []
            unreadable = {}
            model = self._load(clips, None)
            wide = np.zeros((0, described.architecture.video_audio_width), np.float32)
            narrow = np.zeros((0, described.architecture.video_text_width), np.float32)
            values = {"video_for_audio": wide, "video_for_text": narrow, "audio": wide}
        return Embeddings(
            **values,
            files=[str(each.file) for each in clips],
            starts=np.array([each.start for each in clips]),
            ends=np.array([each.end for each in clips]),
            sentences=list(sentences),
            text=encode_sentences(model, described.words, sentences, self._execution),
            unreadable=unreadable,
        )

    def _check_words(self, sentence: str) -> None:
        words = self._description.words
        unknown = Vocabulary(words, self._description.clip.words).unknown(sentence)
        if len(unknown) == len(words_of(sentence)):
            fix = (
                f"It knows words such as {', '.join(words[:12])}." if words else "Pretrain it on clips with subtitles."
            )
            raise InputError(f"The model knows no word of {sentence[:80]!r}.", fix)
        if unknown:
            warn(f"The model does not know {', '.join(map(repr, unknown[:8]))}, and goes by the other words.")


def _name_damaged(clips: Iterable[Clip], name: str) -> dict[str, str]:
    reasons = {each.name: _DAMAGED for each in clips}
    for note in skipped(reasons, "clip", name):
        warn(note)
    return reasons
