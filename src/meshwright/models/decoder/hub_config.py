"""Reads a hub `config.json` into a `DecoderConfig`, and refuses what transformers would compute differently."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families import HUB_FAMILIES
from meshwright.models.decoder.hub_family import HubFamily
from meshwright.models.hub_keys import Keys
from meshwright.store.quantised_tensors import Quantisation

_TELLING_KEYS = {
    "kv_lora_rank": "deepseek_v3",
    "mamba|ssm_|linear_.*heads|conv_kernel": "qwen3_5_text",
    "experts": "qwen3_moe",
    "vocab_size": "llama",
}


def hub_family(values: Mapping[str, Any], place: str = "config.json") -> HubFamily:
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in HUB_FAMILIES:
        nearest = _nearest(values)
        hint = f"The nearest that is supported is {nearest} ({HUB_FAMILIES[nearest].models}). " if nearest else ""
        raise InputError(
            f"{place}: the architecture {model_type!r} is not supported.",
            f"{hint}Use a model whose model_type is one of: {', '.join(HUB_FAMILIES)}.",
        )
    return HUB_FAMILIES[model_type]


def _nearest(values: Mapping[str, Any]) -> str | None:
    """The family of the class that the config names, or of a like name, or with the same kind of layers."""
    by_class = [name for name, family in HUB_FAMILIES.items() if values.get("architectures") == [family.class_name]]
    model_type = str(values.get("model_type"))[:80]
    like_names = difflib.get_close_matches(model_type, HUB_FAMILIES)
    by_name = sorted(like_names, key=lambda name: name[:3] != model_type[:3])  # Its own maker's come first.
    keys = " ".join(map(str, text_keys if isinstance(text_keys := values.get("text_config"), dict) else values))
    by_layers = [name for pattern, name in _TELLING_KEYS.items() if re.search(pattern, keys)]
    return next(iter(by_class + by_name + by_layers), None)


def read_config(values: Mapping[str, Any], place: str, account: Account | None = None) -> DecoderConfig:
    family = hub_family(values, place)
    keys = Keys(values, place, account)
    keys.ignore("quantization_config")
    if (quantisation := Quantisation.of(values, place)) and account:
        account.guess(f"its {quantisation.method.upper()} weights are read as the floats that they stand for")
    config = family.read_config(keys)
    _require_plain_decoder(keys, config)
    keys.close()
    for attention in config.attentions:
        if attention.num_heads % attention.num_kv_heads:
            raise keys.error(f"{attention.num_heads} heads cannot share {attention.num_kv_heads} key heads evenly")
        if attention.rotary and (attention.rotary.width % 2 or attention.rotary.width > attention.head_dim):
            raise keys.error(f"a rotary width of {attention.rotary.width} is odd, or wider than a head")
    return config


def _require_plain_decoder(keys: Keys, config: DecoderConfig) -> None:
    """The keys that transformers' shared code reads for every family: its masks, caches and loader."""
    keys.require(add_cross_attention=False, is_encoder_decoder=False, tie_encoder_decoder=False, is_causal=True)
    keys.require(cross_attention_hidden_size=None, pruned_heads={}, attention_chunk_size=None, kv_sharing_modes=None)
    keys.require_if_unread(per_layer_config={}, num_kv_shared_layers=0)
    keys.require(transformers_weights=None, configuration_files=None, fusion_config=None)
    layer_types = ["sliding_attention" if attention.window else "full_attention" for attention in config.attentions]
    keys.require_if_unread(sliding_window=None, layer_types=layer_types)


def exported_config(values: Mapping[str, Any], config: DecoderConfig, dtype: str) -> dict[str, Any]:
    """A config that transformers 4 and 5 both read as `config`."""
    family = hub_family(values)
    return {
        **{key: value for key, value in values.items() if key not in ("quantization_config", "auto_map")},
        "architectures": [family.class_name],
        "dtype": dtype,
        "torch_dtype": dtype,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied_head,
        **(family.exported_keys(Keys(values, "config.json")) if family.exported_keys else {}),
    }
