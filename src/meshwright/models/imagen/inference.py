"""Samples with the trained stages of a cascade."""

import copy
import dataclasses
import functools
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from meshwright.config.diffusion import DiffusionConfig, DiffusionSampling
from meshwright.errors import InputError
from meshwright.io.terminal import counted, say, warn, working
from meshwright.kernels.attention.across import choose_unet_kernel
from meshwright.models.batched import InferenceRequest, batch_size_for
from meshwright.models.imagen.drawing import Drawing, save
from meshwright.models.imagen.editing import Edit
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.prompts import ReadPrompts, no_prompts
from meshwright.models.imagen.sampling import Canvas, Method, StageSampler, caution, most_at_once, moves_for
from meshwright.models.imagen.text import Encoder
from meshwright.models.imagen.unet import UNet
from meshwright.models.t5.hub import HeldT5Files, T5Files
from meshwright.parallel import hosts

MAX_BYTES = 2**33  # Of all the images of one call.
_SAMPLING = tuple(f"samples.{key}" for key in DiffusionSampling.model_fields if key != "prompts")
_SETTINGS = (
    "stage",
    "model.encoder",
    "data.columns.image",
    "data.columns.caption",
    "data.splits",
    "data.quoted",
    "data.reading",
    *_SAMPLING,
)
# Told of each step: the share of the work that is done, and a function that gives a guess at the images so far.
Watcher = Callable[[float, Callable[[], np.ndarray]], None]


class ImageOrder(NamedTuple):
    """Images to make, all checked. There is a prompt and a seed for each."""

    prompts: list[str]
    seeds: list[int]
    edit: Edit | None
    chain: list[ImagenModel]

    @property
    def side(self) -> int:
        return self.chain[-1].architecture.image_size

    @property
    def size(self) -> tuple[int, int]:
        return self.edit.image.size if self.edit and self.edit.repainted is not None else (self.side, self.side)

    def canvas(self, stage: ImagenModel) -> Canvas | None:
        """An image that is merely enlarged is not also started from."""
        edit = self.edit
        if edit is None or (self.chain[0].architecture.small_size and edit.strength is None and edit.repainted is None):
            return None
        return edit.canvas(stage.architecture.image_size)


class Cascade:
    """The stages up to `stage`, or all. Each samples as its own run did, but for what `settings` give."""

    def __init__(self, request: InferenceRequest, upscaler: str | Path | None = None, hold: bool = False) -> None:
        """With `hold`, all the weights stay on the devices. Otherwise one model's are there at a time."""
        self.config: DiffusionConfig
        _, self.config = request.open(ImagenModel, _SETTINGS)
        self.request = request
        self.name = str(request.model)
        with hosts.together():
            trained = ImagenModel.cascade(request.model)
            trained = _joined(trained, upscaler, request) if upscaler else trained
        last = self.config.stage if "stage" in request.settings else max(trained)
        if last not in trained:
            raise InputError(f"{self.name} has no trained stage {last}.", f"It has: {', '.join(map(str, trained))}.")
        self.stages = {
            number: stage.with_encoder(self.config.model.encoder) for number, stage in trained.items() if number <= last
        }
        for note in dict.fromkeys(note for stage in self.stages.values() for note in stage.notes):
            warn(note)
        head_dims = [dim for stage in self.stages.values() for dim in stage.head_dims]
        self.execution = request.fastest_execution(head_dims, choose_unet_kernel)
        self.fixed_batch_sizes: Sequence[int] = ()  # If there are any, no request has a shape of its own to compile.
        self._files = functools.cache(HeldT5Files if hold else T5Files)
        self._held: dict[int, UNet] = {}
        self._held = {number: self.network(stage) for number, stage in self.stages.items() if hold}

    def sampling_with(self, settings: Mapping[str, Any]) -> "Cascade":
        changed = copy.copy(self)
        dataclasses.replace(self.request, settings=settings).config(ImagenModel, _SAMPLING)
        request = dataclasses.replace(self.request, settings={**self.request.settings, **settings})
        changed.config = request.config(ImagenModel, _SETTINGS)
        return changed

    def network(self, stage: ImagenModel) -> UNet:
        if stage.description.stage in self._held:
            return self._held[stage.description.stage]
        with working("Loading", "the weights"):
            return stage.on_devices(self.execution.mesh)

    def encoder(self, stage: ImagenModel) -> Encoder:
        usage = stage.usage
        try:
            files = self._files(usage.encoder, usage.tokenizer) if usage.encoder else stage.encoder_files
        except InputError as error:
            fix = f"{error.fix} If it has moved, add --set model.encoder=MODEL" if usage.encoder else error.fix
            raise InputError(f"The text encoder cannot be opened: {error.problem}", fix) from error
        stage.check_encoder(files)
        return Encoder(files, usage.max_tokens, padded=stage.architecture.diffusers is not None)

    def sampling(self, stage: ImagenModel) -> DiffusionSampling:
        given = self.config.samples
        changes = {key: getattr(given, key) for key in given.model_fields_set}
        return stage.usage.sampling.model_copy(update=changes | ({} if stage.can_guide else {"guidance": [1.0]}))

    @functools.cached_property
    def chain(self) -> list[ImagenModel]:
        """The stages that follow one another from the first that is trained."""
        chain = [next(iter(self.stages.values()))]
        while stage := self.stages.get(number := chain[-1].description.stage + 1):
            size = chain[-1].architecture.image_size
            if (wanted := stage.architecture.small_size) != size:
                raise InputError(
                    f"Stage {number - 1} gives {size} pixels, and stage {number} enlarges {wanted}.",
                    f"Train that again with model.architecture.small_size={size}, or add --set stage={number - 1}",
                )
            chain.append(stage)
        if len(chain) < len(self.stages):
            warn(f"Stage {number} of {self.name} is not trained, so the later ones are left out.")
        return chain

    @property
    def takes_prompt(self) -> bool:
        return any(stage.takes_prompt for stage in self.chain)

    @property
    def needs_prompt(self) -> bool:
        return any(stage.reads_text and stage.usage.conditioning != "none" for stage in self.chain)

    def check_needs_no_prompt(self) -> None:
        if self.needs_prompt:
            raise InputError(f"{self.name} needs a prompt.", "Give a PROMPT, or --prompts FILE with one a line.")

    def order(self, prompts: Sequence[str], n: int, seed: int | None, edit: Edit | None = None) -> ImageOrder:
        """A prompt's images have the seeds `seed`, `seed + 1` and so on."""
        seed = secrets.randbelow(10**6) if seed is None else seed
        if not prompts or n < 1 or not 0 <= seed <= 2**32 - n:
            raise InputError(
                "There is no prompt, or -n is below 1, or the seed is out of range.",
                "Give a seed from 0 to 4,000,000,000.",
            )
        order = ImageOrder([], [], edit, self.chain)
        if self.chain[0].architecture.small_size and edit is None:
            raise InputError(
                f"Stage 1 of {self.name} is not trained, so there is nothing to enlarge.",
                "Give an image with --init-image, or name a first stage as the model and this as its --upscaler.",
            )
        check_size(len(prompts) * n, *order.size)
        self._check_prompts(prompts)
        for stage in self.chain:
            moves_for(stage.architecture, stage.description.stage, self.sampling(stage), None)
        return order._replace(
            prompts=[each for each in prompts for _ in range(n)],
            seeds=[seed + each for _ in prompts for each in range(n)],
        )

    def _check_prompts(self, prompts: Sequence[str]) -> None:
        given = self.config.samples
        negative = self.sampling(self.chain[0]).negative
        if any(prompts) and not self.takes_prompt:
            raise InputError(f"{self.name} is unconditional, and takes no prompt.", "Leave it out.")
        wants_guidance = "guidance" in given.model_fields_set and set(given.guidance) != {1}
        if wants_guidance and not any(stage.can_guide for stage in self.chain):
            raise InputError(
                f"{self.name} did not learn both with and without a prompt, which guidance needs.", "Leave it out."
            )
        if negative and all(
            Method.of(self.sampling(each), each.description.stage).guidance == 1 for each in self.chain
        ):
            raise InputError("A negative prompt does nothing at a guidance of 1.", "Raise --guidance, or leave it out.")
        for stage in self.chain:
            if stage.classes:
                stage.classes([*prompts, *filter(None, [negative])])

    def _readers(self, order: ImageOrder) -> list[ReadPrompts]:
        """Every text is embedded first, so that no encoder is on the devices beside a U-Net."""
        with hosts.together():
            encoders = [self.encoder(stage) if stage.reads_text else None for stage in order.chain]
        embedded: dict[Any, ReadPrompts] = {}
        readers: list[ReadPrompts] = []
        for stage, encoder in zip(order.chain, encoders, strict=True):
            if encoder is None:
                readers.append(stage.classes or no_prompts)
                continue
            negative = self.sampling(stage).negative or None
            texts = encoder.needed_for([*order.prompts, negative])
            if (key := (encoder.files.fingerprint, encoder.max_tokens, encoder.padded, negative)) not in embedded:
                if max(encoder.lengths(texts)) > encoder.max_tokens:
                    warn(f"A prompt is cut at {encoder.max_tokens} tokens, as captions were in training.")
                length = encoder.max_tokens if self.fixed_batch_sizes else encoder.batch_length(texts)
                with working("Embedding", "the prompts"):
                    embedded[key] = encoder.reader(dict(encoder.embed(texts)), length)
            readers.append(embedded[key])
        return readers

    def batch_size(self, stage: ImagenModel, count: int) -> int:
        count = next((size for size in self.fixed_batch_sizes if size >= count), count)
        count = min(count, max(self.fixed_batch_sizes, default=count))
        return batch_size_for(count, most_at_once(stage.architecture.image_size, self.execution), self.execution)

    def images(self, order: ImageOrder, watcher: Watcher | None = None) -> np.ndarray:
        """At the last stage's size."""
        images = None
        if order.edit and (small_size := order.chain[0].architecture.small_size):
            images = np.stack([order.edit.pixels(small_size)] * len(order.prompts))
        for index, (stage, reader) in enumerate(zip(order.chain, self._readers(order), strict=True)):

            def watch(done: int, total: int, so_far: Callable[[], np.ndarray], before: int = index) -> None:
                assert watcher
                watcher((before + done / total) / len(order.chain), so_far)

            settings = self.sampling(stage)
            if not (any(order.prompts) or settings.negative or stage.reads_text or self.fixed_batch_sizes):
                settings = settings.model_copy(update={"guidance": [1.0]})  # Both predictions would be the same.
            images = StageSampler(
                self.network(stage), stage.description.stage, reader, settings, self.execution
            ).sample(
                order.prompts,
                order.seeds,
                images,
                order.canvas(stage),
                self.batch_size(stage, len(order.prompts)),
                watch if watcher else None,
            )
        assert images is not None
        return images

    def drawings(self, order: ImageOrder, watcher: Watcher | None = None) -> list[Drawing]:
        stages = [
            {"step": getattr(stage.weights, "step", None), **Method.of(self.sampling(stage), number)._asdict()}
            for number, stage in enumerate(order.chain, order.chain[0].description.stage)
        ]
        first = self.sampling(order.chain[0])
        settings: dict[str, Any] = {"negative": first.negative, "stages": stages}
        if first.sampler == "edm":
            settings |= first.model_dump(include={"churn", "churn_min", "churn_max", "churn_noise"})
        if canvas := order.canvas(order.chain[0]):
            settings |= {"strength": canvas.strength} | ({"resample": first.resample} if canvas.kept.any() else {})
        finish = order.edit.finished if order.edit else np.asarray
        return [
            Drawing(prompt, finish(pixels), {"seed": seed, **settings})
            for prompt, seed, pixels in zip(order.prompts, order.seeds, self.images(order, watcher), strict=True)
        ]

    def announce(self) -> None:
        side = self.chain[-1].architecture.image_size
        say("Model", f"{self.name}: {counted(len(self.chain), 'stage')}, to {side} pixels")
        self.request.announce()

    def draw(self, order: ImageOrder, out: Path | None) -> list[Drawing]:
        if out:
            try:
                out.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot write into {out}: {error.strerror}.", "Choose another --out.") from error
        self.announce()
        for stage in order.chain:
            if note := caution(stage.architecture, stage.description.stage, self.sampling(stage)):
                warn(note)
        if order.edit:
            say("Image", order.edit.describe(order.chain[0].architecture.small_size or order.side))
        drawings = self.drawings(order)
        return [save(each, out) for each in drawings] if out else drawings


def _joined(stages: dict[int, ImagenModel], upscaler: str | Path, request: InferenceRequest) -> dict[int, ImagenModel]:
    """The upscaler's stages take the places of any that the model has. One without an encoder shares the first's."""
    request.loader.open(ImagenModel, upscaler)  # Another kind of model is refused.
    later = {number: stage for number, stage in ImagenModel.cascade(upscaler).items() if number > 1}
    if not later:
        raise InputError(f"{upscaler} has no stage that enlarges images.", "Name one such as DeepFloyd/IF-II-M-v1.0.")
    first = next(iter(stages.values())).usage
    later = {number: each if each.usage.encoder else each.with_encoder(first.encoder) for number, each in later.items()}
    return dict(sorted((stages | later).items()))


def check_size(count: int, width: int, height: int) -> None:
    if count * max(3 * width * height, 2**13) > MAX_BYTES:
        raise InputError(
            f"{counted(count, 'image')} of {width}x{height} are past the limit of {MAX_BYTES // 2**30} GiB at once.",
            "Ask for fewer.",
        )
