"""A T5's encoder and tokenizer, as transformers saves them. The decoder is never read."""

import functools
import hashlib
import re
from pathlib import Path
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
from meshwright.store.model_files import PIPELINE_INDEX, TOKENIZER_FILES, ModelFiles, find_model
from meshwright.store.tensor_map import SafetensorsWeights, Tensor

_ENGLISH_T5 = "google-t5/t5-small"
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


def _part_of(files: ModelFiles, name: str) -> ModelFiles:
    return files.part(name) if (files.folder / PIPELINE_INDEX).exists() else files


class T5Files:
    """A T5, or the one in a pipeline of diffusers. Weights are downloaded only when they are first needed."""

    def __init__(self, reference: str, tokenizer: str | None = None) -> None:
        self._named = find_model(reference)
        self._files = _part_of(self._named, "text_encoder")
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

    @property
    def num_parameters(self) -> int:
        return sum(spec.size for spec in named(self.blueprint).values())

    @functools.cached_property
    def _tokenizer_folder(self) -> Path:
        """DeepFloyd IF has only SentencePiece's file. If that is the English T5s', their tokenizer.json serves."""
        files = _part_of(find_model(self._tokenizer_from) if self._tokenizer_from else self._named, "tokenizer")
        if not files.part_name or (files.folder / "tokenizer.json").exists():
            return files.folder
        usual = find_model(_ENGLISH_T5)
        vocabularies = []
        for each in (files, usual):
            each.fetch_processor()
            vocabularies += [file.read_bytes() for file in each.folder.glob("spiece.model")]
        return usual.folder if len(vocabularies) == 2 and len(set(vocabularies)) == 1 else files.folder

    def pipeline_files(self) -> dict[str, Path]:
        """Those that a pipeline of diffusers needs, by their paths in it."""
        encoder = [self.folder / "config.json", *self._files.weight_files()]
        encoder += self.folder.glob("model.safetensors.index*.json")
        tokenizer = [self._tokenizer_folder / name for name in (*TOKENIZER_FILES, "spiece.model")]
        files = {f"text_encoder/{each.name.replace('.fp16.', '.')}": each for each in encoder}
        return files | {f"tokenizer/{each.name}": each for each in tokenizer if each.exists()}

    @functools.cached_property
    def tokenizer(self) -> Any:
        """It ends each text with `</s>`."""
        path = self._tokenizer_folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{self._tokenizer_from or self.reference} has no tokenizer.json.",
                f"English T5s share one tokenizer: add model.tokenizer={_ENGLISH_T5}",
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
