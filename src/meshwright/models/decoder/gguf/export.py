"""Writes a model for llama.cpp and Ollama."""

import re

import numpy as np

from meshwright.io.files import write_text
from meshwright.io.terminal import warn
from meshwright.models.decoder.export import host_reader, writing
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.gguf import limits
from meshwright.models.decoder.gguf.architectures import Architecture, architecture_of
from meshwright.models.decoder.gguf.file import write_file
from meshwright.models.decoder.gguf.layout import Tensors, lay_out
from meshwright.models.decoder.gguf.metadata import hyperparameters
from meshwright.models.decoder.gguf.modelfile import describe_for_ollama
from meshwright.models.decoder.gguf.rope import describe_rope
from meshwright.models.decoder.gguf.tensor import GgufTensor
from meshwright.models.decoder.gguf.vocabulary import describe_vocabulary
from meshwright.store.export_folder import ExportRequest

_WEIGHTS_FILE = "model.gguf"


def export_gguf(model: DecoderModel, request: ExportRequest) -> None:
    hub = model.as_hub()
    config = hub.config
    architecture = architecture_of(hub.name)
    limits.check(architecture, config)
    rope = describe_rope(architecture, config)
    settings = hyperparameters(architecture, config) | rope.metadata
    metadata = {f"{architecture.name}.{key}": value for key, value in settings.items()}

    with writing(model, request) as (folder, tokenizer):
        vocabulary = describe_vocabulary(tokenizer, config.vocab_size, architecture.name)
        notes = [*limits.approximations(architecture, config), *rope.notes, *vocabulary.notes]
        if tokenizer.folder:  # Ollama takes no token ids, so it has no use for a model without a tokenizer.
            modelfile, ollama_notes = describe_for_ollama(_WEIGHTS_FILE, tokenizer, vocabulary)
            write_text(folder / "Modelfile", modelfile)
            notes += ollama_notes
        for note in notes:
            warn(note)
        tensors = _tensors(hub, architecture, rope.factors)
        write_file(folder / _WEIGHTS_FILE, architecture.name, metadata | vocabulary.metadata, tensors, request.dtype)


def _tensors(model: DecoderModel, architecture: Architecture, rope_factors: np.ndarray | None) -> Tensors:
    """In the order in which they are written."""
    tensors = lay_out(architecture, model.config, host_reader(model))
    if rope_factors is not None:
        for name in architecture.rope_factors:
            tensors[f"{name}.weight"] = GgufTensor(rope_factors.shape, rope_factors.copy, "exact")
    if model.weights.stacked:  # One weight of every layer is read at once, and only a few of those are kept.
        return {name: tensors[name] for name in sorted(tensors, key=lambda name: re.sub(r"^blk\.\d+", "", name))}
    return tensors
