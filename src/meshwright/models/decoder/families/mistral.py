"""Mistral: Llama with a sliding window in every layer."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.llama import LLAMA, Sizes, llama_like, read_sizes
from meshwright.models.hub_keys import Keys


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_sizes(keys, Sizes(32000, 131072, 4096, 14336, 32, 32, 8, 0))
    keys.expect(attention_bias=False)
    return llama_like(keys, sizes, [keys.optional_count("sliding_window", 4096)] * sizes.num_layers)


MISTRAL = dataclasses.replace(LLAMA, class_name="MistralForCausalLM", read_config=_read_config)
