"""What a diffusion run's report shows: some real images, and samples for their captions as training goes on."""

import numpy as np

from meshwright.data.images.captioned import square
from meshwright.models.imagen.inputs import shrunk
from meshwright.models.imagen.sampling import sample_stage
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.denoise.batches import CaptionedBatches
from meshwright.tasks.denoise.task import Denoising
from meshwright.training.figures import Figure, Gallery, gallery


def report_figures(
    task: Denoising, batches: CaptionedBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    if trained:
        samples = sample_gallery(task, batches, weights, execution, "After training")
        return [samples] if samples else []
    real = [np.asarray(square(image, task.blueprint.config.image_size)) for image in batches.shown]
    return [gallery("Real images", real, [str(image.label)[:100] for image in batches.shown])]


def sample_gallery(
    task: Denoising, batches: CaptionedBatches, weights: Arrays, execution: Execution, title: str
) -> Gallery | None:
    """The same prompts from the same noise. A later stage enlarges held-out images, not sampled ones."""
    prompts = batches.prompts
    if not prompts:
        return None
    unet = task.blueprint.config
    small = None
    if unet.small_size:
        small = np.stack([shrunk(square(image, unet.image_size), unet) for image in batches.shown])
    model = fill(task.blueprint, weights)
    vectors = batches.captions.read(batches.sampled_texts)
    seeds = range(len(prompts))
    pixels = sample_stage(model, task.config.stage, vectors, prompts, seeds, small, task.config.samples, execution)
    return gallery(title, pixels, [prompt[:100] for prompt in prompts])
