"""Opens a model by its name, and with it its tokenizer. A run is read here, as it may name another model."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from meshwright.compat.mtj.files import holds_checkpoint
from meshwright.compat.mtj.model import MtjModel, as_mtj
from meshwright.config import Config, read_mtj_config
from meshwright.errors import InputError
from meshwright.io.buckets import is_url, locate, names_in
from meshwright.io.files import read_json
from meshwright.io.terminal import warn
from meshwright.models.coatnet.timm import is_timm
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import HubModel, ModelSource, digest
from meshwright.models.decoder.model import Decoder
from meshwright.models.loader import checkpoint_of, find_checkpoint
from meshwright.nn.linear import quantize
from meshwright.nn.weights import Arrays, Weight, abstract, layer_name, named, stacked_name
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Axis, sharding_for
from meshwright.registry import wrong_kind
from meshwright.store.bucket_run import open_run
from meshwright.store.model_files import find_model
from meshwright.store.run_folder import RunFolder
from meshwright.text.id_tokenizer import IdTokenizer
from meshwright.text.tokenizer import Tokenizer
from meshwright.training.step import weights_part

GPT2, _GPT2_TOKENS = "openai-community/gpt2", 50257

MtjSettings = str | Path | Mapping[str, Any]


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


class RunModel(ModelSource):
    """A run's checkpoint, by default its latest. `load` gives weights with any adapters merged in."""

    def __init__(self, run: RunFolder, step: int | None = None) -> None:
        self._run = run
        settings, self._origin = run.read()
        if not isinstance(settings, Config):
            raise wrong_kind(run.location, settings.recipe, "a language model")
        self.settings = settings
        self.step, reference = checkpoint_of(run, step)
        place = run.model_folder / "config.json"
        super().__init__(reference, run.model_folder, read_json(place), str(place))
        self.stacked, self.mtj = bool(settings.compute.scan), settings.mtj
        if settings.optimizer.name == "adamw" and not settings.lora.rank:
            self.adam_count = settings.start.adam_count + self.step - settings.start.step
        self._held = named(blueprint_for(self.config, settings))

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
            raise InputError(f"The adapters of {self._run.location} belong to {path}, which is gone.", fix)
        base = open_model(path, self.architecture.model_dump() if self.architecture else None)
        if self.architecture:
            base = as_mtj(base, self.architecture)
        if base.fingerprint() != self._origin["model"]:
            raise InputError(f"The adapters of {self._run.location} belong to {path}, whose weights have changed.", fix)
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

    def load_moment(self, moment: str, weights: Mapping[str, Weight], mesh: Mesh) -> Arrays:
        if self.adam_count is None:
            return super().load_moment(moment, weights, mesh)
        return self.read(weights, mesh, jnp.float32, moment)

    def read(self, weights: Mapping[str, Weight], mesh: Mesh, dtype: Any, moment: str | None = None) -> Arrays:
        """From the checkpoint, restacked or unstacked if it holds its layers the other way."""

        def held_as(name: str) -> list[str]:
            if name in self._held:
                return [name]
            return (
                [layer_name(name, each) for each in range(self.config.num_layers)]
                if weights[name].stacked
                else [stacked_name(name)[0]]
            )

        part, prefix = ("optimizer", f"{moment}.") if moment else (weights_part(self.settings), "")
        wanted = abstract({prefix + each: self._held[each] for name in weights for each in held_as(name)}, mesh, dtype)
        restored = self._run.checkpoints.restore(self.step, {part: wanted})[part] if wanted else {}
        held = {name.removeprefix(prefix): array for name, array in restored.items()}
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


def open_model(reference: str | Path, config: MtjSettings | None = None) -> ModelSource:
    """`config` is a mesh-transformer-jax config, which that project's checkpoints cannot be read without."""
    mtj = None if config is None else read_mtj_config(config)
    path, (run, step) = locate(reference), find_checkpoint(reference)
    if step is not None:
        return RunModel(run, step)
    is_original = holds_checkpoint(reference)
    if run.exists() and (run.checkpoints.latest() is not None or not is_original):
        return RunModel(run)
    if is_original:
        return MtjModel(reference, mtj)
    if (is_url(reference) or (mtj and path.is_dir())) and "config.json" not in names_in(path):
        raise InputError(
            f"{reference} holds no model, run or mesh-transformer-jax checkpoint.",
            "Name a run, a step_N folder, the folder with meta.json, or a .tar.zstd archive.",
        )
    files = find_model(str(reference))
    if is_timm(files.folder):
        raise wrong_kind(reference, "classify", "a language model")
    return HubModel(files, str(reference))


def tokenizer_folder(reference: str) -> Path:
    run = open_run(reference)
    return run.model_folder if run.exists() else find_model(reference).folder


def open_tokenizer(source: ModelSource, borrowed: str | Path | None = None, template: str | None = None) -> Tokenizer:
    if borrowed:
        return Tokenizer(tokenizer_folder(str(borrowed)), template)
    if source.folder and (source.folder / "tokenizer.json").exists():
        return Tokenizer(source.folder, template)
    if source.architecture:
        return original_tokenizer(source.config.vocab_size, source.reference, template)
    return IdTokenizer(source.config.vocab_size, source.reference)


def original_tokenizer(vocab_size: int, name: str, template: str | None = None) -> Tokenizer:
    """mesh-transformer-jax stores none, and all its scripts use GPT-2's."""
    if vocab_size >= _GPT2_TOKENS:
        try:
            return Tokenizer(tokenizer_folder(GPT2), template)
        except InputError as error:
            warn(f"Going on without GPT-2's tokenizer. {error.problem}")
    return IdTokenizer(vocab_size, name)
