"""What training a decoder costs in arithmetic, memory and traffic. `Task` says what each figure means."""

from typing import Any

import jax.numpy as jnp

from meshwright.config.run import LoraConfig
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.model import Decoder
from meshwright.nn.linear import is_adapter
from meshwright.nn.sublayers import Costs, per_shard
from meshwright.nn.weights import named
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import Remat


class DecoderCosts:
    def __init__(self, decoder: DecoderConfig, lora: LoraConfig, seq_len: int) -> None:
        self._decoder = decoder
        self._lora = lora
        self._seq_len = seq_len
        self._costs_by_shards: dict[int, list[tuple[Costs, Costs]]] = {}
        weights = named(Decoder.blueprint(decoder, scan=True, adapted=lora.targets or (), rank=lora.rank)).values()
        self._in_experts = sum(spec.size for spec in weights if spec.by_expert)
        self.num_parameters = self.num_active_parameters = sum(spec.size for spec in weights)
        if router := next(iter(decoder.routers.values()), None):
            self.num_active_parameters -= (
                self._in_experts * (router.num_experts - router.num_chosen) // router.num_experts
            )

    def _layer_costs(self, model_shards: int) -> list[tuple[Costs, Costs]]:
        """Of each layer's mixer and feed-forward. The planner asks again for each of many layouts."""
        if model_shards not in self._costs_by_shards:
            decoder = self._decoder
            sizes = decoder.hidden_size, self._seq_len, model_shards
            costs = {spec: (spec.mixer.costs(*sizes), spec.feed_forward.costs(*sizes)) for spec in set(decoder.layers)}
            self._costs_by_shards[model_shards] = [costs[spec] for spec in decoder.layers]
        return self._costs_by_shards[model_shards]

    def flops(self) -> float:
        """Two operations a weight for each of: the forward pass, the input's gradient, and its own if trained."""
        lora = self._lora
        separate = Decoder.blueprint(self._decoder, adapted=lora.targets or (), rank=lora.rank)
        assert isinstance(separate.blocks, tuple)

        def products(weights: Any) -> int:
            return self._seq_len * sum(
                spec.size * (6 if not lora.rank or is_adapter(name) else 4)
                for name, spec in named(weights).items()
                if spec.is_matrix
            )

        flops = float(products([separate.head.weight]))
        for block, costs in zip(separate.blocks, self._layer_costs(1), strict=True):
            for weights, cost in zip((block.attention, block.mlp), costs, strict=True):
                flops += cost.active_share * products(weights) + 6 * cost.multiply_adds
        return flops

    def summed_values(self, tokens: int, remat: Remat) -> int:
        decoder = self._decoder
        sums = 2  # The embedding's and the head's.
        for spec in decoder.layers:
            branches = 1 if spec.arrangement.startswith("parallel") else 2
            sums += 2 * branches + (branches - 1 if remat == "full" else 0)  # A layer's last sum is not needed again.
        return tokens * decoder.hidden_size * sums

    def exchanged_values(self, tokens: int, mesh: MeshShape, remat: Remat) -> dict[str, int]:
        decoder = self._decoder
        traded = sum(mixer.traded for mixer, _ in self._layer_costs(mesh.model))
        gathered = len(decoder.routers) * decoder.hidden_size * (mesh.expert - 1)
        return {
            "expert": tokens * gathered * (6 if remat != "none" else 5),  # The backward pass gathers the tokens again.
            "context": tokens * traded * (3 if remat == "full" else 2) * (mesh.context - 1) // mesh.context,
        }

    def copied_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        own_experts = self._in_experts // max(1, len(self._decoder.routers) * mesh.expert * mesh.model)  # Of one layer.
        return TUNING[platform].copies_of_experts * own_experts * jnp.dtype(dtype).itemsize

    def activation_bytes(self, tokens: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """What every layer keeps, one layer's backward pass, a chunk of logits, and the head's table and gradient."""
        decoder = self._decoder
        itemsize = jnp.dtype(dtype).itemsize
        costs = self._layer_costs(mesh.model)
        saved = [cost for mixer, mlp in costs for cost in {"none": (mixer, mlp), "mlp": (mixer,), "full": ()}[remat]]
        kept = decoder.num_layers * decoder.hidden_size + sum(cost.activations for cost in saved)
        largest = max(mixer.activations + mlp.activations for mixer, mlp in costs)
        working = max(mixer.working + mlp.working for mixer, mlp in costs)
        if mesh.expert > 1:  # The gathered tokens, their outputs in float32, and the gradients of both.
            working += 6 * mesh.expert * decoder.hidden_size
        if own_input := decoder.layers[0].own_input:
            kept += 4 * decoder.num_layers * own_input.size
        beyond = tokens * working * itemsize
        vocab = per_shard(decoder.padded_vocab_size, mesh.model)
        logits = min(tokens * vocab, TUNING[platform].logits_per_chunk(decoder.padded_vocab_size * decoder.hidden_size))
        table = vocab * decoder.hidden_size

        if TUNING[platform].overlaps_buffers:  # The factors are fitted to the TPU's compiler.
            padding = sum(cost.tpu_padding for cost in saved)
            return tokens * (kept + padding + largest) * itemsize + 5 * logits + 3 * table + beyond
        gathered_table = table if mesh.fsdp * mesh.expert * mesh.context > 1 else 0
        return (tokens * (kept + 3 * largest) + gathered_table) * itemsize + 8 * logits + 4 * table + beyond
