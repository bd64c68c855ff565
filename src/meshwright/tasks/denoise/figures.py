"""What a diffusion run's report shows: some real images, and samples for their captions as training goes on."""

import numpy as np

from meshwright.data.images.captioned import square
from meshwright.models.imagen.inputs import shrunk
from meshwright.models.imagen.sampling import Method, StageSampler
from meshwright.nn.weights import Arrays, fill
from meshwright.parallel.sharding import Execution
from meshwright.tasks.denoise.batches import CaptionedBatches
from meshwright.tasks.denoise.task import Denoising
from meshwright.training.figures import Figure, Gallery, gallery

_QUICK_STEPS = 10


def report_figures(
    task: Denoising, batches: CaptionedBatches, weights: Arrays, execution: Execution, trained: bool
) -> list[Figure]:
    if trained:
        samples = sample_gallery(task, batches, weights, execution, "After training", is_last=True)
        return [samples] if samples else []
    real = [np.asarray(square(image, task.blueprint.config.image_size)) for image in batches.shown]
    return [gallery("Real images", real, [str(image.label)[:100] for image in batches.shown])]


def sample_gallery(
    task: Denoising, batches: CaptionedBatches, weights: Arrays, execution: Execution, title: str, is_last: bool = False
) -> Gallery | None:
    """The same prompts from the same noise. A later stage enlarges held-out images, not sampled ones."""
    prompts = batches.prompts
    if not prompts:
        return None
    unet = task.blueprint.config
    small = None
    if unet.small_size:
        small = np.stack([shrunk(square(image, unet.image_size), unet) for image in batches.shown])
    stage = task.config.stage
    settings = task.config.samples
    if not (task.model.can_guide and any(prompts)):
        settings = settings.model_copy(update={"guidance": [1.0]})
    if unet.diffusers and not is_last:  # Or a short fine-tune would spend longer on samples than on its steps.
        steps = min(Method.of(settings, stage).steps, _QUICK_STEPS)
        settings = settings.model_copy(update={"sampler": "ddim", "steps": [steps]})
    sampler = StageSampler(fill(task.blueprint, weights), stage, batches.read_sampled_prompts, settings, execution)
    pixels = sampler.sample(prompts, range(len(prompts)), small)
    return gallery(title, pixels, [prompt[:100] for prompt in prompts])
