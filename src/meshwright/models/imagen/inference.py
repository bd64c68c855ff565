"""Draws with the trained stages of a cascade, and evaluates them."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.config import DiffusionConfig, finetune_config
from meshwright.config.diffusion import Sampling
from meshwright.data.images.opening import notes_of, open_sources
from meshwright.data.images.stored_image import Picture
from meshwright.data.order import shuffled
from meshwright.errors import InputError
from meshwright.io.terminal import counted, say, warn
from meshwright.models.batched import apply, check_settings, execution_for
from meshwright.models.coatnet.family import open_classifier
from meshwright.models.imagen import frechet, sampling
from meshwright.models.imagen.drawing import Drawing, save
from meshwright.models.imagen.family import Source, open_cascade
from meshwright.models.imagen.text import Captions, Encoder, padded_length
from meshwright.models.t5.hub import T5Files
from meshwright.nn.weights import Arrays, fill, named
from meshwright.parallel import hosts
from meshwright.parallel.devices import Hardware
from meshwright.tasks.denoise.batches import batch_of, read_captioned, square
from meshwright.tasks.denoise.task import Denoising

MAX_BYTES = 2**33  # Of all the pictures of one call.
_DEFAULT_DRAWN = 1000
_SAMPLING = tuple(key for key in Sampling.model_fields if key != "prompts")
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


class Trained:
    """The stages up to `stage`, or all. Each samples as its own run did, but for what `settings` give."""

    def __init__(
        self,
        model: str | Path,
        paths: Sequence[str],
        settings: Mapping[str, Any],
        dtype: str | None,
        mesh: str | None,
        hardware: Hardware,
    ) -> None:
        check_settings(settings, _SETTINGS)
        config = finetune_config(model, paths or ["none"], {}, {**settings, "compute.dtype": dtype}, "diffusion")
        assert isinstance(config, DiffusionConfig)
        self._name, self._paths, self._config = model, paths, config
        self._execution, self._devices = execution_for(hardware, config.compute.dtype, mesh)
        with hosts.together():
            trained = open_cascade(model)
        if "stage" in settings and config.stage not in trained:
            raise InputError(
                f"{model} has no trained stage {config.stage}.", f"It has: {', '.join(map(str, trained))}."
            )
        self._stages = {
            number: each for number, each in trained.items() if "stage" not in settings or number <= config.stage
        }
        self._files = functools.cache(T5Files)

    def _encoder(self, stage: Source) -> Encoder:
        try:
            files = self._files(self._config.model.encoder or stage.encoder, stage.tokenizer)
        except InputError as error:
            fix = f"{error.fix} If it has moved, add --set model.encoder=MODEL"
            raise InputError(f"The run's text encoder cannot be opened: {error.problem}", fix) from error
        stage.check_encoder(files)
        return Encoder(files, stage.max_tokens)

    def _sampling(self, stage: Source) -> Sampling:
        given = self._config.samples
        return stage.sampling.model_copy(update={key: getattr(given, key) for key in given.model_fields_set})

    def _chain(self) -> list[Source]:
        chain: list[Source] = []
        while stage := self._stages.get(len(chain) + 1):
            wanted = stage.description.architecture.small_size
            if chain and wanted != (size := chain[-1].description.architecture.image_size):
                raise InputError(
                    f"Stage {len(chain)} draws {size} pixels, and stage {len(chain) + 1} enlarges {wanted}.",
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

    def _pictures(self, chain: Sequence[Source], prompts: Sequence[str], seeds: Sequence[int]) -> np.ndarray:
        with hosts.together():
            encoders = [self._encoder(each) for each in chain]
        pictures, embedded = None, dict[Any, dict[str, np.ndarray]]()
        for stage, encoder in zip(chain, encoders, strict=True):
            settings, described = self._sampling(stage), stage.description
            texts = list(dict.fromkeys([*prompts, *filter(None, [settings.negative])]))
            if (key := (encoder.files, encoder.max_tokens, settings.negative)) not in embedded:
                if max(encoder.lengths(texts)) > encoder.max_tokens:
                    warn(f"A prompt is cut at {encoder.max_tokens} tokens, as captions were in training.")
                embedded[key] = dict(encoder.embed(texts))
            model = fill(described.blueprint(), stage.load(named(described.blueprint()), self._execution.mesh))
            pictures = sampling.draw(
                model, described.stage, embedded[key], prompts, seeds, pictures, settings, self._execution
            )
        assert pictures is not None
        return pictures

    def draw(self, prompts: Sequence[str], n: int, seed: int | None, out: Path | None) -> list[Drawing]:
        """A prompt's pictures have the seeds `seed`, `seed + 1` and so on."""
        chain = self._chain()
        side, seed = chain[-1].description.architecture.image_size, secrets.randbelow(10**6) if seed is None else seed
        if not prompts or n < 1 or not 0 <= seed <= 2**32 - n:
            raise InputError(
                "There is no prompt, or -n is below 1, or the seed is out of range.", "Give a seed from 0 to 2^31."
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
        say("Devices", self._devices)
        texts, seeds = [each for each in prompts for _ in range(n)], [seed + each for _ in prompts for each in range(n)]
        stages = [
            {"step": each.stored and each.stored.step, **method._asdict()}
            for each, method in zip(chain, methods, strict=True)
        ]
        drawings = [
            Drawing(text, pixels, {"seed": own, "negative": negative, "stages": stages})
            for text, own, pixels in zip(texts, seeds, self._pictures(chain, texts, seeds), strict=True)
        ]
        return [save(each, out) for each in drawings] if out else drawings

    def evaluate(self, classifier: str | Path | None = None, limit: int | None = None) -> dict[str, Any]:
        """The fields of an `Evaluation`."""
        if not self._paths:
            raise InputError("There are no pictures to evaluate on.", "Name captioned pictures after the model.")
        with hosts.together():
            judge, chain = (open_classifier(classifier), self._chain()) if classifier else (None, [])
            sources = open_sources(self._paths, self._config.data)
            data = read_captioned(sources, "test", "validation", "all")
        hosts.agree({"the data's fingerprint": data.fingerprint[:12]})
        count = min(len(data.pictures), _DEFAULT_DRAWN if limit is None else limit)
        if judge and count < 2:
            raise InputError("A Fréchet distance needs two pictures or more.", "Give it more, or raise --limit.")
        side = chain[-1].description.architecture.image_size if chain else 0
        _check_size(count, side)
        say("Data", f"{counted(len(data.pictures), 'picture')} from {data.name}")
        for note in data.notes + notes_of(sources):
            warn(note)
        say("Devices", self._devices)
        losses = {str(number): self._loss(each, data.pictures) for number, each in self._stages.items()}
        found = {"loss": next(iter(losses.values())), "stage_losses": losses, "examples": len(data.pictures)}
        if judge:
            some = [data.pictures[row] for row in shuffled(np.arange(count), len(data.pictures), "judged")]
            drawn = self._pictures(chain, [str(each.label) for each in some], range(count))
            real = np.stack([np.asarray(square(each, side)) for each in some])
            found |= {"frechet_distance": frechet.distance(judge, real, drawn, self._execution), "drawn": count}
        return found | {"unreadable": data.unreadable}

    def _loss(self, stage: Source, pictures: Sequence[Picture]) -> float:
        """With the noise that validation uses."""
        texts, execution = list(dict.fromkeys(str(each.label) for each in pictures)), self._execution
        with hosts.together():
            encoder = self._encoder(stage)
            captions = Captions(encoder)
            captions.add(texts)
        num_words = min(padded_length(max(encoder.lengths(texts))), encoder.max_tokens)
        objective = Denoising(stage.description.blueprint(), self._config, num_words)

        def run(weights: Arrays, batch: Arrays) -> Arrays:
            return {"errors": objective.errors(weights, batch, execution)[0]}

        def read(rows: np.ndarray) -> dict[str, np.ndarray]:
            return batch_of([pictures[row] for row in rows], rows, objective, captions, None)

        most = sampling.PIXELS_A_DEVICE[execution.platform] // stage.description.architecture.trained_size**2
        weights = stage.load(objective.trained, execution.mesh)
        return float(
            apply(run, weights, read, len(pictures), most, execution, "picture")["errors"].mean(dtype=np.float64)
        )


def _check_size(count: int, side: int) -> None:
    if count * max(3 * side**2, 2**13) > MAX_BYTES:
        raise InputError(
            f"{counted(count, 'picture')} of {side} pixels are past the limit of {MAX_BYTES // 2**30} GiB at once.",
            "Ask for fewer.",
        )
