"""Writes weights as transformers and PEFT read them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from meshwright.io.buckets import copy_file
from meshwright.io.files import read_optional_json, write_json, write_text
from meshwright.store.model_files import TOKENIZER_FILES
from meshwright.store.safetensors_writing import METADATA, storable
from meshwright.store.tensor_map import Tensor
from meshwright.text.tokenizer import Tokenizer


def write_description(folder: Path, config: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """All but the weights: the config, the tokenizer with its chat template, and the tokens that stop it."""
    write_json(folder / "config.json", config)
    if tokenizer.folder is None:
        return
    for name in TOKENIZER_FILES:
        if (tokenizer.folder / name).exists() and name != "chat_template.json":
            copy_file(tokenizer.folder / name, folder / name)
    settings = read_optional_json(folder / "tokenizer_config.json")
    # Without a class, transformers would guess one from the architecture, which may be another model's.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.special_tokens, **settings}
    if tokenizer.template_source:
        # transformers 5 reads the file, and early releases of 4 only the key.
        write_text(folder / "chat_template.jinja", tokenizer.template_source)
        settings["chat_template"] = tokenizer.template_source
    write_json(folder / "tokenizer_config.json", settings)
    generation = dict(tokenizer.generation_config)
    generation.pop("_from_model_config", None)  # Or transformers may rebuild it from config.json.
    stops = tokenizer.stop_ids
    write_json(
        folder / "generation_config.json",
        generation | {"eos_token_id": stops if len(stops) > 1 else stops[0]},
    )


def write_adapter(
    folder: Path,
    tensors: Sequence[Tensor],
    experts_module: str,
    adapters: Mapping[str, np.ndarray],
    scale: float,
    base_model: str,
    revision: str | None,
    dtype: Any,
    tables: Mapping[str, np.ndarray],
) -> None:
    """PEFT adapts modules, and the two parameters of `experts_module`, in which transformers 5 holds the experts.

    `tables` are tensors that were trained whole.
    """
    rank = min(array.shape[-1] for name, array in adapters.items() if name.endswith("lora_a"))
    adapts_down = any(name.endswith("expert_down.lora_a") for name in adapters)
    stored = {f"base_model.model.{name}": storable(name, table, dtype) for name, table in tables.items()}
    ranks = {}
    parameters = set()
    transposed = True
    for tensor in tensors:
        if not (factors := _fused_factors(tensor, adapters)):
            continue
        down, up = factors
        if down.ndim == 2:
            module = tensor.name.removesuffix(".weight")
            ranks[".".join(module.split(".")[-2:])] = len(up)
            transposed = tensor.transposed
            down, up = down.T, up.T
        else:
            root, layers, layer, *_ = tensor.name.split(".")
            is_down = tensor.parts[0].endswith("expert_down.weight")
            target = f"{experts_module}.{'down_proj' if is_down else 'gate_up_proj'}"
            # Each parameter's adapter wraps the module as it then is, and the gate's comes first.
            module = f"{root}.{layers}.{layer}.{experts_module}{'.base_layer' * (adapts_down and not is_down)}"
            ranks[target] = up.shape[1]
            parameters.add(target)
            down, up = down.swapaxes(1, 2).reshape(-1, down.shape[1]), up.T.reshape(up.shape[2], -1)
        stored[f"base_model.model.{module}.lora_A.weight"] = storable(module, down, dtype)
        stored[f"base_model.model.{module}.lora_B.weight"] = storable(module, up, dtype)
    file = folder / "adapter_model.safetensors"
    save_file(stored, file, METADATA)
    file.chmod(folder.stat().st_mode & 0o666)
    wider = {module: each for module, each in ranks.items() if each != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "revision": revision,
        "target_modules": sorted(ranks.keys() - parameters),
        **({"target_parameters": sorted(parameters)} if parameters else {}),
        **({"modules_to_save": sorted({name.split(".")[-2] for name in tables})} if tables else {}),
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: scale * each for module, each in wider.items()},
        "fan_in_fan_out": not transposed,
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)


def _fused_factors(tensor: Tensor, adapters: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Where the hub fuses several of our weights, their adapters become one of their summed rank."""
    layers = [part.removesuffix(".weight") for part in tensor.parts]
    adapted = [layer for layer in layers if f"{layer}.lora_a" in adapters]
    if not adapted:
        return None
    rows = []
    for layer in adapted:
        own = adapters[f"{layer}.lora_b"]
        blocks = [np.zeros((*own.shape[:-1], tensor.shape_of(part)[-1]), own.dtype) for part in tensor.parts]
        blocks[layers.index(layer)] = own
        rows.append(tensor.join(blocks))
    return np.concatenate([adapters[f"{layer}.lora_a"] for layer in adapted], axis=-1), np.concatenate(rows, axis=-2)
