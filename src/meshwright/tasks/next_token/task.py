"""Next-token prediction on packed sequences, with what it costs in arithmetic and memory."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.data.text.packing import unpack
from meshwright.io.terminal import abbreviated
from meshwright.kernels.attention import choose_kernel
from meshwright.kernels.compiling import is_ours
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.weight_sources import blueprint_for
from meshwright.models.loader import ModelLoader
from meshwright.nn.head import Head, ZLoss
from meshwright.nn.latent import LatentAttention
from meshwright.nn.linear import is_adapter
from meshwright.nn.sublayers import Costs, per_shard
from meshwright.nn.weights import Arrays, Weights, fill, initialise, named
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.balance import Balance
from meshwright.tasks.next_token.choices import with_model_choices
from meshwright.training.setup import RunSetup
from meshwright.training.task import Task, not_yet_done

DEFAULT_SEQ_LEN = 512
DEFAULT_BATCH_SIZE = 8


class NextToken(Task):
    family = DecoderModel
    config: LanguageConfig
    model: DecoderModel
    seq_len: int
    unit: Literal["tokens", "examples"] = "tokens"
    splits_sequences = True

    def __init__(self, model: DecoderModel, config: LanguageConfig) -> None:
        assert config.data.seq_len
        adapts = bool(config.lora.rank)
        self.memory_advice = not_yet_done(
            {
                "train adapters (--lora 16)": not adapts,
                "quantise the frozen weights (--quantize int8)": adapts and not config.model.quantize,
                "quantise further (--quantize int4)": config.model.quantize == "int8",
                "keep the optimiser's moments in 8 bits (--set optimizer.moments=int8)": (
                    not adapts and config.optimizer.name != "adafactor" and config.optimizer.moments != "int8"
                ),
                "use a lighter optimiser (--set optimizer.name=adafactor)": (
                    not adapts and config.optimizer.name != "adafactor"
                ),
                "lower --seq-len": True,
            }
        )
        self.model = model
        self.config = config
        self.seq_len = self.tokens_per_example = config.data.seq_len
        self.title = config.model.path or model.name
        self.z_loss = ZLoss(config.z_loss)
        self.blueprint = blueprint_for(model.config, config)
        weights = named(self.blueprint)
        self.frozen = {name: spec for name, spec in weights.items() if adapts and not is_adapter(name)}
        self.trained = {name: spec for name, spec in weights.items() if name not in self.frozen and spec.trained}
        buffers = {name: spec for name, spec in weights.items() if name not in self.frozen and not spec.trained}
        self.num_experts = model.config.num_experts
        self.balance = Balance(model.config, config.experts, buffers) if self.num_experts else None
        self.buffers = buffers | (self.balance.buffers if self.balance else {})
        self._costs_by_shards: dict[int, list[tuple[Costs, Costs]]] = {}
        self.flops_per_example = self._flops()

    @classmethod
    def abstract(cls, config: LanguageConfig, loader: ModelLoader) -> Self:
        architecture = config.model.architecture or {}
        if "vocab_size" in architecture:  # Then no tokenizer need be fetched.
            model = loader.builder(DecoderModel, config).from_architecture(architecture, config.seed)
        else:
            model = loader.starting_model(DecoderModel, config)
        config = with_model_choices(config, model.config, scan=True)
        sizes = {
            "batch_size": config.batch_size or DEFAULT_BATCH_SIZE,
            "data.seq_len": config.data.seq_len or min(DEFAULT_SEQ_LEN, model.config.max_positions),
        }
        return cls(model, revised(config, sizes))

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        from meshwright.tasks.next_token.setup import prepare

        return prepare(cls, config, loader, run, scan)

    def describe_weights(self) -> str:
        trained = sum(spec.size for spec in self.trained.values())
        total = sum(spec.size for spec in named(self.model.blueprint()).values())
        rank = self.config.lora.rank
        method = f"LoRA of rank {rank} trains {abbreviated(trained)}" if rank else "all trained"
        base = f" on an {self.config.model.quantize} base" if self.config.model.quantize else ""
        idle = self._num_idle(named(self.model.blueprint()))
        active = f" ({abbreviated(total - idle)} active)" if idle else ""
        return f"{abbreviated(total)} parameters{active}, {method}{base}"

    @property
    def num_parameters(self) -> int:
        return sum(spec.size for spec in self._unquantised.values())

    @property
    def num_active_parameters(self) -> int:
        return self.num_parameters - self._num_idle(self._unquantised)

    @functools.cached_property
    def _unquantised(self) -> Weights:
        lora = self.config.lora
        return named(Decoder.blueprint(self.model.config, scan=True, adapted=lora.targets or (), rank=lora.rank))

    def _num_idle(self, weights: Weights) -> int:
        """Of these, the parameters of the experts that a token does not choose."""
        router = next(iter(self.model.config.routers.values()), None)
        if router is None:
            return 0
        in_experts = sum(spec.size for spec in weights.values() if spec.by_expert)
        return in_experts * (router.num_experts - router.num_chosen) // router.num_experts

    def load(self, weights: Weights, mesh: Mesh, dtype: DTypeLike) -> Arrays:
        own = {name: spec for name, spec in weights.items() if self.balance and name in self.balance.buffers}
        others = {name: spec for name, spec in weights.items() if name not in own}
        return initialise(own, mesh, 0) | super().load(others, mesh, dtype)

    @property
    def identity(self) -> Any:
        if type(self) is not NextToken or not is_ours(*self.model.config.sublayers):
            return None
        return jax.tree.structure(self.blueprint), self.config.dropout, self.z_loss, repr(self.config.experts)

    def blank(self, num_examples: int) -> HostBatch:
        return unpack(np.zeros((num_examples, self.seq_len + 1), np.uint32))

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        model = fill(self.blueprint, weights)
        hidden, auxiliary = model(
            batch["tokens"],
            execution,
            positions=batch["positions"],
            segments=batch["segments"],
            present=jax.lax.cummax(batch["mask"], axis=1, reverse=True) > 0,  # Only padding follows the last target.
            dropout=self.config.dropout,
            key=key,
        )
        shares = batch["mask"] * scale
        if key is None:
            return self.head_terms(model.head, hidden, batch["targets"], shares, ZLoss(), execution)

        terms = self.head_terms(model.head, hidden, batch["targets"], shares, self.z_loss, execution)
        added = self.balance.terms(auxiliary, weights, shares.sum(1)) if self.balance else {}
        added |= {name: (values.astype(jnp.float32) * shares).sum() for name, values in auxiliary.items()}
        terms["loss"] += sum(value for name, value in added.items() if name.endswith("_loss"))
        return terms | added

    def after_step(self, buffers: Arrays, terms: Arrays, num_steps: jax.Array) -> tuple[Arrays, Arrays]:
        if self.balance:
            buffers, terms = self.balance.after_step(buffers, terms, num_steps)
        return super().after_step(buffers, terms, num_steps)

    def head_terms(
        self, head: Head, hidden: jax.Array, targets: jax.Array, shares: jax.Array, z_loss: ZLoss, execution: Execution
    ) -> Arrays:
        total, z_part = head.loss(hidden, targets, shares, z_loss, execution)
        return {"loss": total, "z_loss": z_part} if z_loss.weight else {"loss": total}

    def attention_kernel(self, hardware: Hardware, dtype: str) -> AttentionKernel:
        decoder = self.model.config
        latent = [part for part in decoder.sublayers if isinstance(part, LatentAttention)]
        return choose_kernel(
            self.config.compute.attention,
            hardware,
            dtype,
            seq_len=self.seq_len,
            head_dims={each.head_dim for each in decoder.attentions} | {each.head_dim for each in latent},
            soft_capped=any(attention.soft_cap for attention in decoder.attentions),
            biased=bool(decoder.relative_position_heads),
            has_sinks=any(attention.sinks for attention in decoder.attentions),
        )

    def _layer_costs(self, model_shards: int) -> list[tuple[Costs, Costs]]:
        """Of each layer's mixer and feed-forward. The planner asks again for each of many layouts."""
        if model_shards not in self._costs_by_shards:
            decoder = self.model.config
            sizes = decoder.hidden_size, self.seq_len, model_shards
            costs = {spec: (spec.mixer.costs(*sizes), spec.feed_forward.costs(*sizes)) for spec in set(decoder.layers)}
            self._costs_by_shards[model_shards] = [costs[spec] for spec in decoder.layers]
        return self._costs_by_shards[model_shards]

    def _flops(self) -> float:
        """Two operations a weight for each of: the forward pass, the input's gradient, and its own if trained."""
        lora = self.config.lora
        separate = Decoder.blueprint(self.model.config, adapted=lora.targets or (), rank=lora.rank)
        assert isinstance(separate.blocks, tuple)

        def products(weights: Any) -> int:
            return self.seq_len * sum(
                spec.size * (6 if not lora.rank or is_adapter(name) else 4)
                for name, spec in named(weights).items()
                if spec.is_matrix
            )

        flops = float(products([separate.head.weight]))
        for block, costs in zip(separate.blocks, self._layer_costs(1), strict=True):
            for weights, cost in zip((block.attention, block.mlp), costs, strict=True):
                flops += cost.active_share * products(weights) + 6 * cost.multiply_adds
        return flops

    def summed_values(self, remat: Remat) -> int:
        decoder = self.model.config
        sums = 2  # The embedding's and the head's.
        for spec in decoder.layers:
            branches = 1 if spec.arrangement.startswith("parallel") else 2
            sums += 2 * branches + (branches - 1 if remat == "full" else 0)  # A layer's last sum is not needed again.
        return self.tokens_per_example * decoder.hidden_size * sums

    def exchanged_values(self, mesh: MeshShape, remat: Remat) -> dict[str, int]:
        decoder = self.model.config
        tokens = self.tokens_per_example // mesh.context
        traded = sum(mixer.traded for mixer, _ in self._layer_costs(mesh.model))
        gathered = len(decoder.routers) * decoder.hidden_size * (mesh.expert - 1)
        return {
            "expert": tokens * gathered * (6 if remat != "none" else 5),  # The backward pass gathers the tokens again.
            "context": tokens * traded * (3 if remat == "full" else 2) * (mesh.context - 1) // mesh.context,
        }

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        """What every layer keeps, one layer's backward pass, a chunk of logits, and the head's table and gradient."""
        decoder = self.model.config
        tokens = num_examples * self.tokens_per_example // mesh.context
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
        beyond = (tokens * working + TUNING[platform].copies_of_experts * self._gathered_experts(mesh)) * itemsize
        vocab = per_shard(decoder.padded_vocab_size, mesh.model)
        logits = min(tokens * vocab, TUNING[platform].logits_per_chunk(decoder.padded_vocab_size * decoder.hidden_size))
        table = vocab * decoder.hidden_size

        if TUNING[platform].overlaps_buffers:  # The factors are fitted to the TPU's compiler.
            padding = sum(cost.tpu_padding for cost in saved)
            return tokens * (kept + padding + largest) * itemsize + 5 * logits + 3 * table + beyond
        gathered_table = table if mesh.fsdp * mesh.expert * mesh.context > 1 else 0
        return (tokens * (kept + 3 * largest) + gathered_table) * itemsize + 8 * logits + 4 * table + beyond

    def _gathered_experts(self, mesh: MeshShape) -> int:
        """The weights of one layer's experts that a device computes with."""
        return self._in_a_layer_of_experts // (mesh.expert * mesh.model)

    @functools.cached_property
    def _in_a_layer_of_experts(self) -> int:
        in_experts = sum(spec.size for spec in self._unquantised.values() if spec.by_expert)
        return in_experts // max(1, len(self.model.config.routers))
