"""VATT's towers as an export holds them, and how a clip becomes their input."""

from collections.abc import Collection
from typing import Any

import jax

from meshwright.config.contrastive import ClipFormat
from meshwright.models.media.family import Graph
from meshwright.models.vatt.model import Modality, Vatt
from meshwright.nn.losses import unit
from meshwright.nn.weights import Arrays
from meshwright.parallel.sharding import Execution


def tower_graphs(network: Vatt, clip: ClipFormat, only: Modality | None, execution: Execution) -> dict[str, Graph]:
    """A classifier has `only` one tower."""

    def finished(outputs: Arrays) -> Arrays:
        return outputs if only else {name: unit(each) for name, each in outputs.items()}

    def of_video(frames: jax.Array) -> Arrays:
        return finished(network.outputs("video", frames.transpose(0, 1, 3, 4, 2), execution))

    def of_sound(samples: jax.Array) -> Arrays:
        return finished(network.outputs("audio", samples, execution))

    def of_text(tokens: jax.Array) -> Arrays:
        return finished({"text": network.embed_text(tokens, execution)})

    video = Graph(of_video, {"pixel_values": ((clip.frames, 3, clip.image_size, clip.image_size), "float32")})
    sound = Graph(of_sound, {"waveform": ((clip.samples,), "float32")})
    if only:
        return {"model": video if only == "video" else sound}
    return {"model": video, "audio": sound, "text": Graph(of_text, {"input_ids": ((clip.words,), "int64")})}


def clip_recipe(clip: ClipFormat, towers: Collection[Modality]) -> dict[str, Any]:
    size = clip.image_size
    recipe: dict[str, Any] = {}
    if "video" in towers:
        recipe.update(clip.model_dump(include={"frames", "frame_rate"}), resize_short_side=size)
        recipe.update(centre_crop=[size, size], interpolation="bilinear", mean=[0.5] * 3, std=[0.5] * 3)
    if "audio" in towers:
        recipe["audio"] = {"sample_rate": clip.sample_rate, "samples": clip.samples, "channels": 1, "peak": 1}
    return recipe
