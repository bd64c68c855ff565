"""Prepares a VATT run: opens the model and the clips, and makes every choice left open."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from meshwright.config import ContrastiveConfig, revised
from meshwright.data.clips.words import Vocabulary, commonest, table_size, words_of
from meshwright.errors import InputError
from meshwright.io.files import write_json
from meshwright.io.terminal import abbreviated, counted, say
from meshwright.models.vatt.encoding import encode_clips
from meshwright.models.vatt.family import ONLY, Description, source_of
from meshwright.models.vatt.inputs import Batches
from meshwright.models.vatt.retrieval import Retrieval
from meshwright.nn.weights import Arrays, Weight, fill
from meshwright.parallel.sharding import Execution
from meshwright.store.run_folder import TRAINING_SET
from meshwright.tasks.classify.figures import confusion
from meshwright.tasks.contrastive import figures
from meshwright.tasks.contrastive.batches import Dataset
from meshwright.tasks.contrastive.outline import DEFAULT_BATCH_SIZE, choices_for
from meshwright.tasks.contrastive.task import objective_for
from meshwright.training.setup import PlainRecipe, schedule, schedule_text
from meshwright.training.task import Exhibit, HostBatch

_DEFAULT_EPOCHS = 10
_MOST_RETRIEVED = 1000  # In the report. `eval` has no limit.
_TASKS = {"pretrain": "pretraining", "action": "classifying actions", "sound": "classifying sounds"}


class Recipe(PlainRecipe):
    config: ContrastiveConfig

    def __init__(self, config: ContrastiveConfig) -> None:
        self._source = source_of(config.model)
        given = self._source.description.changed(config.data.model_dump())  # Refuses a bad size before data is read.
        task = config.task or (given.task if given.task in ONLY else None)
        self._source.check_serves(task or "pretrain")
        self._data = data = Dataset(config, given.clip, task)
        self.notes, self._description = data.notes, self._described(given, config)
        self._new_head = given.class_names != data.classes
        self.config = self._settled(config)
        self.objective = objective_for(self._description.blueprint(), self.config)
        self._batches = Batches(data, self.objective, self.config, self._description.words)
        self.validation_sets = {"validation_loss": range(len(data.held_out))} if data.held_out else {}
        self.facts = self._facts()

    def _described(self, given: Description, config: ContrastiveConfig) -> Description:
        data = self._data
        if data.task != "pretrain":
            if config.model.num_classes not in (None, len(data.classes)):
                problem = f"model.num_classes is {config.model.num_classes:,}, and the data has {len(data.classes):,}."
                raise InputError(problem, "Leave it out.")
            return given.changed({}, task=data.task, num_classes=len(data.classes), class_names=data.classes, words=[])
        texts = [each.texts[0] for each in data.training if each.texts]
        if self._source.stored is None:
            words = commonest(texts, given.architecture.vocab_size)
            return given.changed({}, words=words, architecture={"vocab_size": table_size(words)})
        vocabulary = Vocabulary(given.words, given.clip.words)
        unknown, total = (sum(len(split(each)) for each in texts) for split in (vocabulary.unknown, words_of))
        if unknown > 0.05 * total:
            self.notes.append(
                f"{unknown / total:.0%} of the words are not in the model's vocabulary, and are left out."
            )
        return given

    def _settled(self, config: ContrastiveConfig) -> ContrastiveConfig:
        data, pretraining = self._data, self._data.task == "pretrain"
        count, lr = len(data.training), 1e-2 if config.model.freeze_backbone else 1e-4
        choices = schedule(config, count, len(data.held_out), DEFAULT_BATCH_SIZE, _DEFAULT_EPOCHS, lr)
        if pretraining and min(count, choices["batch_size"]) < 2:
            raise InputError(
                f"There is {'one clip' if count < 2 else 'one clip a batch'}, and pretraining tells clips apart.",
                "Give it more, or longer videos." if count < 2 else "Raise batch_size.",
            )
        if pretraining and count < choices["batch_size"]:
            self.notes.append(f"A batch is larger than the {count:,} clips, so some are negatives of themselves.")
        if pretraining and self._source.stored is None and not self._description.words:
            self.notes.append("No clip has text, so the model learns from sound alone, and cannot search by sentence.")
        choices |= {
            "model.path": self._source.stored and self._source.stored.reference,
            "data.path": [each.reference for each in data.sources],
            "data.validation_path": [each.reference for each in data.validation_sources],
            "data.narrations": max(1, *(len(each.texts) for each in (*data.training, *data.held_out))),
        }
        return revised(config, choices | choices_for(config, self._description))

    def _facts(self) -> dict[str, str]:
        config, data, objective, form = self.config, self._data, self.objective, self._description.clip
        origin = f"from {config.model.path}" if config.model.path else "from scratch"
        trained = "only the head" if config.model.freeze_backbone else "all"
        sound, text = (
            sum(each.recording.has_sound for each in data.training),
            sum(bool(each.texts) for each in data.training),
        )
        kinds = f"of {len(data.classes):,} classes" if data.classes else f"({sound:,} with sound, {text:,} with text)"
        parts = {
            "video": f"{form.frames} frames of {form.image_size} pixels",
            "audio": f"sound at {form.sample_rate:,} Hz",
            "text": f"{counted(config.data.narrations, 'narration')}, {len(self._description.words):,} words known",
        }
        return {
            "Model": f"{self._description.name} {origin}, {_TASKS[data.task]}: "
            f"{abbreviated(objective.num_parameters)} parameters, {trained} trained",
            "Data": f"{counted(len(data.training), 'clip')} {kinds} to train on; {len(data.held_out):,} held out"
            + f" from {data.held_out_from}" * bool(data.held_out),
            "Clips": f"{form.seconds:.3g} s: {'; '.join(parts[each] for each in objective.tokens)}"
            + f"; {config.model.drop_tokens:.0%} of tokens dropped" * bool(objective.kept),
            "Schedule": schedule_text(config, len(data.training), "clip"),
        }

    def origin(self) -> dict[str, str]:
        described = self._description.model_dump_json(include={"architecture", "class_names", "words"})
        return {
            "model": self._source.fingerprint(),
            "architecture, vocabulary or class list": hashlib.sha256(described.encode()).hexdigest(),
            "data": self._data.fingerprint,
            TRAINING_SET: str(len(self._data.training)),
        }

    def write_model_files(self, folder: Path) -> None:
        write_json(folder / "config.json", self._description.model_dump())

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return self._source.load(weights, mesh, self.config.seed, self._new_head)

    def training_batch(self, positions: np.ndarray) -> HostBatch:
        return self._batches.training(positions)

    def validation_batch(self, positions: np.ndarray) -> HostBatch:
        return self._batches.validation(positions)

    def listing(self, positions: np.ndarray) -> list[dict[str, str]]:
        clips = [self._data.training[row] for row in self._data.rows_at(positions)]
        return [
            {"file": each.name, "label": str(each.label) if self._data.classes else " | ".join(each.texts)}
            for each in clips
        ]

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        data, model, views = self._data, fill(self.objective.blueprint, weights), self.config.data.views
        if not trained:
            positions = np.arange(figures.NUM_SHOWN)
            captions = [each["label"].partition(" | ")[0][:100] for each in self.listing(positions)]
            return [figures.training_batch(self.training_batch(positions), captions)] if data.task != "sound" else []
        if not data.held_out:
            return []
        if data.classes:
            values, damaged = encode_clips(model, data.held_out, views, execution)
            return [confusion(data.held_out_labels[~damaged], values["logits"].argmax(1)[~damaged], data.classes)]
        clips = data.held_out[:: -(-len(data.held_out) // _MOST_RETRIEVED)]
        retrieval = Retrieval(model, self._description.words, clips, views, execution)
        for name, each in retrieval.scores().items():
            found = f"{each['recall_at_1']:.1%} recall at 1 among {counted(len(retrieval.gallery), 'clip')}"
            say("Held out", f"{name.replace('_', ' ')}: {found}")
        return figures.retrieved(retrieval, model.clip)
