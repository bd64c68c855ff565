"""Between mesh-transformer-jax's architectures and Hugging Face's GPT-J, where they are the same function."""

import dataclasses
from typing import Any

from meshwright.compat.mtj.config import MtjArchitecture
from meshwright.compat.mtj.layout import decoder_config
from meshwright.errors import InputError
from meshwright.models.decoder.config import DecoderConfig
from meshwright.nn.attention import Attention


def as_gptj(model: MtjArchitecture, name: str) -> dict[str, Any]:
    lacking = [f"`{model.pe}` positions"] if model.pe != "rotary" else []
    lacking += [f"`{model.norm}` norms"] if not model.norm.startswith("layernorm") else []
    if lacking:
        raise InputError(
            f"{name} has {' and '.join(lacking)}, which have no exact counterpart in Hugging Face's format: "
            "its GPT-J has only rotary positions and layer norms.",
            "Use the model as it is, with meshwright generate, serve, eval or train; or export with --format mtj.",
        )
    return {
        "model_type": "gptj",
        "vocab_size": model.n_vocab,
        "n_positions": model.seq,
        "n_embd": model.d_model,
        "n_layer": model.layers,
        "n_head": model.n_heads,
        "rotary_dim": model.rotary_width,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": False,
    }


def from_gptj(config: DecoderConfig, name: str) -> MtjArchitecture:
    attention = config.layers[0].mixer
    if config.layers[0].arrangement == "parallel_shared_norm" and isinstance(attention, Attention) and attention.rotary:
        model = MtjArchitecture(
            layers=config.num_layers,
            d_model=config.hidden_size,
            n_heads=attention.num_heads,
            n_vocab=config.vocab_size,
            seq=config.max_positions,
            norm="layernorm",
            pe="rotary",
            pe_rotary_dims=attention.rotary.width,
        )
        wanted = decoder_config(model)
        if dataclasses.replace(config, embedding_bias=True, tied_head=False, init_std=wanted.init_std) == wanted:
            return model
    raise InputError(
        f"{name} has no exact counterpart in mesh-transformer-jax, which holds only a GPT-J with a fourfold MLP, "
        "tanh GELU and a norm epsilon of 1e-5.",
        "Export it with --format hf, or train it with: meshwright finetune",
    )
