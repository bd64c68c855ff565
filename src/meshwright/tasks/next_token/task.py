"""Next-token prediction on packed sequences."""

from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from meshwright.config.language import LanguageConfig
from meshwright.config.load import revised
from meshwright.config.post_training import PATTERN
from meshwright.config.run import LoraConfig
from meshwright.data.text.packing import unpack
from meshwright.engine.live import Workload
from meshwright.io.terminal import abbreviated
from meshwright.io.user_functions import short_name
from meshwright.kernels.attention import choose_kernel
from meshwright.kernels.compiling import is_ours
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.decoder.model import Decoder
from meshwright.models.decoder.weight_sources import blueprint_for, trained_tables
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
from meshwright.tasks.next_token.choices import planned_decoder, refuse_settings, with_model_choices
from meshwright.tasks.next_token.costs import DecoderCosts
from meshwright.tasks.next_token.custom_loss import CustomLoss, TokenScores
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
    method = "sft"
    unused_settings: ClassVar[tuple[str, ...]] = ("preference.", "grpo.", "distill.")  # The starts of their keys.
    custom_loss: CustomLoss | None = None
    workload: Workload | None = None  # What it generates between steps.

    def __init__(self, model: DecoderModel, config: LanguageConfig, row_width: int | None = None) -> None:
        """A row of a batch has `data.seq_len` tokens, unless it is given a `row_width`."""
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
        self.seq_len = self.tokens_per_example = row_width or config.data.seq_len
        self.title = config.model.path or model.name
        self.z_loss = ZLoss(config.z_loss)
        self.blueprint = blueprint_for(model.config, config)
        weights = named(self.blueprint)
        tables = trained_tables(weights, config)
        is_base = {name: adapts and not is_adapter(name) and name not in tables for name in weights}
        self.frozen = {name: spec for name, spec in weights.items() if is_base[name]}
        self.trained = {name: spec for name, spec in weights.items() if name not in self.frozen and spec.trained}
        buffers = {name: spec for name, spec in weights.items() if name not in self.frozen and not spec.trained}
        self.num_experts = model.config.num_experts
        self.balance = Balance(model.config, config.experts, buffers) if self.num_experts else None
        self.own_buffers: Weights = self.balance.buffers if self.balance else {}  # The run's, and not the model's.
        self.buffers = {**buffers, **self.own_buffers}
        self._costs = DecoderCosts(model.config, config.lora, self.seq_len)
        self.flops_per_example = self._costs.flops()

    @classmethod
    def abstract(cls, config: LanguageConfig, loader: ModelLoader) -> Self:
        model = planned_decoder(config, loader)
        config = with_model_choices(config, model.config, scan=True)
        sizes = {
            "batch_size": config.batch_size or DEFAULT_BATCH_SIZE,
            "data.seq_len": config.data.seq_len or min(DEFAULT_SEQ_LEN, model.config.max_positions),
        }
        return cls.build(model, revised(config, sizes), loader)

    @classmethod
    def build(cls, model: DecoderModel, config: LanguageConfig, loader: ModelLoader) -> Self:
        """With any other model that the config names."""
        return cls(model, config)

    @classmethod
    def with_implied_settings(cls, config: LanguageConfig, loader: ModelLoader) -> LanguageConfig:
        refuse_settings(config, cls.method, *cls.unused_settings)
        return config

    @classmethod
    def prepare(cls, config: LanguageConfig, loader: ModelLoader, run: RunFolder | None, scan: bool) -> RunSetup:
        from meshwright.tasks.next_token.setup import prepare

        return prepare(cls, config, loader, run, scan)

    def facts(self, name: str | None) -> dict[str, str]:
        """What to tell people about the method, and the model that they call `name`."""
        return {
            "Model": f"{name or 'from scratch'}: {self.model.name}, {self.describe_weights()}",
            **({"Experts": self.balance.describe()} if self.balance else {}),
            **({"Loss": f"{self.custom_loss.name}; validation uses the cross-entropy"} if self.custom_loss else {}),
        }

    def origin(self) -> dict[str, str]:
        """A reward's file may move, and may be corrected."""
        rewards = [each if each.startswith(PATTERN) else short_name(each) for each in self.config.reward.functions]
        return super().origin() | ({"reward": ", ".join(rewards)} if rewards else {})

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
        own = {name: spec for name, spec in weights.items() if name in self.own_buffers}
        others = {name: spec for name, spec in weights.items() if name not in own}
        return initialise(own, mesh, 0) | super().load(others, mesh, dtype)

    @property
    def identity(self) -> Any:
        if self.custom_loss or not is_ours(self, *self.model.config.sublayers):
            return None
        settings = self.config.model_dump_json(include={"dropout", "experts", "lora", "preference", "grpo", "distill"})
        return self.method, jax.tree.structure(self.blueprint), self.z_loss, settings

    def blank(self, num_examples: int) -> HostBatch:
        return unpack(np.zeros((num_examples, self.seq_len + 1), np.uint32))

    def loss(
        self, weights: Arrays, batch: Arrays, scale: jax.Array, key: jax.Array | None, execution: Execution
    ) -> Arrays:
        model, key_of_layers = self.policy(weights, key)
        hidden, auxiliary = model(
            batch["tokens"],
            execution,
            positions=batch["positions"],
            segments=batch["segments"],
            present=jax.lax.cummax(batch["mask"], axis=1, reverse=True) > 0,  # Only padding follows the last target.
            dropout=self.config.dropout,
            key=key_of_layers,
        )
        shares = batch["mask"] * scale
        terms = self.objective(weights, model.head, hidden, batch, shares, key is not None, execution)
        if key is None:
            return terms

        added = self.balance.terms(auxiliary, weights, shares.sum(1)) if self.balance else {}
        added |= {name: (values.astype(jnp.float32) * shares).sum() for name, values in auxiliary.items()}
        terms["loss"] += sum(value for name, value in added.items() if name.endswith("_loss"))
        return terms | added

    def policy(self, weights: Arrays, key: jax.Array | None) -> tuple[Decoder, jax.Array | None]:
        """The model that is trained, and the key for its layers' dropout."""
        model = fill(self.blueprint, weights)
        if key is None or not self.config.lora.dropout:
            return model, key
        key, of_adapters = jax.random.split(key)
        return model.with_adapter_dropout(self.config.lora.dropout, of_adapters), key

    def objective(
        self,
        weights: Arrays,
        head: Head,
        hidden: jax.Array,
        batch: Arrays,
        shares: jax.Array,
        training: bool,
        execution: Execution,
    ) -> Arrays:
        """The terms that come from the last hidden states. Each target counts for its share."""
        targets = batch["targets"]
        if training and self.custom_loss:
            logprobs = head.log_probabilities(hidden, targets, execution)
            return self.custom_loss(TokenScores(logprobs, targets, batch["positions"], batch["mask"]), shares)
        return self.head_terms(head, hidden, targets, shares, self.z_loss if training else ZLoss(), execution)

    def after_step(self, buffers: Arrays, terms: Arrays, num_steps: jax.Array) -> tuple[Arrays, Arrays]:
        if self.balance:
            buffers, terms = self.balance.after_step(buffers, terms, num_steps)
        return super().after_step(buffers, terms, num_steps)

    def head_terms(
        self, head: Head, hidden: jax.Array, targets: jax.Array, shares: jax.Array, z_loss: ZLoss, execution: Execution
    ) -> Arrays:
        total, z_part = head.loss(hidden, targets, shares, z_loss, execution)
        return {"loss": total, "z_loss": z_part} if z_loss.weight else {"loss": total}

    @property
    def decoders(self) -> list[DecoderConfig]:
        """All that its step runs."""
        return [self.model.config]

    def attention_kernel(self, hardware: Hardware, dtype: str) -> AttentionKernel:
        attentions = [each for decoder in self.decoders for each in decoder.attentions]
        latent = [part for decoder in self.decoders for part in decoder.sublayers if isinstance(part, LatentAttention)]
        return choose_kernel(
            self.config.compute.attention,
            hardware,
            dtype,
            seq_len=self.seq_len,
            head_dims={each.head_dim for each in attentions} | {each.head_dim for each in latent},
            soft_capped=any(attention.soft_cap for attention in attentions),
            biased=any(decoder.relative_position_heads for decoder in self.decoders),
            has_sinks=any(attention.sinks for attention in attentions),
        )

    def summed_values(self, remat: Remat) -> int:
        return self._costs.summed_values(self.tokens_per_example, remat)

    def exchanged_values(self, mesh: MeshShape, remat: Remat) -> dict[str, int]:
        return self._costs.exchanged_values(self.tokens_per_example // mesh.context, mesh, remat)

    def activation_bytes(self, num_examples: int, mesh: MeshShape, remat: Remat, dtype: str, platform: str) -> int:
        tokens = num_examples * self.tokens_per_example // mesh.context
        return self._costs.activation_bytes(tokens, mesh, remat, dtype, platform)

    def generating_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        return self.workload.bytes_per_device(self.blueprint, mesh, dtype, platform) if self.workload else 0

    def copied_bytes(self, mesh: MeshShape, dtype: str, platform: str) -> int:
        return self._costs.copied_bytes(mesh, dtype, platform)
