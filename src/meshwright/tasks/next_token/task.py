"""Next-token prediction on packed rows, with what it costs in arithmetic and memory."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.config import Config
from meshwright.data.text.packing import unpack
from meshwright.errors import InputError
from meshwright.kernels.attention import cudnn, splash
from meshwright.models.decoder.model import Decoder
from meshwright.nn.head import Head, ZLoss, logits_per_chunk
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, Copies, Weight, fill, named
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.training.task import HostBatch


class NextToken:
    trained: Mapping[str, Weight]
    frozen: Mapping[str, Weight]
    copies: Mapping[str, Copies] = MappingProxyType({})
    buffers: Mapping[str, Weight] = MappingProxyType({})
    noise_batch_size: int | None = None
    whole_batch = False
    unit: Literal["tokens", "examples"] = "tokens"
    scores: tuple[str, ...] = ()
    lighter = "Train adapters (--lora 16), use a lighter optimiser (--set optimizer.name=adafactor), lower --seq-len"

    def __init__(self, blueprint: Decoder, seq_len: int, config: Config) -> None:
        self.blueprint, self.tokens_per_example = blueprint, seq_len
        self._z_loss, self._dropout = ZLoss(config.z_loss), config.dropout
        weights = named(blueprint)
        self.trained = {name: spec for name, spec in weights.items() if not config.lora.rank or is_adapter(name)}
        self.frozen = {name: spec for name, spec in weights.items() if name not in self.trained}

        # Two operations a weight for each of: the forward pass, the input's gradient, and its own if trained.
        # Attention counts only the keys that a query can see.
        decoder = blueprint.config
        multiplied = [name for name, spec in weights.items() if spec.is_projection]
        multiplied.append("embedding" if decoder.tied_head else "head_weight")
        linear = sum(weights[name].size * (6 if name in self.trained else 4) for name in multiplied)
        seen = sum(int(np.minimum(np.arange(1, seq_len + 1), kind.window or seq_len).sum()) for kind in decoder.layers)
        self.flops_per_example = float(seq_len * linear + 12 * seen * decoder.num_heads * decoder.head_dim)

    def blank(self, num_examples: int) -> HostBatch:
        return unpack(np.zeros((num_examples, self.tokens_per_example + 1), np.uint32))

    def count(self, batch: Arrays) -> jax.Array:
        return batch["weights"].sum()

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> dict[str, jax.Array]:
        model = fill(self.blueprint, weights)
        hidden = model(
            batch["tokens"],
            execution,
            positions=batch["positions"],
            segments=batch["segments"],
            dropout=self._dropout,
            key=key,
        )
        return self._terms(model.head, hidden, batch["targets"], batch["weights"] * scale, key is not None, execution)

    def _terms(
        self,
        head: Head,
        hidden: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        training: bool,
        execution: Execution,
    ) -> dict[str, jax.Array]:
        z_loss = self._z_loss if training else ZLoss()
        total, z_part = head.loss(hidden, targets, weights, z_loss, execution)
        return {"loss": total, "z_loss": z_part} if z_loss.weight else {"loss": total}

    def attention_kernel(self, hardware: Hardware, dtype: str, wanted: AttentionKernel | None) -> AttentionKernel:
        decoder, seq_len = self.blueprint.config, self.tokens_per_example
        obstacles: dict[AttentionKernel, str | None] = {
            "cudnn": "it needs an NVIDIA GPU",
            "splash": "it needs a TPU",
        }
        if hardware.platform == "gpu":
            capped = decoder.attention_soft_cap is not None
            obstacles["cudnn"] = cudnn.obstacle(
                hardware.generation, jnp.dtype(dtype), decoder.head_dim, seq_len, capped
            )
        if hardware.platform == "tpu":
            obstacles["splash"] = splash.obstacle(int(hardware.generation), seq_len)
        if decoder.relative_positions:
            obstacles = dict.fromkeys(("cudnn", "splash", "blockwise"), "it cannot add relative positions")
            obstacles["plain"] = None
        if wanted and obstacles.get(wanted):
            raise InputError(
                f"compute.attention={wanted} cannot be used: {obstacles[wanted]}.", "Leave it to be chosen."
            )
        return wanted or next((kernel for kernel, obstacle in obstacles.items() if obstacle is None), "blockwise")

    def summed_values(self, remat: Remat) -> int:
        decoder = self.blueprint.config
        branches = 1 if decoder.block.startswith("parallel") else 2
        passes = 2 * branches + (branches - 1) * (remat == "full")  # A block's last sum is not needed again.
        return self.tokens_per_example * decoder.hidden_size * (decoder.num_layers * passes + 2)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        decoder, tokens = self.blueprint.config, num_examples * self.tokens_per_example

        def local(units: int) -> int:
            return units // mesh.model if units % mesh.model == 0 else units

        attention = decoder.hidden_size + 2 * decoder.head_dim * (
            local(decoder.num_heads) + local(decoder.num_kv_heads)
        )
        mlp = local(decoder.mlp_size) * (1 + decoder.gated_mlp)
        kept = decoder.hidden_size + {"none": attention + mlp, "mlp": attention, "full": 0}[remat]
        logits = min(
            tokens * local(decoder.padded_vocab_size),
            logits_per_chunk(platform, decoder.padded_vocab_size * decoder.hidden_size),
        )
        table, narrow = local(decoder.padded_vocab_size) * decoder.hidden_size, jnp.dtype(dtype).itemsize
        # What every layer keeps, one layer's backward pass, a chunk of logits, and the head's table with its gradient.
        if platform != "tpu":
            values = tokens * (decoder.num_layers * kept + 3 * (attention + mlp)) + table * (mesh.fsdp > 1)
            return values * narrow + 8 * logits + 4 * table
        # The TPU compiler overlaps the last three, and pads a head to its 128 lanes. The factors are fitted to it.
        padding = 3 * local(decoder.num_heads) * (-decoder.head_dim % 128) * (remat != "full")
        return tokens * (decoder.num_layers * (kept + padding) + attention + mlp) * narrow + 5 * logits + 3 * table
