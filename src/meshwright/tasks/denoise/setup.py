"""Prepares the run of one stage: opens the U-Net, the encoder and the pictures, and makes every choice left open."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from meshwright.config import DiffusionConfig, revised
from meshwright.data.images.finding import Source
from meshwright.data.images.opening import has_labelled, notes_of, open_sources
from meshwright.data.images.stored_image import Picture, decode
from meshwright.data.order import shuffled
from meshwright.io.files import write_json
from meshwright.io.terminal import abbreviated, counted, say
from meshwright.models.imagen.family import source_of
from meshwright.models.imagen.sampling import draw
from meshwright.models.imagen.text import Captions, Encoder, padded_length
from meshwright.models.t5.hub import T5Files
from meshwright.nn.weights import Arrays, Weight, fill
from meshwright.parallel.sharding import Execution
from meshwright.store.run_folder import TRAINING_SET
from meshwright.tasks.classify.figures import png
from meshwright.tasks.denoise.batches import batch_of, read_captioned, shrunk, square
from meshwright.tasks.denoise.outline import DEFAULT_BATCH_SIZE
from meshwright.tasks.denoise.task import Denoising
from meshwright.tasks.next_token.setup import from_anywhere
from meshwright.training.setup import PlainRecipe, hold_out, schedule, schedule_text
from meshwright.training.task import Exhibit, Gallery, HostBatch

_DEFAULT_EPOCHS, _NUM_SHOWN, _MOST_SHOWN = 10, 8, 32


class Recipe(PlainRecipe):
    config: DiffusionConfig

    def __init__(self, config: DiffusionConfig) -> None:
        self._source, data = source_of(config), config.data
        self._encoder = Encoder(T5Files(self._source.encoder, self._source.tokenizer), data.max_tokens)
        sources, apart = open_sources(data.path, data), open_sources(data.validation_path, data)
        self._data = read_captioned(sources, "train", "unsplit")
        self.notes = self._data.notes
        with_splits = [each for each in sources if has_labelled(each, "validation") or has_labelled(each, "test")]
        self._training, self._held_out = self._divided(apart or with_splits, config)
        self.notes += notes_of([*sources, *apart])
        self._texts = list(dict.fromkeys(str(each.label) for each in (*self._training, *self._held_out)))
        lengths = self._encoder.lengths(self._texts)
        if cut := sum(each > data.max_tokens for each in lengths):
            self.notes.append(f"{counted(cut, 'caption')} will be cut at data.max_tokens, {data.max_tokens}.")
        self._note_small_pictures()
        choices = {
            **schedule(config, len(self._training), len(self._held_out), DEFAULT_BATCH_SIZE, _DEFAULT_EPOCHS, 1e-4),
            "model.path": self._source.stored and self._source.stored.reference,
            "model.encoder": self._encoder.files.reference,
            "model.tokenizer": from_anywhere(self._source.tokenizer),
            "data.path": [each.reference for each in sources],
            "data.validation_path": [each.reference for each in apart],
        }
        self.config = revised(config, choices)
        num_words = min(padded_length(max(lengths)), data.max_tokens)
        self.objective = Denoising(self._source.description.blueprint(), self.config, num_words)
        self.validation_sets = {"validation_loss": range(len(self._held_out))} if self._held_out else {}
        self.facts = self._facts()

    def _divided(self, apart: list[Source], config: DiffusionConfig) -> tuple[list[Picture], list[Picture]]:
        pictures = self._data.pictures
        if apart:
            held_out = read_captioned(apart, "validation", "test", "unsplit")
            self.notes += held_out.notes
            return pictures, held_out.pictures
        kept, held = hold_out(len(pictures), config.data.validation_fraction, self.notes)
        return [pictures[row] for row in kept], [pictures[row] for row in held]

    def _note_small_pictures(self) -> None:
        shape, some = self._source.description.architecture, self._training[:: max(1, len(self._training) // 9)]
        side = int(np.median([min(decode(each).size) for each in some]))
        if shape.small_size and side <= shape.small_size:
            self.notes.append(f"The pictures have about {side} pixels a side, so this stage has no detail to learn.")

    def _facts(self) -> dict[str, str]:
        config, described = self.config, self._source.description
        shape, origin = described.architecture, f"from {config.model.path}" if config.model.path else "from scratch"
        return {
            "Model": f"{described.name} {origin}, stage {config.stage}: {abbreviated(self.objective.num_parameters)} "
            f"parameters; {f'{shape.small_size} to ' * bool(shape.small_size)}{shape.image_size} pixels; "
            f"{shape.schedule} schedule, predicting {shape.prediction}",
            "Encoder": f"{self._encoder.files.reference}, {described.text_width:,} wide, frozen",
            "Data": f"{counted(len(self._training), 'picture')} to train on; {len(self._held_out):,} held out; "
            f"{counted(len(self._texts), 'different caption')}",
            "Schedule": schedule_text(config, len(self._training), "picture"),
        }

    @functools.cached_property
    def _captions(self) -> Captions:
        self._source.check_encoder(self._encoder.files)
        captions = Captions(self._encoder)
        if new := captions.add([*self._texts, *self._shown_texts]):
            say("Embedded", f"{counted(new, 'caption')}, into {captions.path}")
        return captions

    def origin(self) -> dict[str, str]:
        _ = self._captions
        return {
            "model": self._source.fingerprint(),
            "architecture": hashlib.sha256(
                self._source.description.architecture.model_dump_json().encode()
            ).hexdigest(),
            "text encoder": self._encoder.files.fingerprint,
            "data": self._data.fingerprint,
            TRAINING_SET: str(len(self._training)),
        }

    def write_model_files(self, folder: Path) -> None:
        described = self._source.description.model_dump() | {"encoder_fingerprint": self._encoder.files.fingerprint}
        write_json(folder / "config.json", described)

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return self._source.load(weights, mesh, self.config.seed)

    def _at(self, positions: np.ndarray) -> list[Picture]:
        return [self._training[row] for row in shuffled(positions, len(self._training), self.config.seed, "all")]

    def training_batch(self, positions: np.ndarray) -> HostBatch:
        return batch_of(self._at(positions), positions, self.objective, self._captions, self.config)

    def validation_batch(self, positions: np.ndarray) -> HostBatch:
        return batch_of([self._held_out[row] for row in positions], positions, self.objective, self._captions, None)

    def listing(self, positions: np.ndarray) -> list[dict[str, str]]:
        return [{"file": each.name, "label": str(each.label)} for each in self._at(positions)]

    @functools.cached_property
    def _shown(self) -> list[Picture]:
        """Held-out pictures, whose captions differ if they can."""
        pictures = self._held_out or self._training
        rows = shuffled(np.arange(min(len(pictures), 8 * _NUM_SHOWN)), len(pictures), "shown")
        return list({pictures[row].label: pictures[row] for row in rows}.values())[:_NUM_SHOWN]

    @property
    def _prompts(self) -> list[str]:
        own = self.config.samples.prompts
        return (
            [str(each.label) for each in self._shown]
            if own is None or (own and self.config.stage > 1)
            else own[:_MOST_SHOWN]
        )

    @property
    def _shown_texts(self) -> list[str]:
        return [*self._prompts, *filter(None, [self.config.samples.negative])]

    def glimpse(self, weights: Arrays, execution: Execution, title: str) -> Gallery | None:
        """The same prompts from the same noise. A later stage enlarges held-out pictures, not drawn ones."""
        shape, prompts, small = self.objective.blueprint.config, self._prompts, None
        if not prompts:
            return None
        if shape.small_size:
            small = np.stack([shrunk(square(each, shape.image_size), shape) for each in self._shown])
        model, vectors = fill(self.objective.blueprint, weights), self._captions.read(self._shown_texts)
        drawn = draw(
            model, self.config.stage, vectors, prompts, range(len(prompts)), small, self.config.samples, execution
        )
        return Gallery(title, [(png(each), text[:100]) for each, text in zip(drawn, prompts, strict=True)])

    def exhibits(self, weights: Arrays, execution: Execution, trained: bool) -> list[Exhibit]:
        if trained:
            return list(filter(None, [self.glimpse(weights, execution, "After training")]))
        side = self.objective.blueprint.config.image_size
        real = [(png(np.asarray(square(each, side))), str(each.label)[:100]) for each in self._shown]
        return [Gallery("Real pictures", real)]
