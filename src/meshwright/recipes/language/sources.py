"""Where a model comes from: the hub or a folder, a run, or nothing but an architecture."""

import abc
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from meshwright.config import Config
from meshwright.data.tokenizer import Tokenizer
from meshwright.errors import InputError
from meshwright.files import read_json
from meshwright.formats.hub import ModelFiles, find_model
from meshwright.formats.hub_config import read_config, text_config
from meshwright.formats.hub_weights import HubWeights
from meshwright.layers.linear import quantize
from meshwright.layers.weights import Arrays, Weight, abstract, initialise, layer_name, named, stacked_name
from meshwright.models.decoder import Decoder
from meshwright.models.decoder_config import DecoderConfig
from meshwright.runtime.mesh import MeshShape, build_mesh
from meshwright.runtime.sharding import Axis, sharding_for
from meshwright.training.run_folder import RunFolder


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def blueprint_for(decoder: DecoderConfig, config: Config) -> Decoder:
    """The model as a run with this resolved config holds it."""
    lora = config.lora
    return Decoder.blueprint(
        decoder,
        scan=bool(config.compute.scan),
        adapted=lora.targets or (),
        rank=lora.rank,
        alpha=lora.alpha or 0,
        int8=bool(config.model.quantize),
    )


class ModelSource(abc.ABC):
    def __init__(self, reference: str, folder: Path, values: Mapping[str, Any], place: str) -> None:
        self.reference = reference
        self.folder = folder  # Of the tokenizer's files.
        self.values = text_config(values)
        self.config = read_config(self.values, place)
        self.family: str = self.values["model_type"]

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Of the weights."""

    @abc.abstractmethod
    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        """Any of the model's weights, stacked or a layer at a time."""


class FreshModel(ModelSource):
    def __init__(self, architecture: Mapping[str, Any], tokenizer: Tokenizer, folder: Path, seed: int) -> None:
        from_tokenizer = {
            "vocab_size": tokenizer.vocab_size,
            "bos_token_id": tokenizer.bos,
            "eos_token_id": tokenizer.eos,
        }
        super().__init__("random weights", folder, from_tokenizer | dict(architecture), "model.architecture")
        self._seed = seed

    def fingerprint(self) -> str:
        return "random"

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return {name: array.astype(dtype) for name, array in initialise(weights, mesh, self._seed).items()}


class HubModel(ModelSource):
    def __init__(self, files: ModelFiles, name: str) -> None:
        if not (files.folder / "config.json").exists():
            is_adapter = (files.folder / "adapter_config.json").exists()
            raise InputError(
                f"{name} is a PEFT adapter, not a whole model." if is_adapter else f"{name} has no config.json.",
                "Name the run that made it, or merge it into its base with PEFT's merge_and_unload."
                if is_adapter
                else "Name a run folder, or a folder that transformers saved.",
            )
        super().__init__(files.reference, files.folder, read_json(files.folder / "config.json"), f"{name}/config.json")
        self._files = files

    @functools.cached_property
    def _weights(self) -> HubWeights:
        return HubWeights(self._files.weight_files(), self.family, self.config)

    def fingerprint(self) -> str:
        return self._weights.fingerprint

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        return self._weights.load(weights, mesh, dtype)


class RunModel(ModelSource):
    """A run's latest checkpoint. `load` gives weights with any adapters merged in."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self.settings, self._origin = run.read()
        step = run.checkpoints.latest()
        if step is None:
            raise InputError(f"The run {run.path} has no checkpoint yet.", "Let it train until it has saved one.")
        self._step = step
        place = run.model_folder / "config.json"
        super().__init__(str(run.path.resolve()), run.model_folder, read_json(place), str(place))
        self._held = named(blueprint_for(self.config, self.settings))

    def fingerprint(self) -> str:
        """Any step of training moves the one small weight that this reads."""
        name = min(
            each for each in self._held if each.endswith("lora_b" if self.settings.lora.rank else "final_norm.weight")
        )
        mesh = build_mesh(MeshShape(), jax.local_devices()[:1])
        weight = jax.device_get(self.read({name: self._held[name]}, mesh, jnp.float32)[name])
        return digest([self._origin["model"], weight.tolist()])

    @functools.cached_property
    def base(self) -> ModelSource:
        """A LoRA run holds its adapters alone, and names the model that they belong to."""
        path = str(self.settings.model.path)
        fix = f"Put the original back, or point model.path in {self._run.config_file} at a copy of it."
        if Path(path).is_absolute() and not Path(path).exists():
            raise InputError(f"The adapters of {self._run.path} belong to {path}, which is gone.", fix)
        base = open_model(path)
        if base.fingerprint() != self._origin["model"]:
            raise InputError(f"The adapters of {self._run.path} belong to {path}, whose weights have changed.", fix)
        return base

    def load(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        lora = self.settings.lora
        if not lora.rank:
            return self.read(weights, mesh, dtype)
        assert lora.alpha and lora.targets
        arrays, rank = self._load_base(weights, mesh, dtype), Axis("rank", lora.rank)
        layers = [
            name.removesuffix(".weight")
            for name in weights
            if name.endswith(tuple(f".{each}.weight" for each in lora.targets))
        ]
        factors = {}
        for layer in layers:
            *leading, inputs, outputs = weights[f"{layer}.weight"].axes
            factors[f"{layer}.lora_a"] = Weight((*leading, inputs, rank))
            factors[f"{layer}.lora_b"] = Weight((*leading, rank, outputs))
        adapters = self.read(factors, mesh, jnp.float32)
        for layer in layers:
            plain = arrays[f"{layer}.weight"]
            merged = _merge(plain, adapters[f"{layer}.lora_a"], adapters[f"{layer}.lora_b"], lora.alpha / lora.rank)
            arrays[f"{layer}.weight"] = jax.device_put(merged, plain.sharding)
        return arrays

    def _load_base(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        """As the adapters saw it: rounded, if they were trained on int8."""
        if not self.settings.model.quantize:
            return self.base.load(weights, mesh, dtype)
        arrays = {}
        for name, spec in weights.items():
            array = self.base.load({name: spec}, mesh, jnp.float32)[name]
            rounded = _rounded(array) if spec.is_projection else array
            arrays[name] = jax.device_put(rounded.astype(dtype), array.sharding)
        return arrays

    def read(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any) -> Arrays:
        """From the checkpoint, restacked or unstacked if it holds its layers the other way."""

        def held_as(name: str) -> list[str]:
            if name in self._held:
                return [name]
            return (
                [layer_name(name, each) for each in range(self.config.num_layers)]
                if weights[name].stacked
                else [stacked_name(name)[0]]
            )

        wanted = abstract({each: self._held[each] for name in weights for each in held_as(name)}, mesh, dtype)
        held = self._run.checkpoints.restore(self._step, {"weights": wanted})["weights"] if wanted else {}
        arrays = {}
        for name, spec in weights.items():
            parts = [held[each] for each in held_as(name)]
            array = parts[0] if name in held else jnp.stack(parts) if spec.stacked else parts[0][stacked_name(name)[1]]
            arrays[name] = jax.device_put(array, sharding_for(spec.axes, mesh))
        return arrays


def _rounded(matrix: jax.Array) -> jax.Array:
    steps, scale = quantize(matrix)
    return steps.astype(jnp.float32) * scale[..., None, :]


@functools.partial(jax.jit, static_argnums=3)
def _merge(weight: jax.Array, down: jax.Array, up: jax.Array, scale: float) -> jax.Array:
    return (weight.astype(jnp.float32) + scale * jnp.matmul(down, up, precision="highest")).astype(weight.dtype)


def open_model(reference: str | Path) -> ModelSource:
    run = RunFolder(reference)
    return RunModel(run) if run.exists() else HubModel(find_model(str(reference)), str(reference))


def tokenizer_folder(reference: str) -> Path:
    run = RunFolder(reference)
    return run.model_folder if run.exists() else find_model(reference).folder
