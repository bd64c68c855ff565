"""A run's captioned images: which are held out, which the report shows, and the batches that they make."""

import functools

import numpy as np

from meshwright.config.diffusion import CaptionedData
from meshwright.data.images.captioned import read_captioned
from meshwright.data.images.opening import has_labelled, notes_of, open_sources
from meshwright.data.order import shuffled
from meshwright.io.terminal import counted, say
from meshwright.models.imagen.inputs import batch_of
from meshwright.models.imagen.text import Captions, Encoder
from meshwright.parallel.feed import HostBatch
from meshwright.tasks.denoise.task import Denoising
from meshwright.training.batches import ShuffledBatches, hold_out, published_validation

_NUM_SHOWN = 8
_MOST_PROMPTS = 32


class CaptionedDataset:
    def __init__(self, data: CaptionedData) -> None:
        self.sources = open_sources(data.path, data)
        self.validation_sources = open_sources(data.validation_path, data)
        found = read_captioned(self.sources, "train", "unsplit")
        self.fingerprint = found.fingerprint
        self.notes = found.notes

        apart, splits = published_validation(self.sources, self.validation_sources, has_labelled)
        if apart:
            held_out = read_captioned(apart, *splits)
            self.notes += held_out.notes
            self.training = found.images
            self.held_out = held_out.images
        else:
            kept, held = hold_out(len(found.images), data.validation_fraction, self.notes)
            self.training = [found.images[index] for index in kept]
            self.held_out = [found.images[index] for index in held]
        self.notes += notes_of([*self.sources, *self.validation_sources])
        self.captions = list(dict.fromkeys(str(image.label) for image in (*self.training, *self.held_out)))


class CaptionedBatches(ShuffledBatches):
    def __init__(self, data: CaptionedDataset, task: Denoising, encoder: Encoder) -> None:
        config = task.config
        super().__init__(len(data.training), len(data.held_out), data.fingerprint, config.seed)
        self.data = data
        self._task = task
        self._encoder = encoder

        # For the report: held-out images, whose captions differ if they can.
        images = data.held_out or data.training
        candidates = shuffled(np.arange(min(len(images), 8 * _NUM_SHOWN)), len(images), "shown")
        self.shown = list({images[index].label: images[index] for index in candidates}.values())[:_NUM_SHOWN]
        own = config.samples.prompts
        if own is None or (own and config.stage > 1):
            self.prompts = [str(image.label) for image in self.shown]
        else:
            self.prompts = own[:_MOST_PROMPTS]
        self.sampled_texts = [*self.prompts, *filter(None, [config.samples.negative])]

    @functools.cached_property
    def captions(self) -> Captions:
        captions = Captions(self._encoder)
        if num_new := captions.add([*self.data.captions, *self.sampled_texts]):
            say("Embedded", f"{counted(num_new, 'caption')}, into {captions.path}")
        return captions

    def origin(self) -> dict[str, str]:
        _ = self.captions  # Embedded now, so that the encoder's memory is free again before training needs it.
        return super().origin()

    def training(self, positions: np.ndarray) -> HostBatch:
        task = self._task
        images = [self.data.training[index] for index in self.indices(positions)]
        return batch_of(images, positions, task.blueprint, self.captions, task.num_words, task.config)

    def validation(self, positions: np.ndarray) -> HostBatch:
        images = [self.data.held_out[index] for index in positions]
        return batch_of(images, positions, self._task.blueprint, self.captions, self._task.num_words, None)

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        images = [self.data.training[index] for index in self.indices(positions)]
        return [(image.name, str(image.label)) for image in images]
