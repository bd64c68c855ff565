"""Models that transformers builds and saves, and what it computes with them.

With MESHWRIGHT_TEST_REFERENCES set to a folder, they are kept there, so that an environment without
torch can be checked against what another one computed.
"""

import copy
import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny

_GPT = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 128}
_BASE = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
}
_GROUPED = {**_BASE, "num_key_value_heads": 2}
_GEMMA = {**_GROUPED, "head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 12}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_GRANITE = {
    **_GROUPED,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 32}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 4.0], "long_factor": [2.0, 3.0, 9.0]}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_BIASED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
}
_LATENT = {**_BASE, **_BIASED_EXPERTS, "num_key_value_heads": 6, "kv_lora_rank": 20, "qk_rope_head_dim": 8}
_DELTA = {
    **_GROUPED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_DELTA_EXPERTS = {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 20}
_GEMMA4 = {**_GROUPED, "head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
CONFIGS = {
    "gpt2": ("gpt2", _GPT),
    "gptj": ("gptj", {**_GPT, "rotary_dim": 8}),
    "neox": ("gpt_neox", {**_BASE, "rotary_pct": 0.5, "rotary_emb_base": 300}),
    "neox-sequential": ("gpt_neox", {**_BASE, "use_parallel_residual": False}),
    "llama3": (
        "llama",
        {
            **_GROUPED,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500_000.0, **_LLAMA3},
        },
    ),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 4, "head_dim": 16}),
    "qwen2-window-on": ("qwen2", {**_GROUPED, "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen2-window-off": (
        "qwen2",
        {**_GROUPED, "sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1},
    ),
    "qwen3-yarn": (
        "qwen3",
        {
            **_GROUPED,
            "head_dim": 16,
            "tie_word_embeddings": True,
            "rope_parameters": {**_YARN},
        },
    ),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "num_hidden_layers": 3,
            "sliding_window_pattern": 2,
            "rope_theta": 5000.0,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
    ),
    "gemma": ("gemma", {**_GROUPED, "head_dim": 16, "hidden_act": "gelu"}),
    "phi": ("phi", {**_GROUPED, "qk_layernorm": True}),
    "phi3": (
        "phi3",
        {
            **_GROUPED,
            "max_position_embeddings": 512,
            "original_max_position_embeddings": 128,
            "partial_rotary_factor": 0.75,
            "rope_scaling": _LONGROPE,
            "sliding_window": 40,
        },
    ),
    "smollm3": ("smollm3", {**_GROUPED, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6}),
    "olmo2": ("olmo2", {**_GROUPED, "attention_bias": True}),
    "olmo3": (
        "olmo3",
        {
            **_GROUPED,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 5,
            "rope_scaling": {**_YARN, "rope_theta": 500_000.0},
        },
    ),
    "granite": ("granite", {**_GRANITE, "mlp_bias": True}),
    "granite4": (
        "granitemoehybrid",
        {
            **_GRANITE,
            "num_local_experts": 0,
            "shared_intermediate_size": 40,
            "layer_types": ["full_attention"] * 2,
            "position_embedding_type": "rope",
            "mamba_n_heads": 6,
        },
    ),
    "ministral3": (
        "ministral3",
        {
            **_GROUPED,
            "head_dim": 16,
            "rope_parameters": {**_YARN, "mscale": 2.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        {
            **_GEMMA4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        },
    ),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 4, "sliding_window": 20}),
    "qwen3-moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", {**_GROUPED, "num_experts": 8, "num_experts_per_tok": 3}),
    "granite-moe": ("granitemoe", {**_GRANITE, "num_local_experts": 6}),
    "glm": ("glm4_moe", {**_GROUPED, **_BIASED_EXPERTS, "use_qk_norm": True, "attention_bias": True}),
    "gpt-oss": (
        "gpt_oss",
        {
            **_GROUPED,
            "hidden_size": 64,
            "intermediate_size": 32,
            "head_dim": 16,
            "num_local_experts": 8,
            "sliding_window": 6,
            "swiglu_limit": 2.0,
            "rope_parameters": {**_YARN, "truncate": False},
        },
    ),
    "deepseek-whole-queries": (
        "deepseek_v3",
        {**_LATENT, "q_lora_rank": None, "qk_nope_head_dim": 4, "v_head_dim": 16, "rope_interleave": False},
    ),
    "deepseek": (
        "deepseek_v3",
        {
            **_LATENT,
            "q_lora_rank": 24,
            "qk_nope_head_dim": 12,
            "v_head_dim": 10,
            "attention_bias": True,
            "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "qwen3-next": ("qwen3_next", {**_DELTA_EXPERTS, "attention_bias": True}),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_EXPERTS),
    "lfm2": ("lfm2", {**_GROUPED, "full_attn_idxs": [1], "block_multiple_of": 8, "conv_bias": True}),
}
TOKENS = np.random.default_rng(0).integers(0, tiny.VOCAB_SIZE, 100).tolist()


def architecture(name, **changes):
    model_type, values = CONFIGS[name]
    return {"model_type": model_type, **values, **changes}


def small_model(folder, name, **changes):
    """With our own random weights, for a test that needs no torch."""
    return tiny.save_model(folder, architecture(name, **changes))


def require(name):
    return pytest.importorskip(name, reason=f'{name} is not installed: pip install ".[peers]"')


def torch_model(folder, **options):
    model_class = require("transformers").AutoModelForCausalLM
    return model_class.from_pretrained(
        folder, dtype=require("torch").float32, attn_implementation="eager", **options
    ).eval()


def torch_logprobs(model, tokens):
    torch = require("torch")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


def torch_greedy(model, prompt, count):
    """By its own cached decoding, past any stop token. Like ours, it leaves out the ids that have no text."""
    torch = require("torch")
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = list(range(tiny.VOCAB_SIZE - 6, tiny.VOCAB_SIZE))
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[0, -count:]


class Peers:
    def __init__(self, fallback):
        self._root = Path(os.environ.get("MESHWRIGHT_TEST_REFERENCES", fallback))
        self._root.mkdir(parents=True, exist_ok=True)

    def kept(self, name, compute):
        path = self._root / f"{name.replace('/', '--')}.npy"
        if not path.exists():
            np.save(path, compute())
        return np.load(path)

    def model(self, name):
        """The folder that transformers saved, and its log-probabilities for `TOKENS`."""
        folder = self._root / name
        return folder, self.kept(name, lambda: torch_logprobs(torch_model(_save(folder, *CONFIGS[name])), TOKENS))


def _save(folder, family, values):
    torch, transformers = require("torch"), require("transformers")
    special = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, vocab_size=tiny.VOCAB_SIZE, **special, **copy.deepcopy(values))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        for name, tensor in model.state_dict().items():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("dt_bias"):
                tensor -= 6  # As transformers starts it, a state would be forgotten within a token.
    model.save_pretrained(folder, max_shard_size="100KB" if family == "mistral" else "1GB")
    return tiny.save_tokenizer(folder)
