"""A decoder's weights in a Hugging Face folder, and in a run, where they may be LoRA adapters on another model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.errors import InputError
from meshwright.kernels.quantised import quantise, restored
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.hub_config import hub_family
from meshwright.models.decoder.model import Decoder
from meshwright.nn.linear import is_adapter, quantise_by_output
from meshwright.nn.weights import Arrays, Weights, named, without_layer
from meshwright.parallel.sharding import Axis
from meshwright.store.location import Location
from meshwright.store.model_files import ModelFiles
from meshwright.store.quantised_tensors import Quantisation, restored_tensors
from meshwright.store.run_weights import RunWeights
from meshwright.store.safetensors_files import StoredTensor
from meshwright.store.tensor_map import SafetensorsWeights, Tensor
from meshwright.store.weight_source import WeightSource, digest, one_device_mesh

_OLD_BUFFERS = r".*\.(attn|attention)\.(masked_)?bias|.*\.inv_freq|.*\.embed_positions"
_OTHER_SENSES = r"(vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio)\..*"


class HubWeights(SafetensorsWeights):
    def __init__(self, files: ModelFiles, values: Mapping[str, Any], config: DecoderConfig) -> None:
        family = self._family = hub_family(values)
        self._config = config
        self._quantisation = Quantisation.of(values, "config.json")
        order = sorted(named(Decoder.blueprint(config)))
        not_weights = "|".join([_OLD_BUFFERS, _OTHER_SENSES, *([family.unread(config)] if family.unread else [])])
        super().__init__(files, (), order=order, not_weights=not_weights, plain_name=family.plain_name)
        self._embedding = f"{family.embedding}.weight"

    def _as_floats(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return restored_tensors(stored, self._quantisation) if self._quantisation else stored

    def _tensor_map(self) -> Sequence[Tensor]:
        is_fused = any(name.endswith("experts.gate_up_proj") for name in self.stored)
        return (self._family.with_fused_experts() if is_fused else self._family).tensors(self._config)

    def _check_unused(self, unused: dict[str, StoredTensor]) -> None:
        head = unused.pop("lm_head.weight", None)
        if head and head.sample() != self.stored[self._embedding].sample():
            raise InputError(
                f"{head.file}: the config ties the head to the embedding, but the two differ.",
                "Set tie_word_embeddings to false in config.json.",
            )
        super()._check_unused(unused)


def blueprint_for(decoder: DecoderConfig, config: LanguageConfig) -> Decoder:
    """The model as a run with this resolved config holds it."""
    return Decoder.blueprint(
        decoder,
        scan=bool(config.compute.scan),
        adapted=config.lora.targets or (),
        rank=config.lora.rank,
        alpha=config.lora.alpha or 0,
        quantize=config.model.quantize,
    )


def trained_tables(weights: Weights, config: LanguageConfig) -> list[str]:
    """Those that a LoRA run trains whole, beside its adapters. A tied head is the embedding."""
    heads = [name for name in weights if name.startswith("head_")]
    wanted = {
        "embedding": ["embedding", *(["layer_inputs.embedding"] if config.model.add_tokens else [])],
        "head": heads if "head_weight" in heads else ["embedding", *heads],
    }
    return [name for name in weights if any(name in wanted[part] for part in config.lora.train)]


class DecoderRunWeights(RunWeights):
    """`load` gives weights with any adapters merged in, and `read` what the checkpoint holds."""

    config: LanguageConfig

    def __init__(self, location: Location, decoder: DecoderConfig, open_base: Callable[[str], WeightSource]) -> None:
        config, _ = location.record
        assert isinstance(config, LanguageConfig)
        held = named(blueprint_for(decoder, config))
        probe_weight = min(
            name for name in held if name.endswith("lora_b" if config.lora.rank else "final_norm.weight")
        )
        super().__init__(location, held, probe_weight, [name for name, spec in held.items() if not spec.trained])
        self.decoder = decoder
        self.tables = trained_tables(held, config)
        self._open_base = open_base

    def fingerprint(self) -> str:
        return digest([self.origin["model"], self._read_probe_weight().tolist()])

    @property
    def lora_scale(self) -> float:
        assert self.config.lora.alpha
        return self.config.lora.alpha / self.config.lora.rank

    @functools.cached_property
    def base(self) -> WeightSource:
        return self.checked_base(self._open_base)

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        lora = self.config.lora
        if not lora.rank:
            return self.read(weights, mesh, dtype)

        adapted = tuple(f".{target}.weight" for target in lora.targets or ())
        layers = [name.removesuffix(".weight") for name in weights if name.endswith(adapted)]
        rank = Axis("rank", lora.rank)
        factors = {}
        for layer in layers:
            spec = weights[f"{layer}.weight"]
            *leading, inputs, outputs = spec.axes
            factors[f"{layer}.lora_a"] = dataclasses.replace(spec, axes=(*leading, inputs, rank))
            factors[f"{layer}.lora_b"] = dataclasses.replace(spec, axes=(*leading, rank, outputs))

        tables = {name: spec for name, spec in weights.items() if name in self.tables}
        others = {name: spec for name, spec in weights.items() if name not in tables}
        arrays = (self._load_base(others, mesh, dtype) if others else {}) | self.read(tables, mesh, dtype)
        adapters = self.read(factors, mesh)
        for layer in layers:
            plain = arrays[f"{layer}.weight"]
            merged = _merge(plain, adapters[f"{layer}.lora_a"], adapters[f"{layer}.lora_b"], self.lora_scale)
            arrays[f"{layer}.weight"] = jax.device_put(merged, plain.sharding)
        return arrays

    def _load_base(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        """As the adapters saw it: rounded, if they were trained on a quantised base."""
        if not self.config.model.quantize:
            return self.base.load(weights, mesh, dtype)
        quantised = {without_layer(name) for name, spec in self._held.items() if spec.dtype == "int8"}
        arrays = {}
        for name, spec in weights.items():
            array = rounded = self.base.load({name: spec}, mesh)[name]
            if without_layer(name) in quantised:
                steps, scale = quantise_by_output(array)
                rounded = steps.astype(jnp.float32) * scale[..., None, :]
            elif f"{without_layer(name)}.values" in quantised:
                steps, scales = quantise(array.mT, 4)
                rounded = restored(steps, scales, 4)[..., : spec.shape[-2]].mT
            arrays[name] = jax.device_put(rounded.astype(dtype), array.sharding)
        return arrays


def joined_adapters(runs: Sequence[DecoderRunWeights], scale: float) -> dict[str, np.ndarray]:
    """Adapters that are applied one after another are one of their summed rank, here with the given `scale`."""
    factors: dict[str, list[np.ndarray]] = {}
    for run in runs:
        lora = run.config.lora
        adapted = named(Decoder.blueprint(run.decoder, adapted=lora.targets or (), rank=lora.rank))
        wanted = {name: spec for name, spec in adapted.items() if is_adapter(name)}
        for name, array in jax.device_get(run.read(wanted, one_device_mesh("cpu"))).items():
            rescaling = np.float32(run.lora_scale / scale if name.endswith("lora_b") else 1)
            factors.setdefault(name, []).append(array * rescaling)
    return {name: np.concatenate(each, axis=-1 if name.endswith("lora_a") else -2) for name, each in factors.items()}


@functools.partial(jax.jit, static_argnums=3)
def _merge(weight: jax.Array, down: jax.Array, up: jax.Array, scale: float) -> jax.Array:
    return (weight.astype(jnp.float32) + scale * jnp.matmul(down, up, precision="highest")).astype(weight.dtype)
