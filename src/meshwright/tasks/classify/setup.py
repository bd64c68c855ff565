"""Prepares a classifier's run: opens the model and the pictures, and makes every choice left open."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from meshwright.config import ClassifyConfig, revised
from meshwright.errors import InputError
from meshwright.io.files import write_json
from meshwright.io.terminal import abbreviated, counted
from meshwright.models.coatnet.family import source_of
from meshwright.models.coatnet.scoring import score
from meshwright.nn.weights import Arrays, Weight, fill, initialise
from meshwright.parallel.sharding import Execution
from meshwright.store.run_folder import TRAINING_SET
from meshwright.tasks.classify import figures
from meshwright.tasks.classify.batches import Dataset, viewed
from meshwright.tasks.classify.outline import DEFAULT_BATCH_SIZE
from meshwright.tasks.classify.task import Classification
from meshwright.training.setup import PlainRecipe, schedule, schedule_text
from meshwright.training.task import Exhibit, HostBatch

_DEFAULT_EPOCHS = 5


class Recipe(PlainRecipe):
    config: ClassifyConfig

    def __init__(self, config: ClassifyConfig) -> None:
        self._source = source_of(config)
        given = self._source.description
        resized = given.changed(config.data.model_dump())  # A bad size is refused before the pictures are read.
        self._data = data = Dataset(config)
        if config.model.num_classes not in (None, len(data.classes)):
            raise InputError(
                f"model.num_classes is {config.model.num_classes:,}, and the data has {len(data.classes):,}.",
                "Leave it out, or list every class in data.class_names.",
            )
        self._description = resized.changed({}, num_classes=len(data.classes), class_names=data.classes)
        self._new_head, self._preprocessing = given.class_names != data.classes, resized.preprocessing
        self.config = self._settled(config)
        self.objective = Classification(self._description.blueprint(), self._preprocessing, self.config)
        held_out = range(len(data.held_out.pictures))
        self.validation_sets: Mapping[str, range] = {"validation_loss": held_out} if held_out else {}
        self.facts, self.notes = self._facts(), data.notes

    def _settled(self, config: ClassifyConfig) -> ClassifyConfig:
        data, model = self._data, config.model
        lr = 1e-4 if model.path and not model.freeze_backbone else 1e-3
        sizes = len(data.training.pictures), len(data.held_out.pictures)
        choices = {
            **schedule(config, *sizes, DEFAULT_BATCH_SIZE, _DEFAULT_EPOCHS, lr),
            "model.path": self._source.reference,
            "data.path": [each.reference for each in data.sources],
            "data.validation_path": [each.reference for each in data.validation_sources],
            **{f"data.{key}": value for key, value in self._preprocessing.model_dump().items()},
        }
        return revised(config, choices)

    def _facts(self) -> dict[str, str]:
        config, data, objective = self.config, self._data, self.objective
        count, held_out = len(data.training.pictures), len(data.held_out.pictures)
        head = "a new head" if self._new_head else "its own head"
        origin = f"from {config.model.path}, with {head}" if config.model.path else "from scratch"
        trained = abbreviated(sum(spec.size for spec in objective.trained.values()))
        return {
            "Model": f"{self._description.name} {origin}: {abbreviated(objective.num_parameters)} parameters, "
            f"{'all' if objective.whole_batch else trained} trained; {self._preprocessing.image_size} pixels",
            "Data": f"{counted(count, 'picture')} of {len(data.classes):,} classes to train on; {held_out:,} held out"
            + f" from {data.held_out_from}" * bool(held_out),
            "Schedule": schedule_text(config, count, "picture"),
        }

    def origin(self) -> dict[str, str]:
        described = self._description.model_dump_json(include={"architecture", "class_names"})
        return {
            "model": self._source.fingerprint(),
            "architecture or class list": hashlib.sha256(described.encode()).hexdigest(),
            "data": self._data.fingerprint,
            TRAINING_SET: str(len(self._data.training.pictures)),
        }

    def write_model_files(self, folder: Path) -> None:
        write_json(folder / "config.json", self._description.model_dump())

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        fresh = {name: spec for name, spec in weights.items() if self._new_head and name.startswith("head.")}
        kept = {name: spec for name, spec in weights.items() if name not in fresh}
        return initialise(fresh, mesh, self.config.seed) | self._source.load(kept, mesh)

    def training_batch(self, positions: np.ndarray) -> HostBatch:
        return self._data.training_batch(positions, self._preprocessing, self.objective.blank)

    def validation_batch(self, positions: np.ndarray) -> HostBatch:
        examples, batch = self._data.held_out.subset(positions), self.objective.blank(len(positions))
        batch["labels"][:, 0], batch["weights"][:] = examples.labels, 1
        return batch | {"pixels": viewed(examples.pictures, self._preprocessing)}

    def listing(self, positions: np.ndarray) -> list[dict[str, str]]:
        names = [self._data.training.pictures[row].name for row in self._data.rows_at(positions)]
        labels = figures.captions(self.training_batch(positions), self._data.classes)
        return [{"file": name, "label": label} for name, label in zip(names, labels, strict=True)]

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        classes, held_out = self._data.classes, self._data.held_out
        if not trained:
            return [figures.training_batch(self.training_batch(np.arange(figures.NUM_SHOWN)), classes)]
        if not held_out.pictures:
            return []
        scores = score(fill(self.objective.blueprint, weights), self._preprocessing, held_out, execution, 1)
        worst = figures.worst_mistakes(held_out, scores, classes, self._preprocessing)
        return [figures.confusion(held_out.labels, scores.guesses[:, 0], classes), *[worst] * bool(worst.pictures)]
