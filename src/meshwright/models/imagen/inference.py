"""Samples with the trained stages of a cascade, and evaluates them."""

import copy
import dataclasses
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from meshwright.config.diffusion import DiffusionConfig, DiffusionSampling
from meshwright.data.images.captioned import read_captioned, square
from meshwright.data.images.opening import notes_of, open_sources
from meshwright.data.images.stored_image import StoredImage
from meshwright.data.order import shuffled
from meshwright.errors import InputError
from meshwright.io.terminal import counted, say, warn
from meshwright.kernels.tuning import TUNING
from meshwright.models.batched import InferenceRequest, apply
from meshwright.models.imagen import sampling
from meshwright.models.imagen.denoising import denoising_errors
from meshwright.models.imagen.drawing import Drawing, save
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.frechet import frechet_distance
from meshwright.models.imagen.inputs import batch_of
from meshwright.models.imagen.text import Captions, Encoder
from meshwright.models.imagen.unet import UNet
from meshwright.models.t5.hub import HeldT5Files, T5Files
from meshwright.nn.weights import Arrays
from meshwright.parallel import hosts
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.sharding import Execution
from meshwright.store.run_weights import RunWeights

MAX_BYTES = 2**33  # Of all the images of one call.
Features = Callable[[Sequence[np.ndarray], Execution], np.ndarray]  # From images' pixels to a row for each.
_DEFAULT_SAMPLES = 1000
_SAMPLING = tuple(key for key in DiffusionSampling.model_fields if key != "prompts")
_SETTINGS = (
    "stage",
    "model.encoder",
    "data.columns.image",
    "data.columns.caption",
    "data.splits",
    "data.quoted",
    "data.reading",
    *(f"samples.{each}" for each in _SAMPLING),
)


class Cascade:
    """The stages up to `stage`, or all. Each samples as its own run did, but for what `settings` give."""

    def __init__(self, request: InferenceRequest, hold: bool = False) -> None:
        """With `hold`, all the weights stay on the devices. Otherwise one model's are there at a time."""
        self._config: DiffusionConfig
        _, self._config = request.open(ImagenModel, _SETTINGS)
        self._request = request
        self._name = request.model
        self._execution = request.execution
        trained = ImagenModel.cascade(request.model)
        last = self._config.stage if "stage" in request.settings else max(trained)
        if last not in trained:
            raise InputError(f"{self._name} has no trained stage {last}.", f"It has: {', '.join(map(str, trained))}.")
        self._stages = {number: stage for number, stage in trained.items() if number <= last}
        self._files = functools.cache(HeldT5Files if hold else T5Files)
        self._held = {number: each.on_devices(self._execution.mesh) for number, each in self._stages.items() if hold}

    def sampling_with(self, settings: Mapping[str, Any]) -> "Cascade":
        changed = copy.copy(self)
        request = dataclasses.replace(self._request, settings={**self._request.settings, **settings})
        changed._config = request.config(ImagenModel, _SETTINGS)
        return changed

    def _encoder(self, stage: ImagenModel) -> Encoder:
        try:
            files = self._files(self._config.model.encoder or stage.encoder, stage.tokenizer)
        except InputError as error:
            fix = f"{error.fix} If it has moved, add --set model.encoder=MODEL"
            raise InputError(f"The run's text encoder cannot be opened: {error.problem}", fix) from error
        stage.check_encoder(files)
        return Encoder(files, stage.max_tokens)

    def _sampling(self, stage: ImagenModel) -> DiffusionSampling:
        given = self._config.samples
        return stage.sampling.model_copy(update={key: getattr(given, key) for key in given.model_fields_set})

    def _chain(self) -> list[ImagenModel]:
        chain: list[ImagenModel] = []
        while stage := self._stages.get(len(chain) + 1):
            wanted = stage.description.architecture.small_size
            if chain and wanted != (size := chain[-1].description.architecture.image_size):
                raise InputError(
                    f"Stage {len(chain)} gives {size} pixels, and stage {len(chain) + 1} enlarges {wanted}.",
                    f"Train that again with model.architecture.small_size={size}, or add --set stage={len(chain)}",
                )
            chain.append(stage)
        missing = f"Stage {len(chain) + 1} of {self._name} is not trained"
        if not chain:
            raise InputError(
                f"{missing}, so there is nothing to enlarge.", "Train it, or name the cascade's own folder."
            )
        if len(chain) < len(self._stages):
            warn(f"{missing}, so the later ones are left out.")
        return chain

    def _images(self, chain: Sequence[ImagenModel], prompts: Sequence[str], seeds: Sequence[int]) -> np.ndarray:
        with hosts.together():
            encoders = [self._encoder(each) for each in chain]
        images = None
        embedded = dict[Any, dict[str, np.ndarray]]()
        for stage, encoder in zip(chain, encoders, strict=True):
            settings = self._sampling(stage)
            described = stage.description
            texts = list(dict.fromkeys([*prompts, *filter(None, [settings.negative])]))
            if (key := (encoder.files, encoder.max_tokens, settings.negative)) not in embedded:
                if max(encoder.lengths(texts)) > encoder.max_tokens:
                    warn(f"A prompt is cut at {encoder.max_tokens} tokens, as captions were in training.")
                embedded[key] = dict(encoder.embed(texts))
            model = self._held.get(described.stage) or stage.on_devices(self._execution.mesh)
            images = sampling.sample_stage(
                model, described.stage, embedded[key], prompts, seeds, images, settings, self._execution
            )
        assert images is not None
        return images

    def draw(self, prompts: Sequence[str], n: int, seed: int | None, out: Path | None) -> list[Drawing]:
        """A prompt's images have the seeds `seed`, `seed + 1` and so on."""
        chain = self._chain()
        side = chain[-1].description.architecture.image_size
        seed = secrets.randbelow(10**6) if seed is None else seed
        if not prompts or n < 1 or not 0 <= seed <= 2**32 - n:
            raise InputError(
                "There is no prompt, or -n is below 1, or the seed is out of range.",
                "Give a seed from 0 to 4,000,000,000.",
            )
        _check_size(len(prompts) * n, side)
        methods = [sampling.Method.of(self._sampling(each), each.description.stage) for each in chain]
        negative = self._sampling(chain[0]).negative
        if negative and all(each.guidance == 1 for each in methods):
            raise InputError("A negative prompt does nothing at a guidance of 1.", "Raise --guidance.")
        if out:
            try:
                out.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot write into {out}: {error.strerror}.", "Choose another --out.") from error
        say("Model", f"{self._name}: {counted(len(chain), 'stage')}, to {side} pixels")
        self._request.announce()
        texts = [each for each in prompts for _ in range(n)]
        seeds = [seed + each for _ in prompts for each in range(n)]
        stages = [
            {"step": cast(RunWeights, each.weights).step, **method._asdict()}
            for each, method in zip(chain, methods, strict=True)
        ]
        drawings = [
            Drawing(text, pixels, {"seed": own, "negative": negative, "stages": stages})
            for text, own, pixels in zip(texts, seeds, self._images(chain, texts, seeds), strict=True)
        ]
        return [save(each, out) for each in drawings] if out else drawings

    def evaluate(self, features: Features | None = None, limit: int | None = None) -> dict[str, Any]:
        """The fields of an `Evaluation`. The Fréchet distance is measured in the `features`, if there are any."""
        if not self._request.paths:
            raise InputError("There are no images to evaluate on.", "Name captioned images after the model.")
        with hosts.together():
            chain = self._chain() if features else []
            sources = open_sources(self._request.paths, self._config.data)
            data = read_captioned(sources, "test", "validation", "all")
        hosts.agree({"the data's fingerprint": data.fingerprint[:12]})
        count = min(len(data.images), _DEFAULT_SAMPLES if limit is None else limit)
        if features and count < 2:
            raise InputError("A Fréchet distance needs two images or more.", "Give it more, or raise --limit.")
        side = chain[-1].description.architecture.image_size if chain else 0
        _check_size(count, side)

        found_data = f"{counted(len(data.images), 'image')} from {data.name}"
        self._request.announce(found_data, data.notes + notes_of(sources))
        losses = {str(number): self._loss(stage, data.images) for number, stage in self._stages.items()}
        found = {"loss": next(iter(losses.values())), "stage_losses": losses, "examples": len(data.images)}
        if features:
            some = [data.images[index] for index in shuffled(np.arange(count), len(data.images), "judged")]
            sampled = self._images(chain, [str(each.label) for each in some], range(count))
            real = [np.asarray(square(each, side)) for each in some]
            both = features([*real, *sampled], self._execution)
            found |= {"frechet_distance": frechet_distance(both[:count], both[count:]), "drawn": count}
        return found | {"unreadable": len(data.unreadable)}

    def _loss(self, stage: ImagenModel, images: Sequence[StoredImage]) -> float:
        """With the noise that validation uses."""
        execution = self._execution
        texts = list(dict.fromkeys(str(each.label) for each in images))
        with hosts.together():
            encoder = self._encoder(stage)
            captions = Captions(encoder)
            captions.add(texts)
        num_words = encoder.batch_length(texts)
        model = stage.on_devices(execution.mesh)

        def run(model: UNet, batch: Arrays) -> Arrays:
            return {"errors": denoising_errors(model, batch, execution)[0]}

        def read(indices: np.ndarray) -> HostBatch:
            return batch_of([images[index] for index in indices], indices, model, captions, num_words, None)

        most = TUNING[execution.platform].diffusion_pixels_per_device // model.config.trained_size**2
        errors = apply(run, model, read, len(images), most, execution, "image")["errors"]
        return float(errors.mean(dtype=np.float64))


def _check_size(count: int, side: int) -> None:
    if count * max(3 * side**2, 2**13) > MAX_BYTES:
        raise InputError(
            f"{counted(count, 'image')} of {side} pixels are past the limit of {MAX_BYTES // 2**30} GiB at once.",
            "Ask for fewer.",
        )
