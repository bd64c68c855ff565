"""Our weights as llama.cpp's tensors: their names, which of them are fused, and the order of their rows."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.gguf.architectures import Architecture
from meshwright.models.decoder.gguf.tensor import GgufTensor, joined
from meshwright.models.decoder.model import Decoder
from meshwright.nn.attention import Attention
from meshwright.nn.latent import LatentAttention
from meshwright.nn.norm import Norm
from meshwright.nn.recurrent import GatedDeltaNet, ShortConvolution
from meshwright.nn.weights import Weight, named

Tensors = dict[str, GgufTensor]

# Modules keep their `.weight` and `.bias`. The names of fused modules are given in this file, and are not the model's.
_MODULES = {
    "final_norm": "output_norm",
    "layer_inputs.projection": "per_layer_model_proj",
    "layer_inputs.norm": "per_layer_proj_norm",
    "attention_norm": "attn_norm",
    "attention_output_norm": "post_attention_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.output": "attn_output",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.fused": "attn_qkv",
    "mlp_norm": "ffn_norm",
    "mlp_output_norm": "post_ffw_norm",
    **{f"mlp.{part}": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.expert_{part}": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    **{f"mlp.shared_{part}": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.router": "ffn_gate_inp",
    "mlp.shared_sigmoid": "ffn_gate_inp_shexp",
    "mlp.norm": "ffn_norm",
    "mlp.output_norm": "post_ffw_norm_1",
    "mlp.experts_norm": "pre_ffw_norm_2",
    "mlp.experts_output_norm": "post_ffw_norm_2",
    "own_input.opening": "inp_gate",
    "own_input.projection": "proj",
    "own_input.norm": "post_norm",
}
_MIXER_MODULES: dict[type, dict[str, str]] = {
    LatentAttention: {
        "attention.query_latent": "attn_q_a",
        "attention.query_norm": "attn_q_a_norm",
        "attention.query_from_latent": "attn_q_b",
        "attention.latent": "attn_kv_a_mqa",
        "attention.latent_norm": "attn_kv_a_norm",
        "attention.key": "attn_k_b",
        "attention.value": "attn_v_b",
    },
    GatedDeltaNet: {
        "attention.output_gate": "attn_gate",
        "attention.fused_taps": "ssm_conv1d",
        "attention.strength": "ssm_beta",
        "attention.decay": "ssm_alpha",
        "attention.fused_gates": "ssm_ba",
        "attention.norm": "ssm_norm",
        "attention.output": "ssm_out",
    },
    ShortConvolution: {
        "attention.fused": "shortconv.in_proj",
        "attention.taps": "shortconv.conv",
        "attention.output": "shortconv.out_proj",
    },
}
_SINGLE_WEIGHTS = {
    "embedding": "token_embd.weight",
    "position_embedding": "position_embd.weight",
    "head_weight": "output.weight",
    "head_bias": "output.bias",
    "layer_inputs.embedding": "per_layer_token_embd.weight",
    "attention.sinks": "attn_sinks.weight",
    "attention.decay_bias": "ssm_dt.bias",
    "attention.log_decay_rate": "ssm_a",
    "mlp.router.selection_bias": "exp_probs_b.bias",
    "mlp.router_scale": "ffn_gate_inp.scale",
    "mlp.expert_scales": "ffn_down_exps.scale",
    "output_scale": "layer_output_scale.weight",
}
# Matrices that are small, and whose errors would change a choice of expert or add up in a state.
_EXACT = re.compile(r"position_embedding|(router|shared_sigmoid|taps|strength|decay)\.weight")
# At these depths llama.cpp takes a model for the 27B, whose scores are scaled by its width over its heads.
_GEMMA_27B_DEPTHS = {"gemma2": 46, "gemma3": 62}


def lay_out(architecture: Architecture, config: DecoderConfig, read: Callable[[str], np.ndarray]) -> Tensors:
    """By llama.cpp's names. `read` gives one of our weights, and is not called here."""
    outside: Tensors = {}
    layers: dict[int, Tensors] = defaultdict(dict)
    for name, tensor in _our_weights(config, read).items():
        if found := re.fullmatch(r"blocks\.(\d+)\.(.*)", name):
            layers[int(found[1])][found[2]] = tensor
        else:
            outside[name] = tensor
    if config.tied_head and architecture.head == "separate":
        outside["head_weight"] = outside["embedding"]

    modules = {**_MODULES, **architecture.renamed}
    tensors = {_their_name(name, modules): tensor for name, tensor in outside.items()}
    for index, layer in enumerate(config.layers):
        own_modules = modules | _MIXER_MODULES.get(type(layer.mixer), {})
        _arrange_layer(architecture, config, layer, layers[index])
        tensors |= {f"blk.{index}.{_their_name(name, own_modules)}": each for name, each in layers[index].items()}
    return tensors


def _their_name(name: str, modules: dict[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return _SINGLE_WEIGHTS.get(name) or f"{modules[module]}.{leaf}"


def _our_weights(config: DecoderConfig, read: Callable[[str], np.ndarray]) -> Tensors:
    blueprint = Decoder.blueprint(config)
    tensors = {name: _outputs_first(name, spec, config, read) for name, spec in named(blueprint).items()}
    for name, part in named(blueprint, is_leaf=lambda part: isinstance(part, Norm)).items():
        if isinstance(part, Norm) and part.kind == "rms_from_zero":
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"].changed(lambda scale: scale + 1)
    return tensors


def _outputs_first(name: str, spec: Weight, config: DecoderConfig, read: Callable[[str], np.ndarray]) -> GgufTensor:
    tensor = GgufTensor(spec.shape, functools.partial(read, name), "exact")
    if spec.is_matrix and not _EXACT.search(name):
        tensor = dataclasses.replace(tensor, kind="table" if spec.table else "matrix")
    if spec.axes[0].name == "vocab":  # Ours are padded for the mesh.
        return tensor.changed(lambda rows: rows[: config.vocab_size], (config.vocab_size, *spec.shape[1:]))
    return tensor.transposed() if spec.is_projection else tensor


def _arrange_layer(architecture: Architecture, config: DecoderConfig, layer: LayerSpec, tensors: Tensors) -> None:
    match layer.mixer:
        case Attention() as attention:
            _fold_query_scale(architecture, config, attention, tensors)
            _arrange_attention(architecture, attention, tensors)
        case LatentAttention() as latent:
            _arrange_latent_attention(latent, tensors)
        case GatedDeltaNet() as delta_net:
            _arrange_delta_net(architecture, delta_net, tensors)
        case ShortConvolution():
            _fuse(tensors, "attention", "fused", ("input_gate", "output_gate", "value"))
    if architecture.name == "phi3":
        _fuse(tensors, "mlp", "up", ("gate", "up"))
    if gate := tensors.get("mlp.shared_sigmoid.weight"):
        tensors["mlp.shared_sigmoid.weight"] = gate.reshaped(config.hidden_size)


def _names_in(tensors: Tensors, module: str) -> list[str]:
    return [name for name in tensors if module in (name, name.rpartition(".")[0])]


def _fuse(tensors: Tensors, sublayer: str, fused: str, parts: tuple[str, ...], num_turns: int = 1) -> None:
    for leaf in ("weight", "bias"):
        names = [f"{sublayer}.{part}.{leaf}" for part in parts]
        if names[0] in tensors:
            tensors[f"{sublayer}.{fused}.{leaf}"] = joined(*map(tensors.pop, names), num_turns=num_turns)


def _as_neighbours(tensor: GgufTensor, head_dim: int, width: int) -> GgufTensor:
    """Interleaves the two halves of each head's last `width` features, which leaves every score as it was."""
    order = np.arange(tensor.shape[0]).reshape(-1, head_dim)
    halves = order[:, -width:].reshape(len(order), 2, -1)
    order[:, -width:] = halves.swapaxes(1, 2).reshape(len(order), width)
    return tensor.reordered(order.ravel())


def _fold_query_scale(
    architecture: Architecture, config: DecoderConfig, attention: Attention, tensors: Tensors
) -> None:
    """llama.cpp does not read Gemma's query_pre_attn_scalar, so any difference goes into the queries."""
    if architecture.name not in _GEMMA_27B_DEPTHS or attention.scale is None:
        return
    is_27b = config.num_layers == _GEMMA_27B_DEPTHS[architecture.name]
    assumed = config.hidden_size // attention.num_heads if is_27b else attention.head_dim
    ratio = attention.scale * assumed**0.5
    for name in _names_in(tensors, "attention.query_norm" if attention.query_key_norm else "attention.query"):
        tensors[name] = tensors[name].changed(lambda values: values * ratio)


def _arrange_attention(architecture: Architecture, attention: Attention, tensors: Tensors) -> None:
    if architecture.turns_neighbours and attention.rotary:
        for name in (*_names_in(tensors, "attention.query"), *_names_in(tensors, "attention.key")):
            tensors[name] = _as_neighbours(tensors[name], attention.head_dim, attention.rotary.width)
    if attention.output_gate:
        _fuse(tensors, "attention", "query", ("query", "output_gate"), attention.num_heads)
    if architecture.fuses_attention:
        _fuse(tensors, "attention", "fused", ("query", "key", "value"))


def _arrange_latent_attention(attention: LatentAttention, tensors: Tensors) -> None:
    if not attention.rotary.interleaved:
        width = attention.rotary.width
        query = "attention.query_from_latent.weight" if attention.query_rank else "attention.query.weight"
        for name, still in ((query, attention.key_dim), ("attention.latent.weight", attention.latent_rank)):
            tensors[name] = _as_neighbours(tensors[name], still + width, width)

    # A matrix for each head. That of the keys takes a query to the latent space, so it goes the other way.
    keys = tensors["attention.key.weight"].reshaped(attention.num_heads, attention.key_dim, attention.latent_rank)
    values = tensors["attention.value.weight"].reshaped(attention.num_heads, attention.value_dim, attention.latent_rank)
    tensors["attention.key.weight"] = keys.transposed()
    tensors["attention.value.weight"] = values


def _arrange_delta_net(architecture: Architecture, net: GatedDeltaNet, tensors: Tensors) -> None:
    def tiled(tensor: GgufTensor, axis: int) -> GgufTensor:
        order = np.arange(tensor.shape[axis]).reshape(net.num_key_heads, net.num_value_heads // net.num_key_heads, -1)
        return tensor.reordered(order.swapaxes(0, 1).ravel(), axis)

    if architecture.tiles_value_heads:
        for part in ("value", "value_taps", "output_gate", "strength", "decay", "decay_bias", "log_decay_rate"):
            for name in _names_in(tensors, f"attention.{part}"):
                tensors[name] = tiled(tensors[name], axis=0)
        tensors["attention.output.weight"] = tiled(tensors["attention.output.weight"], axis=1)
    else:
        _fuse(tensors, "attention", "fused_gates", ("strength", "decay"), net.num_key_heads)
    _fuse(tensors, "attention", "fused", ("query", "key", "value"))
    _fuse(tensors, "attention", "fused_taps", ("query_taps", "key_taps", "value_taps"))
    tensors["attention.log_decay_rate"] = tensors["attention.log_decay_rate"].changed(lambda logs: -np.exp(logs))
