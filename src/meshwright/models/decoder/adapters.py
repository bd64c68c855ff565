"""LoRA adapters that are kept apart from a model's weights, so that one batch can mix them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from meshwright.errors import InputError
from meshwright.io.terminal import warn
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.peft import Factors, PeftFolder
from meshwright.models.decoder.weight_sources import DecoderRunWeights, joined_adapters
from meshwright.models.loader import ModelLoader
from meshwright.nn.adapter_bank import AdapterBank
from meshwright.nn.linear import Linear, is_linear
from meshwright.nn.weights import fill, named, without_layer
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import Execution, sharding_for
from meshwright.store.location import Location
from meshwright.text.tokenizer import Tokenizer, stored_template

MAX_ADAPTERS = 64


class Adapter(NamedTuple):
    factors: dict[str, Factors]  # By the name of the linear layer.
    tokenizer: Tokenizer  # It may have been trained with a chat template of its own.


def open_adapter(reference: str | Path, base: DecoderModel, loader: ModelLoader) -> Adapter:
    """A LoRA run, or a PEFT folder."""
    location = Location(reference)
    if location.recipe:
        factors, tokenizer = _of_run(loader.open(DecoderModel, reference), base)
    elif location.files.is_adapter:
        factors, tokenizer = _of_peft(PeftFolder(location.files), base)
    else:
        raise InputError(
            f"{reference} is not an adapter.", "Name a run that was trained with --lora, or a PEFT folder."
        )
    if not tokenizer.has_vocabulary_of(base.tokenizer):
        raise _cannot_share(reference, "has another vocabulary than the model")
    return Adapter(factors, tokenizer)


def _cannot_share(reference: Any, reason: str) -> InputError:
    fix = f"Name it as the model, as in: meshwright serve {reference}"
    return InputError(f"The adapter {reference} {reason}, so it cannot run beside that.", fix)


def _of_run(model: DecoderModel, base: DecoderModel) -> Adapter:
    """With the LoRA runs that it continues, back to `base`."""
    runs: list[DecoderRunWeights] = []
    fingerprint = base.weights.fingerprint()
    while not runs or runs[-1].origin["model"] != fingerprint:
        run = runs[-1].base if runs else model.weights
        if not (isinstance(run, DecoderRunWeights) and run.config.lora.rank):
            if not runs:
                raise _cannot_share(model.reference, "was trained without --lora, and has all of a model's weights")
            problem = f"The adapter {model.reference} was trained on {runs[-1].config.model.path}, not on this model."
            raise InputError(problem, "Name that as the model.")
        runs.append(run)
    if any(run.config.lora.train for run in runs):
        raise _cannot_share(model.reference, "changes the embedding or the head")
    if any(run.config.model.quantize for run in runs):
        warn(f"{model.reference} was trained on quantised weights. Here it is added to the model's own, which differ.")
    arrays = joined_adapters(runs, scale=1)
    layers = [name.removesuffix(".lora_a") for name in arrays if name.endswith(".lora_a")]
    return Adapter(
        {each: Factors(arrays[f"{each}.lora_a"], arrays[f"{each}.lora_b"]) for each in layers}, model.tokenizer
    )


def _of_peft(folder: PeftFolder, base: DecoderModel) -> Adapter:
    if folder.config_changes(base.values):
        raise _cannot_share(folder.place, "changes the embedding or the head")
    changes = folder.changes(base.values, base.config)
    factors = {name.removesuffix(".weight"): each for name, each in changes.factors.items()}
    in_layers = {name for name in _linear_layers(base.blueprint()) if name.startswith("blocks.")}
    if changes.magnitudes or changes.replacements or not factors.keys() <= in_layers:
        raise _cannot_share(folder.place, "is more than plain LoRA on the layers' projections")
    named_base = str(folder.settings.get("base_model_name_or_path"))
    if Path(named_base).name.lower() != Path(base.reference.partition("@")[0]).name.lower():
        warn(f"{folder.place} names {named_base} as its base. If that is not this model, its replies will be poor.")
    own = folder.files.folder
    if (own / "tokenizer.json").exists():
        return Adapter(factors, Tokenizer(own, None, base.folder))
    template = stored_template(own)
    return Adapter(factors, base.open_tokenizer(base.tokenizer.folder, template) if template else base.tokenizer)


def _linear_layers(model: Decoder) -> dict[str, Linear]:
    return {name: part for name, part in named(model, is_linear).items() if is_linear(part)}


def _with_banks(model: Decoder, banks: dict[str, AdapterBank]) -> Decoder:
    parts = named(model, is_linear)
    return fill(model, parts | {name: dataclasses.replace(parts[name], bank=banks[name]) for name in banks}, is_linear)


def blueprint_with(blueprint: Decoder, adapters: Sequence[Adapter]) -> Decoder:
    """Layers of one kind get the same ranks, so that they still share their compiled programs."""
    ranks: dict[str, list[int]] = {}
    for number, adapter in enumerate(adapters):
        for name, factors in adapter.factors.items():
            own = ranks.setdefault(without_layer(name), [0] * len(adapters))
            own[number] = max(own[number], factors.down.shape[-1])
    banks = {
        name: AdapterBank.blueprint(*layer.axes, layer.experts, tuple(ranks[without_layer(name)]))
        for name, layer in _linear_layers(blueprint).items()
        if without_layer(name) in ranks
    }
    return _with_banks(blueprint, banks)


def loaded_with(model: Decoder, blueprint: Decoder, adapters: Sequence[Adapter], execution: Execution) -> Decoder:
    """`blueprint` is the model's `blueprint_with` these adapters."""

    def on_devices(values: np.ndarray, spec: Any) -> jax.Array:
        return everywhere(values, sharding_for(spec.axes, execution.mesh))

    def load(name: str, bank: AdapterBank) -> AdapterBank:
        down, up = (np.zeros(each.shape, execution.dtype) for each in (bank.down, bank.up))
        for number, adapter in enumerate(adapters):
            if factors := adapter.factors.get(name):
                start = sum(bank.ranks[:number])
                own = slice(start, start + factors.down.shape[-1])
                down[..., own, :] = factors.down.mT
                up[..., own, :] = factors.up
        return AdapterBank(on_devices(down, bank.down), on_devices(up, bank.up), bank.ranks)

    layers = _linear_layers(blueprint).items()
    return _with_banks(model, {name: load(name, layer.bank) for name, layer in layers if layer.bank})
