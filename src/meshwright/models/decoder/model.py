"""One decoder for every language model: an embedding, the layers that its config lists, and a head.

The model is written on whole arrays and calls no collective. Its blocks are either separate and unrolled, or stacked
along a leading axis and scanned.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from meshwright.kernels.attention import with_kernel_outputs
from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.ordering import computed_once, finish_gradients_first
from meshwright.kernels.relative import NUM_BUCKETS, by_distance
from meshwright.models.decoder.config import DecoderConfig, LayerGroup, LayerSpec
from meshwright.nn.head import Head
from meshwright.nn.linear import Linear, is_adapter
from meshwright.nn.matrix import Matrix
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Auxiliary, Hidden, Positions, ResidualStream
from meshwright.nn.weights import fill, module, named, stack, static, unstack, weight
from meshwright.parallel.sharding import Axis, Execution

# What the forward pass keeps for the backward. Norms and activations are quicker to redo than to store.
_KEPT = {"none": ("attention", "adapter", "mlp"), "mlp": ("attention", "adapter"), "full": ()}


@module
class Block:
    """The weights of one layer. `attention` and `mlp` are those of its mixer and its feed-forward."""

    attention_norm: Norm | None
    attention: dict[str, Any]
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: dict[str, Any]
    mlp_output_norm: Norm | None

    @classmethod
    def blueprint(cls, spec: LayerSpec, stream: ResidualStream) -> Self:
        norm = stream.norm(stream.embed)
        input_norm = None if spec.arrangement == "output_norms" else norm
        output_norm = norm if spec.arrangement in ("sandwich", "output_norms") else None
        return cls(
            attention_norm=input_norm,
            attention=spec.mixer.blueprint(stream),
            attention_output_norm=output_norm,
            mlp_norm=None if spec.arrangement == "parallel_shared_norm" else input_norm,
            mlp=spec.feed_forward.blueprint(stream),
            mlp_output_norm=output_norm,
        )

    def __call__(
        self,
        x: Hidden,
        cache: Any,
        key: PRNGKeyArray | None,
        *,
        spec: LayerSpec,
        positions: Positions,
        dropout: float,
        execution: Execution,
    ) -> tuple[Hidden, Any, Auxiliary]:
        def finish(branch: jax.Array, norm: Norm | None, index: int) -> jax.Array:
            branch = norm(branch) if norm else branch
            if spec.branch_scale != 1:
                branch *= spec.branch_scale
            if key is None:
                return branch
            kept = jax.random.bernoulli(jax.random.fold_in(key, index), 1 - dropout, branch.shape)
            return jnp.where(kept, branch / (1 - dropout), 0)

        normed = self.attention_norm(x) if self.attention_norm else x
        mixed, cache, mixer_terms = spec.mixer(self.attention, normed, positions, cache, execution)
        after_mixer = x + finish(mixed, self.attention_output_norm, 0)
        if self.mlp_norm:
            normed = self.mlp_norm(x if spec.arrangement == "parallel" else after_mixer)
        elif spec.arrangement == "output_norms":
            normed = after_mixer
        fed, terms = spec.feed_forward(self.mlp, normed, execution)
        x = after_mixer + finish(fed, self.mlp_output_norm, 1)
        return execution.constrain(x, "batch", "seq", "embed"), cache, _summed([mixer_terms, terms])


def block_calls(
    specs: Iterable[LayerSpec],
    position_ids: Int[Array, "batch seq"],
    sequences: Int[Array, "batch seq"] | Paging,
    relative_embedding: Float[Array, "buckets heads"] | None,
    execution: Execution,
    dropout: float = 0.0,
) -> dict[LayerSpec, Callable[..., Any]]:
    """For each spec, `call(block, x, cache, key)` with rematerialisation. All layers of a spec share one trace."""
    specs = dict.fromkeys(specs)
    rotaries = dict.fromkeys(spec.mixer.rotary for spec in specs if spec.mixer.rotary)
    angles = {rotary: computed_once(rotary.angles, position_ids, execution.platform) for rotary in rotaries}
    bias = None if relative_embedding is None else by_distance(relative_embedding)
    positions = Positions(position_ids, sequences, angles, bias)
    policy = with_kernel_outputs(jax.checkpoint_policies.save_only_these_names(*_KEPT[execution.remat]), execution)

    def call(spec: LayerSpec, block: Block, x: jax.Array, cache: Any, key: PRNGKeyArray | None) -> Any:
        if execution.mesh.size == 1:
            weights = named(block)
            adapters = {name: array for name, array in weights.items() if is_adapter(name)}
            x, trained = finish_gradients_first(x, adapters or weights, execution.platform)
            block = fill(block, weights | trained)
        layer = functools.partial(Block.__call__, spec=spec, positions=positions, dropout=dropout, execution=execution)
        return jax.checkpoint(layer, policy=policy)(block, x, cache, key)

    return {spec: jax.jit(functools.partial(call, spec)) for spec in specs}


@module
class Decoder:
    embedding: Float[Array, "vocab embed"]
    embedding_bias: Float[Array, " embed"] | None
    position_embedding: Float[Array, "positions embed"] | None
    relative_embedding: Float[Array, "buckets heads"] | None
    # A block for each layer; or one stack of them all; or, if their weights differ, a stack for each sort.
    blocks: tuple[Block, ...] | Block | dict[str, Block]
    final_norm: Norm
    head_weight: Float[Array, "vocab embed"] | None
    head_bias: Float[Array, " vocab"] | None
    config: DecoderConfig = static()
    stacks: tuple[tuple[int, ...], ...] = static(default=())  # The layers that each stack holds.

    @classmethod
    def blueprint(
        cls,
        config: DecoderConfig,
        *,
        scan: bool = False,
        adapted: Collection[str] = (),
        rank: int = 0,
        alpha: float = 0,
        quantize: str | None = None,
    ) -> Self:
        """`adapted` names the linear layers (`query`, `down`, ...) that get a LoRA adapter."""

        def adapt(path: Any, part: Any) -> Any:
            if not isinstance(part, Linear):
                return part
            part = part.as_base(quantize)
            return part.with_adapter(rank, alpha) if path[-1].key in adapted else part

        stream = config.stream
        by_spec = {
            spec: jax.tree.map_with_path(adapt, Block.blueprint(spec, stream), is_leaf=lambda x: isinstance(x, Linear))
            for spec in dict.fromkeys(config.layers)
        }
        separate = tuple(by_spec[spec] for spec in config.layers)
        blocks, stacks = _stacked(separate) if scan else (separate, ())

        vocab = Axis("vocab", config.padded_vocab_size)
        table = functools.partial(weight, std=config.init_std, table=True)
        positions = table(Axis("positions", config.max_positions), stream.embed)
        buckets = table(Axis("buckets", NUM_BUCKETS), Axis("heads", config.relative_position_heads))
        return cls(
            embedding=table(vocab, stream.embed),
            embedding_bias=weight(stream.embed) if config.embedding_bias else None,
            position_embedding=positions if config.learned_positions else None,
            relative_embedding=buckets if config.relative_position_heads else None,
            blocks=blocks,
            final_norm=stream.norm(stream.embed),
            head_weight=None if config.tied_head else table(vocab, stream.embed),
            head_bias=weight(vocab) if config.head_bias else None,
            config=config,
            stacks=stacks,
        )

    @property
    def head(self) -> Head:
        table = self.embedding if self.head_weight is None else self.head_weight
        return Head(table, self.head_bias, self.config.vocab_size, self.config.logit_soft_cap)

    def for_generating(self, bits: int | None) -> Self:
        """This blueprint with each matrix as a `Matrix`. The head needs 8 bits even where the layers have 4."""

        def table(spec: Any) -> Any:
            return spec and Matrix.blueprint(*spec.axes, bits=bits and 8)  # type: ignore[misc]

        blocks = jax.tree.map(
            lambda part: part.as_matrix(bits) if isinstance(part, Linear) else part,
            self.blocks,
            is_leaf=lambda part: isinstance(part, Linear),
        )
        return dataclasses.replace(
            self, embedding=table(self.embedding), blocks=blocks, head_weight=table(self.head_weight)
        )

    def unstacked(self) -> Self:
        """With a block for each layer."""
        if isinstance(self.blocks, tuple):
            return self
        stacks = map(self.stack_of, range(self.config.num_layers))
        blocks = tuple(jax.tree.map(operator.itemgetter(index), stack) for stack, index in stacks)
        return dataclasses.replace(self, blocks=blocks, stacks=())

    def stack_of(self, layer: int) -> tuple[Block, int]:
        """Of a scanned model, the stack that holds a layer, and the layer's index in it."""
        layers = next(layers for layers in self.stacks if layer in layers)
        assert not isinstance(self.blocks, tuple)
        return self.blocks if isinstance(self.blocks, Block) else self.blocks[f"from_{layers[0]}"], layers.index(layer)

    def embed(
        self, tokens: Int[Array, "batch seq"], positions: Int[Array, "batch seq"], execution: Execution
    ) -> Hidden:
        table = self.embedding
        if not isinstance(table, Matrix):
            table = execution.constrain(table, "vocab", "gathered")
        x = table[tokens].astype(execution.dtype)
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
    ) -> tuple[Hidden, Auxiliary]:
        """The hidden states that `head` reads. By default each sequence is one text from its start."""
        config = self.config
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1])[None], tokens.shape)
        if segments is None:
            segments = jnp.zeros_like(tokens)
        calls = block_calls(config.layers, positions, segments, self.relative_embedding, execution, dropout)
        keys = jax.random.split(key, config.num_layers) if dropout and key is not None else None

        x = self.embed(tokens, positions, execution)
        terms = []
        if isinstance(self.blocks, tuple):
            for layer, (spec, block) in enumerate(zip(config.layers, self.blocks, strict=True)):
                x, _, layer_terms = calls[spec](block, x, None, None if keys is None else keys[layer])
                terms.append(layer_terms)
        else:
            for group in config.groups:
                x, group_terms = self._scan(x, group, calls, keys)
                terms.append(group_terms)
        return self.head_input(x), _summed(terms)

    def head_input(self, x: Hidden) -> Hidden:
        scale = self.config.head_input_scale
        return self.final_norm(x) if scale == 1 else self.final_norm(x) * scale

    def _scan(
        self, x: Hidden, group: LayerGroup, calls: Mapping[LayerSpec, Callable[..., Any]], keys: jax.Array | None
    ) -> tuple[Hidden, Auxiliary]:
        """Scans over the repeats of the group's pattern, and unrolls the pattern, so that each spec is a constant."""
        pattern = group.layers[: group.period]
        repeats = len(group.layers) // group.period
        sharing = [own for held in self.stacks if (own := [layer for layer in pattern if layer in held])]

        def by_repeat(layers: list[int]) -> Block:
            # One slice for all these layers, as a strided one for each would be a copy.
            stack, first = self.stack_of(layers[0])
            shape = (repeats, len(layers)) if len(layers) > 1 else (repeats,)
            return jax.tree.map(lambda w: w[first : first + math.prod(shape)].reshape(*shape, *w.shape[1:]), stack)

        def one_repeat(x: jax.Array, inputs: tuple[list[Block], jax.Array | None]) -> tuple[jax.Array, Auxiliary]:
            stacks, own_keys = inputs
            blocks: dict[int, Block] = {}
            for layers, shared in zip(sharing, stacks, strict=True):
                blocks.update(zip(layers, unstack(shared) if len(layers) > 1 else [shared], strict=True))
            terms = []
            for index, layer in enumerate(pattern):
                key = None if own_keys is None else own_keys[index]
                x, _, layer_terms = calls[self.config.layers[layer]](blocks[layer], x, None, key)
                terms.append(layer_terms)
            return x, _summed(terms)

        if keys is not None:
            keys = keys[group.layers.start : group.layers.stop].reshape(repeats, group.period)
        x, terms = jax.lax.scan(one_repeat, x, ([by_repeat(layers) for layers in sharing], keys))
        return x, {name: values.sum(0) for name, values in terms.items()}


def _stacked(blocks: Sequence[Block]) -> tuple[Block | dict[str, Block], tuple[tuple[int, ...], ...]]:
    """Stacks the layers whose weights are alike. Several stacks are named after their first layers."""
    alike: dict[int, list[int]] = {}
    for layer, block in enumerate(blocks):
        alike.setdefault(blocks.index(block), []).append(layer)
    layers = tuple(map(tuple, alike.values()))
    stacks = {f"from_{each[0]}": stack(blocks[each[0]], each) for each in layers}
    return stacks if len(stacks) > 1 else stacks["from_0"], layers


def _summed(terms: Sequence[Auxiliary]) -> Auxiliary:
    total: Auxiliary = {}
    for each in terms:
        for name, values in each.items():
            total[name] = total[name] + values if name in total else values
    return total
