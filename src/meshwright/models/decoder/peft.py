"""Reads a LoRA adapter that PEFT saved, and gives its base model's weights with the adapter merged in."""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.io.files import read_json
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.hub_config import hub_family
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import Arrays, Weights, layer_names, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.model_files import ModelFiles
from meshwright.store.safetensors_files import StoredTensor, headers
from meshwright.store.tensor_map import Tensor
from meshwright.store.weight_source import WeightSource, digest

_MERGE = "Merge it into its base with PEFT's merge_and_unload, and save that."
# PEFT keeps adding variants of LoRA, each with a key of one of these forms.
_VARIANTS = r"alora_\w+|layer_replication|use_(?!dora$|rslora$)\w+|(?!eva_|megatron_)\w+_config"
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal")  # Others may change the base's weights.
_TABLES = ("embedding", "head_weight")


class Factors(NamedTuple):
    """Their product is what an adapter adds to a weight."""

    down: np.ndarray  # [*experts, inputs, rank]
    up: np.ndarray  # [*experts, rank, outputs], with the adapter's scale.


@dataclasses.dataclass
class Changes:
    """By the name of our weight."""

    factors: dict[str, Factors] = dataclasses.field(default_factory=dict)
    magnitudes: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # DoRA's, for each output.
    replacements: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class PeftFolder:
    def __init__(self, files: ModelFiles) -> None:
        self.files = dataclasses.replace(files, stem="adapter_model")
        self.place = f"{files.repository or files.bucket or files.folder}"
        self.settings = settings = read_json(files.folder / "adapter_config.json")
        if str(settings.get("peft_type")).upper() != "LORA":
            raise InputError(f"{self.place} is an adapter of the type {settings.get('peft_type')}, not LoRA.", _MERGE)
        if key := next((key for key, value in settings.items() if value and re.fullmatch(_VARIANTS, key)), None):
            raise InputError(f"{self.place} sets {key}, which is not supported.", "Use it through PEFT.")
        if (start := str(settings.get("init_lora_weights"))).lower() not in _PLAIN_STARTS:
            raise InputError(f"{self.place} was started with {start}, which may change the base's weights.", _MERGE)

    @property
    def base(self) -> str:
        name = self.settings.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise InputError(
                f"{self.place} names no base model.", "Set base_model_name_or_path in adapter_config.json."
            )
        return f"{name}@{revision}" if (revision := self.settings.get("revision")) else name

    @functools.cached_property
    def stored(self) -> list[StoredTensor]:
        return [tensor for file in self.files.weight_files() for tensor in headers(file)]

    def fingerprint(self) -> str:
        return digest([self.settings, hashlib.sha256(b"".join(each.sample() for each in self.stored)).hexdigest()])

    def config_changes(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """An adapter with its own embedding or head may have more tokens, and may part the two."""
        family = hub_family(values)
        changes: dict[str, Any] = {}
        for tensor in self.stored:
            if found := re.search(rf"(?:^|\.)(?:{family.embedding}|{family.head}|lm_head)\.(.*)", tensor.name):
                changes["tie_word_embeddings"] = False
                if found[1] in ("weight", "base_layer.weight") and tensor.shape:
                    changes["vocab_size"] = tensor.shape[0]
        return changes

    def scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        try:
            matching = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
            alpha = float(next(matching, self.settings.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            problem = f"The lora_alpha or alpha_pattern of {self.place} cannot be read ({error})."
            raise InputError(problem, "Correct its adapter_config.json.") from error
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def changes(self, values: Mapping[str, Any], config: DecoderConfig) -> Changes:
        """To the model with this config.json."""
        return _AdapterReader(self, values, config).read()


class _AdapterReader:
    """Takes each of the adapter's tensors to the weights that it changes. None may be left over."""

    def __init__(self, folder: PeftFolder, values: Mapping[str, Any], config: DecoderConfig) -> None:
        self._folder = folder
        self._config = config
        self._family = hub_family(values)
        self._weights = named(Decoder.blueprint(config))
        self._unused = {self._plain_name(each.name): each for each in folder.stored}
        self._changes = Changes()

    def _plain_name(self, name: str) -> str:
        return self._family.plain_name(name.removeprefix("base_model.model."))

    def read(self) -> Changes:
        by_name = {each.name: each for each in self._family.tensors(self._config)}
        for tensor in by_name.values():
            self._read_module(tensor)
        for tensor in self._family.with_fused_experts().tensors(self._config):
            if len(tensor.shape) == 3 and tensor.parts[0].endswith(".weight"):
                self._read_experts(tensor)
        if left := next(iter(self._unused.values()), None):
            problem = f"{self._folder.place} holds {left.name}, for which the model has no place."
            raise InputError(problem, f"Use it with the model that it was trained on. If this is that model: {_MERGE}")
        if self._folder.settings.get("use_dora") and not self._changes.magnitudes:
            raise InputError(f"{self._folder.place} sets use_dora, and has no magnitudes.", "Fetch or save it again.")
        return self._changes

    def _take(self, name: str, *shape: int | None) -> np.ndarray:
        """None stands for the rank."""
        stored = self._unused.pop(name, None)
        if stored is None:
            raise InputError(f"{self._folder.place} lacks the tensor {name}.", "Fetch or save it again.")
        fits = len(shape) == len(stored.shape) and all(a in (None, b) for a, b in zip(shape, stored.shape, strict=True))
        if not (fits and all(stored.shape)):
            wanted = ", ".join(str(each or "rank") for each in shape)
            problem = f"{self._folder.place}: {stored.name} has the shape {list(stored.shape)}, and not [{wanted}]."
            raise InputError(problem, "Use it with the model that it was trained on.")
        values = stored.read(()).astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"{self._folder.place}: {stored.name} is not finite.", "Train or fetch it again.")
        return values

    def _take_pair(self, a: str, b: str, num_inputs: int, num_outputs: int) -> tuple[np.ndarray, np.ndarray, str]:
        """Also gives the module's name as the file has it, which `alpha_pattern` is matched against."""
        module = self._unused[a].name.removeprefix("base_model.model.").partition(".lora_")[0]
        down = self._take(a, None, num_inputs)
        return down, self._take(b, num_outputs, len(down)), module

    def _read_module(self, tensor: Tensor) -> None:
        name = self._plain_name(tensor.name)
        module, _, leaf = name.rpartition(".")
        for whole in (name, f"{module}.base_layer.{leaf}"):
            if whole in self._unused and tensor.expert is None:
                stored = self._unused[whole]
                self._take(whole, *tensor.stored_shape)
                for part in tensor.parts:
                    index = [slice(0, size) for size in tensor.shape_of(part)]
                    self._changes.replacements[part] = tensor.read(stored, part, index).astype(np.float32)
        if leaf != "weight" or len(tensor.shape) != 2 or tensor.file_shape:
            return

        is_lookup = f"{module}.lora_embedding_A" in self._unused
        a, b = (f"{module}.lora_embedding_{each}" if is_lookup else f"{module}.lora_{each}.weight" for each in "AB")
        if a not in self._unused:
            return
        is_head = tensor.parts == ("head_weight",)  # It alone is held outputs first.
        down, up, own_name = self._take_pair(a, b, *tensor.joined_shape[:: -1 if is_head else 1])
        up *= self._folder.scale(own_name, len(down))
        down, up = (up, down) if is_head else (down.T, up.T)
        for part, own in zip(tensor.parts, tensor.split(up), strict=True):
            self._add(part, Factors(down, own), tensor.expert)

        magnitude = f"{module}.lora_magnitude_vector"
        for key in (magnitude, f"{magnitude}.weight"):
            if key in self._unused and tensor.expert is None and tensor.parts[0] not in _TABLES:
                sizes = tensor.split(self._take(key, tensor.joined_shape[1]))
                self._changes.magnitudes.update(zip(tensor.parts, sizes, strict=True))

    def _add(self, name: str, factors: Factors, expert: int | None) -> None:
        if expert is None:
            self._changes.factors[name] = factors
            return
        num_experts = self._weights[name].shape[0]
        stacks = self._changes.factors.get(name) or Factors(
            *(np.zeros((num_experts, *each.shape), np.float32) for each in factors)
        )
        if stacks.up.shape[1:] != factors.up.shape:
            raise InputError(f"{self._folder.place} gives the experts of a layer different ranks.", _MERGE)
        stacks.down[expert], stacks.up[expert] = factors
        self._changes.factors[name] = stacks

    def _read_experts(self, tensor: Tensor) -> None:
        """transformers 5 holds them in two parameters. Each one's adapter wraps the module, the gate's first."""
        root, layers, layer, *_ = tensor.name.split(".")
        module = self._plain_name(f"{root}.{layers}.{layer}.{self._family.experts_module}")
        parameter = "down_proj" if tensor.parts[0].endswith("expert_down.weight") else "gate_up_proj"
        targets = self._folder.settings.get("target_parameters") or ()
        if targets and not any(str(each).rpartition(".")[2] == parameter for each in targets):
            return
        if parameter == "gate_up_proj" and f"{module}.base_layer.lora_A.weight" in self._unused:
            module += ".base_layer"
        if f"{module}.lora_A.weight" not in self._unused:
            return
        num_experts, num_inputs, num_outputs = tensor.joined_shape
        down, up, name = self._take_pair(f"{module}.lora_A.weight", f"{module}.lora_B.weight", num_inputs, num_outputs)
        rank, remainder = divmod(len(down), num_experts)
        if remainder:
            raise InputError(f"{self._folder.place} is for another number of experts.", "Use it with its own base.")
        up *= self._folder.scale(f"{name.removesuffix('.base_layer')}.{parameter}", rank)
        down = down.reshape(num_experts, rank, num_inputs).mT
        for part, own in zip(tensor.parts, tensor.split(up.reshape(num_outputs, rank, num_experts).T), strict=True):
            self._add(part, Factors(down, own), None)


class PeftWeights(WeightSource):
    def __init__(
        self,
        folder: PeftFolder,
        values: Mapping[str, Any],
        config: DecoderConfig,
        base: WeightSource,
        base_config: DecoderConfig,
    ) -> None:
        """`values` and `config` are the base's, with the folder's `config_changes`."""
        self.reference = folder.files.reference
        self.checked_early = base.checked_early
        self._folder = folder
        self._base = base
        self._weights = named(Decoder.blueprint(config))
        self._base_weights = named(Decoder.blueprint(base_config))
        self._changes = changes = folder.changes(values, config)

        self._parts_head = base_config.tied_head and not config.tied_head
        is_copy = hub_family(values).embedding in str(folder.settings.get("modules_to_save"))
        if self._parts_head and "embedding" in changes.replacements and not is_copy:
            changes.replacements.setdefault("head_weight", changes.replacements["embedding"])
        by_token = {name for name, spec in self._weights.items() if spec.axes[0].name == "vocab"}
        if config.vocab_size != base_config.vocab_size and not by_token <= changes.replacements.keys():
            raise InputError(f"{folder.place} adds tokens, and lacks their embedding or their head.", _MERGE)

    def fingerprint(self) -> str:
        return digest([self._base.fingerprint(), self._folder.fingerprint()])

    def _is_changed(self, name: str) -> bool:
        is_parted = name == "head_weight" and self._parts_head
        return is_parted or name in self._changes.factors or name in self._changes.replacements

    def _changed(self, name: str) -> np.ndarray:
        """One layer's weight, in float32."""
        shape = self._weights[name].shape

        def padded(values: np.ndarray) -> np.ndarray:
            return np.pad(values, [(0, whole - size) for whole, size in zip(shape, values.shape, strict=True)])

        if name in self._changes.replacements:
            values = padded(self._changes.replacements[name])
        else:
            origin = name if name in self._base_weights else "embedding"
            values = self._base.on_host({origin: self._base_weights[origin]})[origin].astype(np.float32)
        if factors := self._changes.factors.get(name):
            values += padded(factors.down @ factors.up)
        if name in self._changes.magnitudes:
            values *= self._changes.magnitudes[name] / np.linalg.norm(values, axis=0)
        return values

    def on_host(self, weights: Weights) -> dict[str, np.ndarray]:
        unchanged = {name: spec for name, spec in weights.items() if not self._is_changed(name)}
        return self._base.on_host(unchanged) | {name: self._changed(name) for name in weights if name not in unchanged}

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        def on_devices(name: str) -> jax.Array:
            values = self._changed(name).astype(dtype)
            sharding = sharding_for(self._weights[name].axes, mesh)
            return everywhere(values, sharding)

        changed = {name for name, spec in weights.items() if any(map(self._is_changed, layer_names(name, spec)))}
        arrays = self._base.load({name: spec for name, spec in weights.items() if name not in changed}, mesh, dtype)
        for name in sorted(changed):
            spec = weights[name]
            layers = list(map(on_devices, layer_names(name, spec)))
            arrays[name] = (
                jax.device_put(jnp.stack(layers), sharding_for(spec.axes, mesh)) if spec.stacked else layers[0]
            )
        return arrays
