"""Prepares the run of one stage: opens the U-Net, any encoder and the images, and makes every choice left open."""

import functools

import numpy as np

from meshwright.config.diffusion import ConditionedOn, DiffusionConfig
from meshwright.config.load import revised
from meshwright.data.images.captioned import count_labels
from meshwright.data.images.stored_image import decode
from meshwright.errors import InputError
from meshwright.io.terminal import abbreviated, counted, listed
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.sampling import moves_for
from meshwright.models.imagen.text import Encoder
from meshwright.models.loader import ModelLoader
from meshwright.store.location import from_anywhere
from meshwright.tasks.denoise.batches import CaptionedBatches, CaptionedDataset
from meshwright.tasks.denoise.figures import report_figures, sample_gallery
from meshwright.tasks.denoise.task import DEFAULT_BATCH_SIZE, Denoising, with_lora_chosen
from meshwright.training.setup import RunSetup, pinned, schedule_text, scheduled


def prepare(config: DiffusionConfig, loader: ModelLoader) -> RunSetup:
    model = loader.starting_model(ImagenModel, config)
    config = with_lora_chosen(model, config)
    unet = model.architecture
    moves_for(unet, config.stage, config.samples, None)  # Samples that cannot be drawn are refused now.
    notes = list(model.notes)
    conditioning = _conditioning(model, config, notes)
    encoder = None
    if model.reads_text:
        encoder = Encoder(model.encoder_files, config.data.max_tokens, padded=unet.diffusers is not None)
    data = CaptionedDataset(config.data, conditioning)
    notes += data.notes + _notes_on_sizes(data, model, encoder)
    if encoder is None:
        known = model.classes
        model = model.with_classes(sorted(filter(None, data.captions)))
        if known and model.classes and (added := model.classes.names[len(known.names) :]):
            notes.append(f"The model keeps its own classes, and gains {len(added):,}: {listed(list(added))}.")

    lr = 1e-3 if config.lora.rank else 1e-4
    config = scheduled(config, len(data.training), len(data.held_out), batch_size=DEFAULT_BATCH_SIZE, epochs=10, lr=lr)
    config = pinned(config, model, data.sources, data.validation_sources)
    chosen = {
        "model.conditioning": None if conditioning == "captions" else conditioning,
        "model.encoder": encoder and encoder.files.reference,
        "model.tokenizer": from_anywhere(model.usage.tokenizer),
        "text_dropout": config.text_dropout if model.can_guide else 0.0,
    }
    task = Denoising(model, revised(config, chosen), encoder.batch_length(data.captions) if encoder else 0)
    batches = CaptionedBatches(data, task, encoder)
    if model.classes:
        model.classes(batches.sampled_texts)
    elif encoder is None and any(batches.sampled_texts):
        raise InputError("The model is unconditional, and takes no samples.prompts or negative.", "Leave them out.")
    return RunSetup(
        task,
        batches,
        _facts(task, data, encoder),
        notes,
        figures=functools.partial(report_figures, task, batches),
        progress_gallery=functools.partial(sample_gallery, task, batches),
    )


def _conditioning(model: ImagenModel, config: DiffusionConfig, notes: list[str]) -> ConditionedOn:
    wanted = config.model.conditioning
    if model.reads_text:
        return wanted or "captions"
    if wanted == "captions" or config.model.encoder:
        raise InputError(
            f"{model.name} reads no text, so it takes neither captions nor an encoder.",
            "Set model.conditioning=classes or none, and leave model.encoder out.",
        )
    if wanted or count_labels(config.data.path, config.data, "train", "unsplit") < 2:
        return wanted or "none"
    notes.append("The labels become classes, which a prompt can name. To ignore them: --set model.conditioning=none")
    return "classes"


def _notes_on_sizes(data: CaptionedDataset, model: ImagenModel, encoder: Encoder | None) -> list[str]:
    notes = []
    if encoder and (cut := sum(length > encoder.max_tokens for length in encoder.lengths(data.captions))):
        notes.append(f"{counted(cut, 'caption')} will be cut at data.max_tokens, {encoder.max_tokens}.")
    some = data.training[:: max(1, len(data.training) // 9)]
    side = int(np.median([min(decode(image).size) for image in some]))
    if side <= (model.architecture.small_size or 0):
        notes.append(f"The images have about {side} pixels a side, so this stage has no detail to learn.")
    return notes


def _facts(task: Denoising, data: CaptionedDataset, encoder: Encoder | None) -> dict[str, str]:
    model = task.model
    unet = model.architecture
    sizes = f"{unet.small_size} to {unet.image_size}" if unet.small_size else unet.image_size
    schedule = unet.diffusers.scheduler.beta_schedule if unet.diffusers else unet.schedule
    predicting = "" if schedule == "edm" else f", predicting {unet.prediction}"
    trained = f", {abbreviated(sum(spec.size for spec in task.trained.values()))} trained" if task.frozen else ""
    prompts = {
        "captions": counted(len(data.captions), "different caption"),
        "classes": f"{len(data.captions):,} {'class' if len(data.captions) == 1 else 'classes'} "
        f"({listed(data.captions)})",
        "none": "no captions or classes",
    }
    facts = {
        "Model": f"{model.name} {model.provenance}, stage {task.config.stage}: {abbreviated(task.num_parameters)} "
        f"parameters{trained}; {sizes} pixels; {schedule} schedule{predicting}",
        "Encoder": f"{encoder.files.reference}, {encoder.width:,} wide, frozen" if encoder else "",
        "Data": f"{counted(len(data.training), 'image')} to train on; {len(data.held_out):,} held out; "
        f"{prompts[data.conditioning]}",
        "Schedule": schedule_text(task.config, len(data.training), "image"),
    }
    return {topic: text for topic, text in facts.items() if text}
