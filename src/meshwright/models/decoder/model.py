"""One decoder for every language model: an embedding, the layers that its config lists, and a head.

The model is written on whole arrays and calls no collective. Its blocks are either separate and unrolled, or stacked
along a leading axis and scanned.
"""

import dataclasses
import functools
import math
import operator
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from meshwright.kernels.relative import NUM_BUCKETS
from meshwright.models.decoder.block import Block, block_calls, joined
from meshwright.models.decoder.config import DecoderConfig, LayerGroup, LayerSpec
from meshwright.nn.head import Head
from meshwright.nn.layer_inputs import LayerInputs
from meshwright.nn.linear import Linear, is_linear
from meshwright.nn.matrix import Matrix
from meshwright.nn.norm import Norm
from meshwright.nn.sublayers import Auxiliary, Hidden, Segments
from meshwright.nn.weights import fill, module, named, stack, static, unstack, weight
from meshwright.parallel.sharding import Axis, Execution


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
    layer_inputs: LayerInputs | None = None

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
            return part.with_adapter(rank, alpha) if getattr(path[-1], "key", None) in adapted else part

        stream = config.stream
        by_spec = {
            spec: jax.tree.map_with_path(adapt, Block.blueprint(spec, stream), is_leaf=is_linear)
            for spec in dict.fromkeys(config.layers)
        }
        separate = tuple(by_spec[spec] for spec in config.layers)
        blocks, stacks = _stacked(separate) if scan else (separate, ())

        vocab = Axis("vocab", config.padded_vocab_size)
        table = functools.partial(weight, std=config.init_std, table=True)
        positions = table(Axis("positions", config.max_positions), stream.embed)
        buckets = table(Axis("buckets", NUM_BUCKETS), Axis("heads", config.relative_position_heads))
        own_input = config.layers[0].own_input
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
            layer_inputs=LayerInputs.blueprint(own_input, vocab, stream) if own_input else None,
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
            is_leaf=is_linear,
        )
        inputs = self.layer_inputs
        if inputs:
            inputs = LayerInputs(table(inputs.embedding), inputs.projection.as_matrix(bits and 8), inputs.norm)
        return dataclasses.replace(
            self,
            embedding=table(self.embedding),
            blocks=blocks,
            head_weight=table(self.head_weight),
            layer_inputs=inputs,
        )

    def with_adapter_dropout(self, rate: float, key: PRNGKeyArray) -> Self:
        """For one step of training. Experts' adapters have none, as in PEFT."""

        def with_noise(name: str, part: Any) -> Any:
            if not isinstance(part, Linear) or part.lora_a is None or part.experts:
                return part
            keys = jax.random.split(jax.random.fold_in(key, zlib.crc32(name.encode())), part.lora_a.shape[:-2])
            return dataclasses.replace(part, dropout=rate, dropout_key=jax.random.key_data(keys))

        parts = named(self, is_linear)
        return fill(self, {name: with_noise(name, part) for name, part in parts.items()}, is_linear)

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
        x = table[execution.constrain(tokens, "batch", "seq")].astype(execution.dtype)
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
        segments: Segments | None = None,
        present: Bool[Array, "batch seq"] | None = None,
        dropout: float = 0.0,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Hidden, Auxiliary]:
        """The hidden states that `head` reads. By default each sequence is one text from its start."""
        config = self.config
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1])[None], tokens.shape)
        if segments is None:
            segments = jnp.zeros_like(tokens)
        positions = execution.constrain(positions, "batch", "seq")
        calls = block_calls(config.layers, positions, segments, self.relative_embedding, execution, dropout, present)
        keys = jax.random.split(key, config.num_layers) if dropout and key is not None else None

        x = self.embed(tokens, positions, execution)
        by_layer = keys, self.layer_inputs(tokens, x, execution) if self.layer_inputs else None
        lent: dict[int | None, Any] = {None: None}  # The keys and values that layers lend to later ones.
        terms = []
        if isinstance(self.blocks, tuple):
            for layer, (spec, block) in enumerate(zip(config.layers, self.blocks, strict=True)):
                x, lent[layer], layer_terms = calls[spec](block, x, lent[spec.keys_from], *_at(by_layer, layer))
                terms.append(layer_terms)
        else:
            for group in config.groups:
                x, lent[group.layers.start], group_terms = self._scan(x, group, calls, by_layer, lent)
                terms.append(group_terms)
        return self.head_input(x), joined(terms)

    def head_input(self, x: Hidden) -> Hidden:
        scale = self.config.head_input_scale
        return self.final_norm(x) if scale == 1 else self.final_norm(x) * scale

    def _scan(
        self,
        x: Hidden,
        group: LayerGroup,
        calls: Mapping[LayerSpec, Callable[..., Any]],
        by_layer: tuple,
        lent: Mapping[int | None, Any],
    ) -> tuple[Hidden, Any, Auxiliary]:
        """Scans over the repeats of the group's pattern, and unrolls the pattern, so that each spec is a constant.

        A layer that lends its keys and values has a spec of its own, and so is a whole group.
        """
        pattern = group.layers[: group.period]
        repeats = len(group.layers) // group.period
        sharing = [own for held in self.stacks if (own := [layer for layer in pattern if layer in held])]

        def by_repeat(layers: list[int]) -> Block:
            # One slice for all these layers, as a strided one for each would be a copy.
            stack, first = self.stack_of(layers[0])
            shape = (repeats, len(layers)) if len(layers) > 1 else (repeats,)
            return jax.tree.map(lambda w: w[first : first + math.prod(shape)].reshape(*shape, *w.shape[1:]), stack)

        def one_repeat(x: jax.Array, inputs: tuple[list[Block], tuple]) -> tuple[jax.Array, tuple[Any, Auxiliary]]:
            stacks, own = inputs
            blocks: dict[int, Block] = {}
            for layers, shared in zip(sharing, stacks, strict=True):
                blocks.update(zip(layers, unstack(shared) if len(layers) > 1 else [shared], strict=True))
            terms = []
            for index, layer in enumerate(pattern):
                spec = self.config.layers[layer]
                x, cache, layer_terms = calls[spec](blocks[layer], x, lent[spec.keys_from], *_at(own, index))
                terms.append(layer_terms)
            return x, (cache if len(group.layers) == 1 else None, joined(terms))

        own = _at(by_layer, slice(group.layers.start, group.layers.stop))
        own = jax.tree.map(lambda each: each.reshape(repeats, group.period, *each.shape[1:]), own)
        outputs: Any
        x, outputs = jax.lax.scan(one_repeat, x, ([by_repeat(layers) for layers in sharing], own))
        cache, terms = outputs
        terms = {
            name: each.reshape(-1, *each.shape[2:]) if each.ndim == 4 else each.sum(0) for name, each in terms.items()
        }
        return x, _at(cache, 0), terms


def _at(arrays: Any, index: int | slice) -> Any:
    return jax.tree.map(operator.itemgetter(index), arrays)


def _stacked(blocks: Sequence[Block]) -> tuple[Block | dict[str, Block], tuple[tuple[int, ...], ...]]:
    """Stacks the layers whose weights are alike. Several stacks are named after their first layers."""
    alike: dict[int, list[int]] = {}
    for layer, block in enumerate(blocks):
        alike.setdefault(blocks.index(block), []).append(layer)
    layers = tuple(map(tuple, alike.values()))
    stacks = {f"from_{each[0]}": stack(blocks[each[0]], each) for each in layers}
    return stacks if len(stacks) > 1 else stacks["from_0"], layers
