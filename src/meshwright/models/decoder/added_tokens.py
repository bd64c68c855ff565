"""Gives a model more tokens. Each starts as the mean of the tokens that spelt it before."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.errors import InputError
from meshwright.io.cache import cache_key, cached_folder
from meshwright.io.files import read_optional_json, write_json, write_text
from meshwright.io.terminal import counted, listed
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.hub_export import write_description
from meshwright.models.decoder.model import Decoder
from meshwright.nn.weights import Arrays, Weights, named
from meshwright.parallel.hosts import everywhere
from meshwright.parallel.sharding import sharding_for
from meshwright.store.weight_source import WeightSource, one_device_mesh
from meshwright.text.tokenizer import Tokenizer


def with_added_tokens(model: DecoderModel, texts: Sequence[str]) -> DecoderModel:
    old = model.tokenizer
    if type(model) is not DecoderModel or old.folder is None:
        raise InputError(f"{model.reference} cannot be given tokens.", "Export it with --format hf, and train that.")
    if not all(text.strip() for text in texts):
        raise InputError("model.add_tokens holds an empty token.", "Take it out.")
    known = [text for text in dict.fromkeys(texts) if text in old.added_tokens]
    new = [text for text in dict.fromkeys(texts) if text not in known]

    def write(folder: Path) -> None:
        write_description(folder, model.values, old)
        backend = tokenizers.Tokenizer.from_str(old.source)
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in new])
        write_text(folder / "tokenizer.json", backend.to_str())
        # transformers would take the added tokens from this list alone.
        settings = read_optional_json(folder / "tokenizer_config.json")
        settings.pop("added_tokens_decoder", None)
        write_json(folder / "tokenizer_config.json", settings)

    key = cache_key(old.fingerprint, old.generation_config, model.values, new)
    tokenizer = Tokenizer(cached_folder("tokenizers", key, write))
    values = {**model.values, "vocab_size": max(model.config.vocab_size, tokenizer.vocab_size)}
    if "vocab_size_per_layer_input" in values:
        values["vocab_size_per_layer_input"] = values["vocab_size"]
    grown = DecoderModel(values, "config.json", tokenizer.folder)
    grown.tokenizer = tokenizer
    spellings = {tokenizer.added_tokens[text]: old.encode_many([text], opening=False)[0] or [old.eos] for text in new}
    spellings = {number: ids for number, ids in spellings.items() if number >= old.vocab_size}
    grown.weights = _GrownWeights(model.weights, model.config, spellings)
    grown.notes = model.notes
    if known:
        grown.notes.append(f"The tokenizer has {counted(len(known), 'token')} of model.add_tokens: {listed(known)}.")
    return grown


class _GrownWeights(WeightSource):
    def __init__(self, base: WeightSource, config: DecoderConfig, spellings: Mapping[int, Sequence[int]]) -> None:
        self.reference = base.reference
        self.stacked = base.stacked
        self.checked_early = base.checked_early
        self._base = base
        self._spellings = spellings
        self._tables = {name: spec for name, spec in named(Decoder.blueprint(config)).items() if spec.by_token}

    def fingerprint(self) -> str:
        return self._base.fingerprint()

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike = jnp.float32) -> Arrays:
        others = {name: spec for name, spec in weights.items() if name not in self._tables}
        arrays = self._base.load(others, mesh, dtype) if others else {}
        for name in [name for name in weights if name in self._tables]:
            old = jax.device_get(self._base.load({name: self._tables[name]}, one_device_mesh())[name])
            table = np.zeros(weights[name].shape, np.float32)
            table[: len(old)] = old
            for number, ids in self._spellings.items():
                table[number] = old[ids].mean(0)
            arrays[name] = everywhere(table.astype(dtype), sharding_for(weights[name].axes, mesh))
        return arrays
