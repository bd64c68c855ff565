"""GPT-J: attention and the MLP side by side behind one norm, and rotary positions on part of each head."""

import dataclasses

from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.families.gpt2 import GPT2, gpt_like, read_gpt_sizes
from meshwright.models.hub_keys import Keys
from meshwright.nn.rotary import Rotary


def _read_config(keys: Keys) -> DecoderConfig:
    sizes = read_gpt_sizes(keys, vocab_size=50400, max_positions=2048, width=4096, depth=28, heads=16)
    keys.expect(rotary=True, scale_attn_weights=True)
    rotary = Rotary(keys.optional_count("rotary_dim", 64) or sizes.hidden_size, interleaved=True)
    tied_head = keys.switch("tie_word_embeddings", False)
    attention = sizes.attention(rotary=rotary)
    return gpt_like(keys, sizes, attention, "parallel_shared_norm", head_bias=True, tied_head=tied_head)


GPTJ = dataclasses.replace(
    GPT2,
    models="GPT-J",
    notes="Interleaved rotary embeddings (RoPE) on part of each head; attention and MLP in parallel",
    class_name="GPTJForCausalLM",
    read_config=_read_config,
    block={
        "ln_1": "attention_norm",
        "attn.q_proj": "attention.query",
        "attn.k_proj": "attention.key",
        "attn.v_proj": "attention.value",
        "attn.out_proj": "attention.output",
        "mlp.fc_in": "mlp.up",
        "mlp.fc_out": "mlp.down",
    },
    transposed=True,
)
