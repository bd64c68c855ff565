"""Measures a cascade: each stage's loss, how like real images its samples are, and how well they follow prompts."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from meshwright.config.diffusion import ConditionedOn
from meshwright.data.images.captioned import count_labels, open_conditioned, read_conditioned, square
from meshwright.data.images.opening import notes_of
from meshwright.data.images.stored_image import StoredImage
from meshwright.data.order import shuffled
from meshwright.errors import InputError
from meshwright.io.terminal import counted
from meshwright.models.batched import apply
from meshwright.models.imagen.denoising import denoising_errors
from meshwright.models.imagen.distances import frechet_distance, kernel_distance
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.inference import Cascade, ImageOrder, check_size
from meshwright.models.imagen.inputs import batch_of
from meshwright.models.imagen.prompts import ReadPrompts, no_prompts
from meshwright.models.imagen.sampling import most_at_once
from meshwright.models.imagen.text import Captions
from meshwright.models.imagen.unet import UNet
from meshwright.models.media.family import ImageFamily
from meshwright.nn.weights import Arrays
from meshwright.parallel import hosts
from meshwright.parallel.feed import HostBatch

_DEFAULT_SAMPLES = 1000
_SPLITS = ("test", "validation", "all")


class Judges(NamedTuple):
    features: ImageFamily | None = None
    prompts: ImageFamily | None = None  # It reads text too.


def evaluate_cascade(cascade: Cascade, judges: Judges, limit: int | None) -> dict[str, Any]:
    """The fields of an `Evaluation`."""
    request = cascade.request
    if not request.paths:
        raise InputError("There are no images to evaluate on.", "Name some after the model.")
    with hosts.together():
        conditioning = _conditioning(cascade)
        if judges.prompts and conditioning == "none":
            raise InputError("The model or the images have no prompts to score.", "Leave --prompt-scorer out.")
        sources = open_conditioned(request.paths, cascade.config.data, conditioning)
        data = read_conditioned(sources, conditioning, *_SPLITS)
    hosts.agree({"the data's fingerprint": data.fingerprint[:12]})
    count = min(len(data.images), _DEFAULT_SAMPLES if limit is None else limit)
    some = [data.images[index] for index in shuffled(np.arange(max(count, 0)), len(data.images), "judged")]
    order = None
    if any(judges):
        if count < 2:
            raise InputError("A Fréchet distance or a score needs two images or more.", "Give more, or raise --limit.")
        order = cascade.order([str(each.label) for each in some], 1, 0)._replace(seeds=list(range(count)))
        check_size(2 * count, *order.size)

    request.announce(f"{counted(len(data.images), 'image')} from {data.name}", data.notes + notes_of(sources))
    losses = {str(number): _loss(cascade, stage, data.images) for number, stage in cascade.stages.items()}
    found = {"loss": next(iter(losses.values())), "stage_losses": losses, "examples": len(data.images)}
    scores = _scores(cascade, order, some, judges) if order else {}
    return found | scores | {"unreadable": len(data.unreadable)}


def _conditioning(cascade: Cascade) -> ConditionedOn:
    """As in training. But a model of classes that can do without one also takes images without labels."""
    stage = next(iter(cascade.stages.values()))
    if stage.reads_text:
        return stage.usage.conditioning or "captions"
    if not stage.takes_prompt or stage.usage.conditioning == "none":
        return "none"
    needs_labels = not stage.can_guide
    return "classes" if needs_labels or count_labels(cascade.request.paths, cascade.config.data, *_SPLITS) else "none"


def _loss(cascade: Cascade, stage: ImagenModel, images: Sequence[StoredImage]) -> float:
    """With the noise that validation uses."""
    execution = cascade.execution
    read_prompts: ReadPrompts = stage.classes or no_prompts
    texts = list(dict.fromkeys(str(each.label) for each in images))
    if stage.reads_text:
        with hosts.together():
            encoder = cascade.encoder(stage)
            captions = Captions(encoder)
            captions.add(texts)
        read_prompts = functools.partial(captions.batch, length=encoder.batch_length(texts))
    elif stage.classes:
        stage.classes(texts)
    model = cascade.network(stage)

    def run(model: UNet, batch: Arrays) -> Arrays:
        return {"errors": denoising_errors(model, batch, execution).squared}

    def read(indices: np.ndarray) -> HostBatch:
        return batch_of([images[index] for index in indices], indices, model, read_prompts, None)

    most = most_at_once(model.config.trained_size, execution)
    errors = apply(run, model, read, len(images), most, execution, "image")["errors"]
    return float(errors.mean(dtype=np.float64))


def _scores(cascade: Cascade, order: ImageOrder, images: Sequence[StoredImage], judges: Judges) -> dict[str, Any]:
    """The real images are first brought to the samples' size, so that sharpness alone does not tell them apart."""
    count = len(images)
    both = [*(np.asarray(square(each, order.side)) for each in images), *cascade.images(order)]
    found: dict[str, Any] = {"drawn": count, "comparable_with": {}}
    if judge := judges.features:
        features = judge.features_of(both, cascade.request.fastest_execution(judge.head_dims))
        found["frechet_distance"] = frechet_distance(features[:count], features[count:])
        found["kernel_distance"] = kernel_distance(features[:count], features[count:])
        same = f"the features of {judge.name} and these real images at {order.side} pixels"
        found["comparable_with"] |= {
            "frechet_distance": f"Others with {same}, and {count:,} samples. Not with published FIDs, which use "
            "Inception's features and 50,000.",
            "kernel_distance": f"Others with {same}, for any number of samples. Not with published KIDs.",
        }
    if judge := judges.prompts:
        encoder = judge.encoder(cascade.request.fastest_execution(judge.head_dims), None)
        vectors = encoder.encode([encoder.item_of(each, "") for each in both]).values["images"]
        texts, rows = np.unique(order.prompts, return_inverse=True)
        cosines = (vectors.reshape(2, count, -1) * encoder.text_vectors(texts.tolist())[rows][None]).sum(2)
        found["real_prompt_score"], found["prompt_score"] = (100 * cosines.mean(1)).tolist()
        found["comparable_with"]["prompt_score"] = (
            f"Others from {judge.name} on these prompts, such as the real images' own. Not with another scorer's."
        )
    return found
