"""A T5's encoder and tokenizer, as transformers saves them. The decoder is never read."""

import functools
import hashlib
import re
from typing import Any

import numpy as np
import tokenizers
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.load import validated
from meshwright.errors import InputError
from meshwright.io.files import read_json, read_text
from meshwright.models.t5.model import T5Config, T5Encoder
from meshwright.nn.weights import fill, named
from meshwright.store.model_files import find_model
from meshwright.store.tensor_map import SafetensorsWeights, Tensor

_OUTER = {
    "embedding": "shared.weight",
    "offsets": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
    "final_norm.weight": "encoder.final_layer_norm.weight",
}
_INNER = {
    "attention_norm": "0.layer_norm",
    **{name: f"0.SelfAttention.{name[0]}" for name in ("query", "key", "value", "out")},
    "mlp_norm": "1.layer_norm",
    "gate": "1.DenseReluDense.wi_0",
    "up": "1.DenseReluDense.wi",
    "down": "1.DenseReluDense.wo",
}


class T5Files:
    """Weights are downloaded only when they are first needed."""

    def __init__(self, reference: str, tokenizer: str | None = None) -> None:
        self._files = find_model(reference)
        self._tokenizer_from = tokenizer
        self.reference = self._files.reference
        self.folder = self._files.folder
        values = read_json(self._files.folder / "config.json")
        if values.get("model_type") not in ("t5", "mt5"):
            raise InputError(
                f"{reference} is of the type {values.get('model_type')!r}, and the text encoder must be a T5.",
                "Name one such as google/flan-t5-base.",
            )
        self.config = validated(T5Config, values, reference)
        self.blueprint = T5Encoder.blueprint(self.config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """It ends each text with `</s>`."""
        path = (find_model(self._tokenizer_from) if self._tokenizer_from else self._files).folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{self._tokenizer_from or self.reference} has no tokenizer.json.",
                "English T5s share one tokenizer: add model.tokenizer=google-t5/t5-small",
            )
        try:
            tokenizer = tokenizers.Tokenizer.from_str(read_text(path))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path} is not a tokenizer ({error}).", "Fetch it again.") from error
        if tokenizer.get_vocab_size() > self.config.vocab_size:
            raise InputError(f"{path} has more tokens than {self.reference}.", "Use the encoder's own tokenizer.")
        # SentencePiece drops the spaces at both ends, where Flan's file would make a token of the last.
        steps = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = tokenizers.normalizers.Sequence([*steps, tokenizers.normalizers.Strip()])
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def _their_name(self, name: str) -> str:
        if name in _OUTER:
            return _OUTER[name]
        _, layer, part, _ = name.split(".")
        gated = "_1" if part == "up" and self.config.feed_forward_proj != "relu" else ""
        return f"encoder.block.{layer}.layer.{_INNER[part]}{gated}.weight"

    @functools.cached_property
    def weights(self) -> SafetensorsWeights:
        def plain_name(name: str) -> str:
            """Of the tied tables, a file keeps any one."""
            return re.sub(r"^\w+\.embed_tokens\.", "shared.", name)

        weights = named(self.blueprint)
        tensors = [
            Tensor(self._their_name(name), (name,), spec.shape, transposed=spec.is_projection)
            for name, spec in weights.items()
        ]
        return SafetensorsWeights(self._files, tensors, order=weights, not_weights=".*", plain_name=plain_name)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the shapes, the vocabulary, and a few rows of every weight."""
        described = ascii((self.config.model_dump(), sorted(self.tokenizer.get_vocab().items())))
        return hashlib.sha256(described.encode() + self.weights.sample).hexdigest()

    def load(self, mesh: Mesh, dtype: DTypeLike) -> T5Encoder:
        return fill(self.blueprint, self.weights.load(named(self.blueprint), mesh, dtype))


class HeldT5Files(T5Files):
    """Keeps its weights on the devices, once they are there."""

    def __init__(self, reference: str, tokenizer: str | None = None) -> None:
        super().__init__(reference, tokenizer)
        self._held = functools.cache(super().load)

    def load(self, mesh: Mesh, dtype: DTypeLike) -> T5Encoder:
        return self._held(mesh, np.dtype(dtype))
