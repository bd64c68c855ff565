"""A run's images: which are held out, which the report shows, and the batches that they make."""

import functools

import numpy as np

from meshwright.config.diffusion import CaptionedData, ConditionedOn
from meshwright.data.images.captioned import open_conditioned, read_conditioned
from meshwright.data.images.finding import ImageSource
from meshwright.data.images.opening import has_labelled, notes_of
from meshwright.data.order import shuffled
from meshwright.io.terminal import counted, say
from meshwright.models.imagen.inputs import batch_of
from meshwright.models.imagen.prompts import ReadPrompts, no_prompts
from meshwright.models.imagen.text import Captions, Encoder
from meshwright.parallel.feed import HostBatch
from meshwright.tasks.denoise.task import Denoising
from meshwright.training.batches import ShuffledBatches, hold_out, published_validation

_NUM_SHOWN = 8
_MOST_PROMPTS = 32


class CaptionedDataset:
    """To this class, a class's name is a caption, and an image with neither has the empty one."""

    def __init__(self, data: CaptionedData, conditioning: ConditionedOn) -> None:
        def has_split(source: ImageSource, split: str) -> object:
            return source.first_of(split) if conditioning == "none" else has_labelled(source, split)

        self.conditioning = conditioning
        self.sources = open_conditioned(data.path, data, conditioning)
        self.validation_sources = open_conditioned(data.validation_path, data, conditioning)
        found = read_conditioned(self.sources, conditioning, "train", "unsplit")
        self.fingerprint = found.fingerprint
        self.notes = found.notes

        apart, splits = published_validation(self.sources, self.validation_sources, has_split)
        if apart:
            held_out = read_conditioned(apart, conditioning, *splits)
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
    def __init__(self, data: CaptionedDataset, task: Denoising, encoder: Encoder | None) -> None:
        config = task.config
        super().__init__(len(data.training), len(data.held_out), data.fingerprint, config.seed)
        self.data = data
        self._task = task
        self._encoder = encoder

        # For the report: held-out images, whose captions differ if they can.
        images = (data.conditioning == "captions" and data.held_out) or [*data.held_out, *data.training]
        candidates = shuffled(np.arange(min(len(images), 8 * _NUM_SHOWN)), len(images), "shown")
        distinct = {images[index].label or index: images[index] for index in candidates}
        self.shown = list(distinct.values())[:_NUM_SHOWN]
        own = config.samples.prompts
        if own is None or (own and config.stage > 1):
            self.prompts = [str(image.label) for image in self.shown]
        else:
            self.prompts = own[:_MOST_PROMPTS]
        self.sampled_texts = [*self.prompts, *filter(None, [config.samples.negative])]

    @functools.cached_property
    def read_prompts(self) -> ReadPrompts:
        return self._reader(self._task.num_words)

    @functools.cached_property
    def read_sampled_prompts(self) -> ReadPrompts:
        """These may be longer than any caption."""
        return self._reader(self._encoder.batch_length(self.sampled_texts) if self._encoder else 0)

    def _reader(self, num_words: int) -> ReadPrompts:
        if self._encoder is None:
            return self._task.model.classes or no_prompts
        return functools.partial(self._captions.batch, length=num_words)

    @functools.cached_property
    def _captions(self) -> Captions:
        assert self._encoder
        captions = Captions(self._encoder)
        if num_new := captions.add([*self.data.captions, *self.sampled_texts]):
            say("Embedded", f"{counted(num_new, 'caption')}, into {captions.path}")
        return captions

    def origin(self) -> dict[str, str]:
        _ = self.read_prompts  # Embedded now, so that the encoder's memory is free again before training needs it.
        return super().origin()

    def training(self, positions: np.ndarray) -> HostBatch:
        task = self._task
        images = [self.data.training[index] for index in self.indices(positions)]
        return batch_of(images, positions, task.blueprint, self.read_prompts, task.config)

    def validation(self, positions: np.ndarray) -> HostBatch:
        images = [self.data.held_out[index] for index in positions]
        return batch_of(images, positions, self._task.blueprint, self.read_prompts, None)

    def listing(self, positions: np.ndarray) -> list[tuple[str, str]]:
        images = [self.data.training[index] for index in self.indices(positions)]
        return [(image.name, str(image.label)) for image in images]
