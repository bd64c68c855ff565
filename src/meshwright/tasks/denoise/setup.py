"""Prepares the run of one stage: opens the U-Net, the encoder and the images, and makes every choice left open."""

import functools

import numpy as np

from meshwright.config.diffusion import DiffusionConfig
from meshwright.config.load import revised
from meshwright.data.images.stored_image import decode
from meshwright.io.terminal import abbreviated, counted
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.text import Encoder
from meshwright.models.loader import ModelLoader
from meshwright.store.location import from_anywhere
from meshwright.tasks.denoise.batches import CaptionedBatches, CaptionedDataset
from meshwright.tasks.denoise.figures import report_figures, sample_gallery
from meshwright.tasks.denoise.task import DEFAULT_BATCH_SIZE, Denoising
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled


def prepare(config: DiffusionConfig, loader: ModelLoader) -> RunSetup:
    model = loader.starting_model(ImagenModel, config)
    encoder = Encoder(model.encoder_files, config.data.max_tokens)
    data = CaptionedDataset(config.data)
    unet = model.description.architecture
    notes = data.notes
    if cut := sum(length > encoder.max_tokens for length in encoder.lengths(data.captions)):
        notes.append(f"{counted(cut, 'caption')} will be cut at data.max_tokens, {encoder.max_tokens}.")
    some = data.training[:: max(1, len(data.training) // 9)]
    side = int(np.median([min(decode(image).size) for image in some]))
    if unet.small_size and side <= unet.small_size:
        notes.append(f"The images have about {side} pixels a side, so this stage has no detail to learn.")

    config = scheduled(
        config, len(data.training), len(data.held_out), batch_size=DEFAULT_BATCH_SIZE, epochs=10, lr=1e-4
    )
    config = pinned(config, model, data.sources, data.validation_sources)
    config = revised(
        config, {"model.encoder": encoder.files.reference, "model.tokenizer": from_anywhere(model.tokenizer)}
    )
    task = Denoising(model, config, encoder.batch_length(data.captions))
    batches = CaptionedBatches(data, task, encoder)

    sizes = f"{unet.small_size} to {unet.image_size}" if unet.small_size else unet.image_size
    facts = {
        "Model": f"{model.name} {model.provenance}, stage {config.stage}: {abbreviated(task.num_parameters)} "
        f"parameters; {sizes} pixels; {unet.schedule} schedule, predicting {unet.prediction}",
        "Encoder": f"{encoder.files.reference}, {model.description.text_width:,} wide, frozen",
        "Data": f"{counted(len(data.training), 'image')} to train on; {len(data.held_out):,} held out; "
        f"{counted(len(data.captions), 'different caption')}",
        "Schedule": schedule_text(config, len(data.training), "image"),
    }
    return RunSetup(
        task,
        batches,
        facts,
        notes,
        figures=functools.partial(report_figures, task, batches),
        progress_gallery=functools.partial(sample_gallery, task, batches),
    )
