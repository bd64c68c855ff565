"""Turns images and prompts into a stage's batches. Stored runs resume through the draws here: keep their order."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from meshwright.config.diffusion import DiffusionConfig
from meshwright.data.images.captioned import square
from meshwright.data.images.checking import each_of
from meshwright.data.images.stored_image import StoredImage
from meshwright.models.imagen.config import UNetConfig
from meshwright.models.imagen.denoising import blank_batch
from meshwright.models.imagen.prompts import ReadPrompts
from meshwright.models.imagen.unet import UNet
from meshwright.parallel.feed import HostBatch

_GOLDEN = (5**0.5 - 1) / 2


def shrunk(image: Image.Image, config: UNetConfig) -> np.ndarray:
    """With the filter that made the stage before's images, so that it looks like what that stage samples."""
    side = image.width // config.factor
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))


def batch_of(
    images: Sequence[StoredImage],
    positions: np.ndarray,
    model: UNet,
    read_prompts: ReadPrompts,
    training: DiffusionConfig | None,
) -> HostBatch:
    """Each position has its own random numbers. Outside `training` they are fixed, for validation."""
    config = model.config
    batch = blank_batch(model, len(images), 0)
    texts = [each.label for each in images]

    def fill(index: int) -> None:
        random = np.random.default_rng([training.seed if training else 2**31, positions[index]])
        time, small_time, dropped, mirror, across, down = random.random(6).tolist()
        image = square(images[index], config.image_size)
        if training is None:
            time = (positions[index] + 1) * _GOLDEN % 1  # Evenly spread, however few there are.
        else:
            texts[index] = None if dropped < training.text_dropout else texts[index]
            image = ImageOps.mirror(image) if mirror < training.data.flip else image

        # A crop starts on a pixel of the small copy.
        factor = config.factor
        num_offsets = (config.image_size - config.trained_size) // factor + 1
        top = int(down * num_offsets)
        left = int(across * num_offsets)
        side = config.trained_size // factor
        crop = np.asarray(image)[top * factor : (top + side) * factor, left * factor : (left + side) * factor]
        batch["pixels"][index] = crop
        if config.small_size:
            batch["small"][index] = shrunk(image, config)[top : top + side, left : left + side]
        batch["times"][index] = time, small_time
        batch["seeds"][index] = random.integers(2**32, size=2)

    each_of(fill, range(len(images)), encoded=config.image_size > 32)
    batch["mask"][:] = 1
    return batch | read_prompts(texts)
