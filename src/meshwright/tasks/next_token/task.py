"""Next-token prediction on packed sequences."""

from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.config.run import LoraConfig
from meshwright.data.text.packing import unpack
from meshwright.io.terminal import abbreviated
from meshwright.kernels.attention import choose_kernel
from meshwright.kernels.compiling import is_ours
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.weight_sources import blueprint_for
from meshwright.models.loader import ModelLoader
from meshwright.nn.head import Head, ZLoss
from meshwright.nn.latent import LatentAttention
from meshwright.nn.linear import is_adapter
from meshwright.nn.weights import Arrays, Weights, fill, initialise, named
from meshwright.parallel.devices import Hardware
from meshwright.parallel.feed import HostBatch
from meshwright.parallel.mesh import MeshShape
from meshwright.parallel.sharding import AttentionKernel, Execution, Remat
from meshwright.store.run_folder import RunFolder
from meshwright.tasks.next_token.balance import Balance
from meshwright.tasks.next_token.choices import with_model_choices
from meshwright.tasks.next_token.costs import DecoderCosts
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
                "lower --seq-len": config.data.seq_len > 64,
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
        self._costs = DecoderCosts(model.config, config.lora, self.seq_len)
        self.flops_per_example = self._costs.flops()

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
        unadapted = DecoderCosts(self.model.config, LoraConfig(), self.seq_len)
        active = f" ({abbreviated(unadapted.num_active_parameters)} active)" if self.num_experts else ""
        return f"{abbreviated(total)} parameters{active}, {method}{base}"

    @property
    def num_parameters(self) -> int:
        return self._costs.num_parameters

    @property
    def num_active_parameters(self) -> int:
        return self._costs.num_active_parameters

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

    def summed_values(self, remat: Remat) -> int:
        return self._costs.summed_values(self.tokens_per_example, remat)

    def exchanged_values(self, mesh: MeshShape, remat: Remat) -> dict[str, int]:
        return self._costs.exchanged_values(self.tokens_per_example // mesh.context, mesh, remat)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        tokens = num_examples * self.tokens_per_example // mesh.context
        return self._costs.activation_bytes(tokens, mesh, remat, dtype, platform)

    def copied_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        return self._costs.copied_bytes(mesh, dtype, platform)
