"""One decoder for GPT-2, GPT-J, GPT-NeoX, Llama, Mistral, Qwen, Gemma and mesh-transformer-jax's variants.

The model is written on whole arrays and calls no collective. Its blocks are either separate and
unrolled, or stacked along a leading axis and scanned.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, PRNGKeyArray

from meshwright.kernels.attention import Pattern, attend, cudnn, paged
from meshwright.kernels.attention.paged import Cache, Paging
from meshwright.kernels.ordering import finish_gradients_first
from meshwright.kernels.relative import NUM_BUCKETS, DistanceBias, by_distance
from meshwright.models.decoder.config import DecoderConfig, LayerKind
from meshwright.nn.head import Head
from meshwright.nn.linear import Linear
from meshwright.nn.norm import Norm
from meshwright.nn.rotary import Angles, Rotary
from meshwright.nn.weights import module, stack, static, weight
from meshwright.parallel.sharding import Axis, Execution

Hidden = Float[Array, "batch seq embed"]

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
}
# What the forward pass keeps for the backward. Norms and activations are quicker to redo than to store.
_KEPT = {"none": ("attention", "adapter", "mlp"), "mlp": ("attention", "adapter"), "full": ()}


@dataclasses.dataclass(frozen=True)
class Context:
    """What every block of one call shares."""

    config: DecoderConfig
    execution: Execution
    texts: Int[Array, "batch seq"] | Paging  # Each token's segment of its row, or its place in the cache.
    angles: Mapping[Rotary, Angles]
    bias: DistanceBias | None
    dropout: float
    _calls: dict[LayerKind, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def at(
        cls,
        positions: Int[Array, "batch seq"],
        texts: Int[Array, "batch seq"] | Paging,
        relative_embedding: Float[Array, "buckets heads"] | None,
        config: DecoderConfig,
        execution: Execution,
        dropout: float = 0.0,
    ) -> Self:
        angles = {kind.rotary: kind.rotary.angles(positions) for kind in dict.fromkeys(config.layers) if kind.rotary}
        bias = None if relative_embedding is None else by_distance(relative_embedding)
        return cls(config, execution, texts, angles, bias, dropout)

    def block_call(self, kind: LayerKind) -> Callable[..., Any]:
        """`Block.__call__` with rematerialisation, traced once for all layers of a kind."""
        if kind not in self._calls:
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[self.execution.remat])
            if self.execution.attention == "cudnn" and self.execution.remat != "full":
                policy = jax.checkpoint_policies.save_from_both_policies(policy, cudnn.keep_forward_pass)
            recomputing = jax.checkpoint(functools.partial(Block.__call__, kind=kind, context=self), policy=policy)

            def call(block: Block, x: Hidden, cache: Cache | None, key: PRNGKeyArray | None) -> Any:
                if self.execution.platform == "cpu" and self.execution.mesh.size == 1:
                    x, block = finish_gradients_first(x, block)
                return recomputing(block, x, cache, key)

            self._calls[kind] = jax.jit(call)
        return self._calls[kind]


def _norm(features: Axis, config: DecoderConfig) -> Norm:
    return Norm.blueprint(features, config.norm, config.norm_epsilon, config.norm_bias, config.scalar_norm)


@module
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    query_norm: Norm | None
    key_norm: Norm | None

    @jax.named_scope("attention")
    def __call__(
        self, x: Hidden, kind: LayerKind, context: Context, cache: Cache | None
    ) -> tuple[Hidden, Cache | None]:
        config, execution = context.config, context.execution
        query, key, value = (
            layer(x, execution).reshape(*x.shape[:2], -1, config.head_dim)
            for layer in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            query, key = checkpoint_name((query, key), "attention")
            query, key = self.query_norm(query), self.key_norm(key)
        if kind.rotary:
            query, key = (kind.rotary(each, context.angles[kind.rotary]) for each in (query, key))
        query *= config.attention_scale
        pattern, bias = Pattern(kind.window, config.attention_soft_cap), context.bias
        if isinstance(context.texts, Paging):
            assert cache
            mixed, cache = paged.attend(query[0], key[0], value[0], cache, context.texts, pattern, execution, bias)
        else:
            mixed = attend(query, key, value, context.texts, pattern, execution, bias)
        return checkpoint_name(self.output(mixed.reshape(*x.shape[:2], -1), execution), "attention"), cache


@module
class Mlp:
    gate: Linear | None
    up: Linear
    down: Linear

    @jax.named_scope("mlp")
    def __call__(self, x: Hidden, context: Context) -> Hidden:
        activate, execution = _ACTIVATIONS[context.config.activation], context.execution
        up = checkpoint_name(self.up(x, execution), "mlp")
        inner = activate(checkpoint_name(self.gate(x, execution), "mlp")) * up if self.gate else activate(up)
        return checkpoint_name(self.down(inner, execution), "mlp")


@module
class Block:
    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp
    mlp_output_norm: Norm | None

    @classmethod
    def blueprint(cls, config: DecoderConfig) -> Self:
        embed, inner = Axis("embed", config.hidden_size), Axis("mlp", config.mlp_size)
        heads = Axis("heads", config.num_heads, config.head_dim)
        kv_heads = Axis("heads", config.num_kv_heads, config.head_dim)
        norm, head_norm = _norm(embed, config), _norm(Axis("dim", config.head_dim), config)
        reading = functools.partial(Linear.blueprint, embed, std=config.init_std)
        # Layers that write to the residual stream start smaller, so that depth leaves its size alone.
        writing = functools.partial(Linear.blueprint, std=config.init_std / (2 * config.num_layers) ** 0.5)
        return cls(
            attention_norm=norm,
            attention=Attention(
                query=reading(heads, bias=config.query_key_value_bias),
                key=reading(kv_heads, bias=config.query_key_value_bias),
                value=reading(kv_heads, bias=config.query_key_value_bias),
                output=writing(heads, embed, bias=config.attention_output_bias),
                query_norm=head_norm if config.query_key_norm else None,
                key_norm=head_norm if config.query_key_norm else None,
            ),
            attention_output_norm=norm if config.block == "sandwich" else None,
            mlp_norm=None if config.block == "parallel_shared_norm" else norm,
            mlp=Mlp(
                gate=reading(inner, bias=config.mlp_bias) if config.gated_mlp else None,
                up=reading(inner, bias=config.mlp_bias),
                down=writing(inner, embed, bias=config.mlp_bias),
            ),
            mlp_output_norm=norm if config.block == "sandwich" else None,
        )

    def __call__(
        self, x: Hidden, cache: Cache | None, key: PRNGKeyArray | None, *, kind: LayerKind, context: Context
    ) -> tuple[Hidden, Cache | None]:
        def finish(branch: Hidden, norm: Norm | None, index: int) -> Hidden:
            branch = norm(branch) if norm else branch
            if key is None:
                return branch
            kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - context.dropout, branch.shape)
            return jnp.where(kept, branch / (1 - context.dropout), 0)

        normed = self.attention_norm(x)
        attended, cache = self.attention(normed, kind, context, cache)
        after_attention = x + finish(attended, self.attention_output_norm, 0)
        if self.mlp_norm:
            normed = self.mlp_norm(x if context.config.block == "parallel" else after_attention)
        x = after_attention + finish(self.mlp(normed, context), self.mlp_output_norm, 1)
        return context.execution.constrain(x, "batch", "seq", "embed"), cache


@module
class Decoder:
    embedding: Float[Array, "vocab embed"]
    embedding_bias: Float[Array, " embed"] | None
    position_embedding: Float[Array, "positions embed"] | None
    relative_embedding: Float[Array, "buckets heads"] | None
    blocks: Block | tuple[Block, ...]
    final_norm: Norm
    head_weight: Float[Array, "vocab embed"] | None
    head_bias: Float[Array, " vocab"] | None
    config: DecoderConfig = static()

    @classmethod
    def blueprint(
        cls,
        config: DecoderConfig,
        *,
        scan: bool = False,
        adapted: Collection[str] = (),
        rank: int = 0,
        alpha: float = 0,
        int8: bool = False,
        transposed: bool = False,
    ) -> Self:
        """`adapted` names the linear layers (`query`, `down`, ...) that get a LoRA adapter."""

        def adapt(path: Any, part: Any) -> Any:
            if isinstance(part, Linear):
                part = part.held_as(int8=int8, transposed=transposed)
            return part.with_adapter(rank, alpha) if path[-1].name in adapted else part

        block = jax.tree.map_with_path(adapt, Block.blueprint(config), is_leaf=lambda x: isinstance(x, Linear))
        embed, vocab = Axis("embed", config.hidden_size), Axis("vocab", config.padded_vocab_size)
        table = weight(vocab, embed, std=config.init_std)
        positions = weight(Axis("positions", config.max_positions), embed, std=config.init_std)
        buckets = weight(Axis("positions", NUM_BUCKETS), Axis("heads", config.num_heads), std=config.init_std)
        return cls(
            embedding=table,
            embedding_bias=weight(embed) if config.embedding_bias else None,
            position_embedding=positions if config.learned_positions else None,
            relative_embedding=buckets if config.relative_positions else None,
            blocks=stack(block, config.num_layers) if scan else (block,) * config.num_layers,
            final_norm=_norm(embed, config),
            head_weight=None if config.tied_head else table,
            head_bias=weight(vocab) if config.head_bias else None,
            config=config,
        )

    @property
    def head(self) -> Head:
        table = self.embedding if self.head_weight is None else self.head_weight
        return Head(table, self.head_bias, self.config.vocab_size, self.config.logit_soft_cap)

    def embed(
        self, tokens: Int[Array, "batch seq"], positions: Int[Array, "batch seq"], execution: Execution
    ) -> Hidden:
        x = execution.constrain(self.embedding, "vocab", "gathered")[tokens].astype(execution.dtype)
        x = execution.constrain(x, "batch", "seq", "embed") * self.config.embedding_scale
        if self.embedding_bias is not None:
            x += self.embedding_bias.astype(x.dtype)[None, None]
        if self.position_embedding is not None:
            x += execution.constrain(self.position_embedding, "positions", "gathered")[positions].astype(x.dtype)
        return x

    def __call__(
        self,
        tokens: Int[Array, "batch seq"],
        execution: Execution,
        *,
        positions: Int[Array, "batch seq"] | None = None,
        segments: Int[Array, "batch seq"] | None = None,
        dropout: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> Hidden:
        """The hidden states that `head` reads. By default each row is one text from its start."""
        config = self.config
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        if segments is None:
            segments = jnp.zeros_like(tokens)
        context = Context.at(positions, segments, self.relative_embedding, config, execution, dropout)
        x = self.embed(tokens, positions, execution)
        keys = jax.random.split(key, config.num_layers) if dropout and key is not None else None
        if isinstance(self.blocks, Block):
            return self.final_norm(_scan(x, (self.blocks, keys), context))
        for index, (kind, block) in enumerate(zip(config.layers, self.blocks, strict=True)):
            x, _ = context.block_call(kind)(block, x, None, None if keys is None else keys[index])
        return self.final_norm(x)


def _unstack(stacked: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(stacked)
    return [jax.tree.unflatten(structure, arrays) for arrays in zip(*map(jnp.unstack, leaves), strict=True)]


def _scan(x: Hidden, stacked: Any, context: Context) -> Hidden:
    """Scans over whole periods of layer kinds and unrolls the rest, so that each window is a constant."""
    config = context.config

    def unrolled(x: Hidden, layers: Any) -> tuple[Hidden, None]:
        for kind, (block, key) in zip(config.layers, _unstack(layers), strict=False):
            x, _ = context.block_call(kind)(block, x, None, key)
        return x, None

    period = config.layer_period
    num_scanned = config.num_layers // period * period
    periods = jax.tree.map(lambda leaf: leaf[:num_scanned].reshape(-1, period, *leaf.shape[1:]), stacked)
    x, _ = jax.lax.scan(unrolled, x, periods)
    if num_scanned < config.num_layers:
        x, _ = unrolled(x, jax.tree.map(lambda leaf: leaf[num_scanned:], stacked))
    return x
