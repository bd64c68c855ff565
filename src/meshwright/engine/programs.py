"""The compiled programs of a step.

A step that only decodes is short, so it is one program, from the tokens to the choice of the next. A step with a long
prompt runs in parts: the embedding, stages of layers, and the reading. A model's stages are alike, so one compiled
stage serves many, and compiling takes a fraction of the time.

A grammar's mask depends on the token before, which the host learns only once the step is under way. So where a mask or
a bias *steers* any reply, a small program of its own makes the choice, from the step's logits.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from meshwright.engine.request import MAX_BIASES
from meshwright.engine.sampling import Settings, Steering, choose
from meshwright.engine.shapes import MAX_BATCH, Shapes
from meshwright.kernels.attention.paged import Paging
from meshwright.kernels.compiling import compile_program, is_ours
from meshwright.kernels.tuning import TUNING
from meshwright.models.decoder.block import Block, block_calls
from meshwright.models.decoder.config import DecoderConfig, LayerSpec
from meshwright.models.decoder.model import Decoder
from meshwright.nn.adapter_bank import choosing
from meshwright.nn.sublayers import Hidden, keeps
from meshwright.nn.weights import abstract, bytes_per_device, fill, named
from meshwright.parallel.sharding import Execution

_STAGE_LAYERS = 4


def stages(config: DecoderConfig) -> list[range]:
    found = []
    for layers, period in config.groups:
        length = _stage_length(len(layers), period)
        found += [layers[start : start + length] for start in range(0, len(layers), length)]
    return found


def _stage_length(num_layers: int, period: int) -> int:
    """Whole patterns of layers; where it can be had, of a length that leaves no short stage to compile."""
    lengths = range(period, max(period, 2 * _STAGE_LAYERS) + 1, period)
    return min(reversed(lengths), key=lambda each: abs(each - _STAGE_LAYERS) + (2 if num_layers % each else 0))


def cache_bytes(config: DecoderConfig, shapes: Shapes, execution: Execution) -> int:
    """On each device."""
    counts = Counter(layer.mixer for layer in config.layers)
    caches = (
        (named(mixer.cache(shapes.cache_size(keeps(mixer)), execution)), count) for mixer, count in counts.items()
    )
    return sum(count * bytes_per_device(cache, execution.mesh.shape, execution.dtype) for cache, count in caches)


def abstract_caches(specs: Sequence[LayerSpec], shapes: Shapes | None, execution: Execution) -> list[Any]:
    """Without `shapes`, only their shardings mean anything."""
    blueprints = [spec.mixer.cache(shapes.cache_size(keeps(spec.mixer)) if shapes else 1, execution) for spec in specs]
    return fill(blueprints, abstract(named(blueprints), execution.mesh, execution.dtype))


def without_blocks(model: Decoder) -> Decoder:
    """Each array that a program is passed costs time at every call, even if it is not read."""
    return dataclasses.replace(model, blocks=(), stacks=())


class Feed(NamedTuple):
    """A token of `-1 - row` stands for the one that the step before chose in that row, which is still on the device."""

    tokens: Int[Array, " tokens"]
    paging: Paging
    earlier: Int[Array, " max_batch"]

    @property
    def ids(self) -> Int[Array, "1 tokens"]:
        return jnp.where(self.tokens < 0, self.earlier[(-1 - self.tokens).clip(0)], self.tokens)[None]


class Reading(NamedTuple):
    """Where a step's next tokens are chosen, and how."""

    places: Int[Array, " rows"]
    settings: Float[Array, "settings rows"]
    history: Int[Array, "rows context"]


class Choice(NamedTuple):
    table: Float[Array, "rows fields"]  # The fields of a `Chosen` side by side, to reach the host in one transfer.
    ids: Int[Array, " max_batch"]  # For the next step's `earlier`.


class Read(NamedTuple):
    choice: Choice
    logits: Float[Array, "rows vocab"]
    states: Hidden  # What the head reads, for all of the step's tokens.


def _choice(
    num_spelled: int, execution: Execution, logits: jax.Array, reading: Reading, steering: Steering | None = None
) -> Choice:
    chosen = choose(logits, reading.settings, reading.history, num_spelled, steering)
    table = jnp.column_stack([each.astype(jnp.float32) for each in chosen])
    ids = jnp.pad(chosen.ids, (0, MAX_BATCH - len(logits)))
    return jax.lax.with_sharding_constraint(Choice(table, ids), execution.sharding())


@dataclass(frozen=True)
class Programs:
    """For one model on one mesh. Ids from `num_spelled` on have no text."""

    config: DecoderConfig
    execution: Execution
    num_spelled: int

    def embed(self, model: Decoder, feed: Feed) -> tuple[Hidden, Paging]:
        """Also gives back the paging, now on the devices."""
        x = model.embed(feed.ids, feed.paging.positions[None], self.execution)
        return jax.lax.with_sharding_constraint((x, feed.paging), self.execution.sharding())

    def stage(
        self,
        specs: Sequence[LayerSpec],
        caches: Sequence[Any],
        blocks: Sequence[Block],
        x: Hidden,
        paging: Paging,
        relative_embedding: jax.Array | None,
        own_inputs: jax.Array | None = None,
    ) -> tuple[list[Any], Hidden]:
        """Unless the model `is_chain`, these must be all its layers."""
        execution = self.execution
        updated = list(caches)
        with execution.precision():
            calls = block_calls(specs, paging.positions[None], paging, relative_embedding, execution)
            for layer, (spec, block) in enumerate(zip(specs, blocks, strict=True)):
                owner = layer if spec.keys_from is None else spec.keys_from
                own_input = None if own_inputs is None else own_inputs[layer]
                block = block if paging.adapters is None else choosing(block, paging.adapters)
                x, updated[owner], _ = calls[spec](block, x, updated[owner], None, own_input)
        shardings = jax.tree.map(lambda cache: cache.sharding, abstract_caches(specs, None, execution))
        return jax.lax.with_sharding_constraint((updated, x), (shardings, execution.sharding()))

    def read(self, model: Decoder, x: Hidden, reading: Reading) -> Read:
        with self.execution.precision():
            states = model.head_input(x)
            logits = model.head.logits(states[:, reading.places], self.execution)[0]
        logits, states = jax.lax.with_sharding_constraint((logits, states), self.execution.sharding())
        return Read(_choice(self.num_spelled, self.execution, logits, reading), logits, states)

    def whole_step(self, caches: Sequence[Any], model: Decoder, feed: Feed, reading: Reading) -> tuple[list[Any], Read]:
        updated, x = self.all_layers(caches, model, feed)
        return updated, self.read(model, x, reading)

    def all_layers(self, caches: Sequence[Any], model: Decoder, feed: Feed) -> tuple[list[Any], Hidden]:
        blocks = model.unstacked().blocks
        assert isinstance(blocks, tuple)
        x, paging = self.embed(model, feed)
        with self.execution.precision():
            own_inputs = model.layer_inputs(feed.ids, x, self.execution) if model.layer_inputs else None
        return self.stage(self.config.layers, caches, blocks, x, paging, model.relative_embedding, own_inputs)

    def bundled_step(
        self,
        structure: Any,
        shapes: Shapes,
        size: int,
        caches: Sequence[Any],
        weights: Sequence[jax.Array],
        words: Int[Array, " words"],
        earlier: jax.Array,
        history: jax.Array,
    ) -> tuple[list[Any], Read]:
        """`whole_step`, cheaper to call: the model as its leaves, and all that the host sends as one `bundle`."""
        _, feed, reading = step_arguments(self, shapes, size)
        sent, layout = jax.tree.flatten(_sent(feed, reading))
        parts = jnp.split(words, np.cumsum([each.size for each in sent[:-1]]))
        arrays = [part.view(each.dtype).reshape(each.shape) for part, each in zip(parts, sent, strict=True)]
        tokens, paging, places, settings = jax.tree.unflatten(layout, arrays)
        model = jax.tree.unflatten(structure, weights)
        return self.whole_step(caches, model, Feed(tokens, paging, earlier), Reading(places, settings, history))


def _sent(feed: Feed, reading: Reading) -> tuple:
    return feed.tokens, feed.paging, reading.places, reading.settings


def bundle(feed: Feed, reading: Reading) -> np.ndarray:
    return np.concatenate([each.ravel().view(np.int32) for each in jax.tree.leaves(_sent(feed, reading))])


@dataclass(frozen=True)
class CompiledSize:
    """The programs for steps of one size: either `whole_step`, or `read` after `all_layers` or its parts."""

    whole_step: Any = None
    all_layers: Any = None
    embed: Any = None
    stages: tuple[tuple[slice, Any], ...] = ()
    read: Any = None


def _stand_in(execution: Execution, *shape: int, dtype: Any = jnp.int32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=execution.sharding())


def step_arguments(programs: Programs, shapes: Shapes, size: int) -> tuple[list[Any], Feed, Reading]:
    """The shapes and shardings of the caches, and of a step's inputs."""
    stand_in = functools.partial(_stand_in, programs.execution)
    tokens, paging = jax.tree.map(lambda each: stand_in(*each.shape), shapes.lay_out([], size))
    num_rows = shapes.rows(size)
    settings = stand_in(len(Settings._fields), num_rows, dtype=jnp.float32)
    return (
        abstract_caches(programs.config.layers, shapes, programs.execution),
        Feed(tokens, paging, stand_in(MAX_BATCH)),
        Reading(stand_in(num_rows), settings, stand_in(num_rows, shapes.context)),
    )


def compile_steering(programs: Programs, shapes: Shapes, num_rows: int) -> Any:
    """Gives a `Choice` from a step's logits, its `Reading` and a `Steering`."""
    execution = programs.execution
    stand_in = functools.partial(_stand_in, execution, num_rows)
    width = programs.config.padded_vocab_size
    steering = Steering(
        stand_in(width // 32, dtype=jnp.uint32), stand_in(MAX_BIASES), stand_in(MAX_BIASES, dtype=jnp.float32)
    )
    return compile_program(
        functools.partial(_choice, programs.num_spelled, execution),
        (stand_in(width, dtype=jnp.float32), step_arguments(programs, shapes, num_rows)[2], steering),
        execution,
        identity=("steering", programs.num_spelled),
        options=TUNING[execution.platform].decoding_options,
    )


def compile_size(programs: Programs, model: Decoder, shapes: Shapes, size: int) -> CompiledSize:
    """`model` need only have the shapes and shardings of its weights. Caches are updated in place."""
    config = programs.config
    execution = programs.execution

    def build(name: str, *arguments: Any, fixed: tuple = ()) -> Any:
        return compile_program(
            functools.partial(getattr(programs, name), *fixed),
            arguments,
            execution,
            identity=(name, programs, fixed) if is_ours(*config.sublayers) else None,
            options=TUNING[execution.platform].decoding_options,
            donate_argnums=(0,) if name in ("stage", "all_layers", "bundled_step") else (),
        )

    caches, feed, reading = step_arguments(programs, shapes, size)
    if size == shapes.rows(size) or model.stacks:  # Stacks come only from a run that has no room to take them apart.
        weights, structure = jax.tree.flatten(model)
        words = _stand_in(execution, sum(each.size for each in jax.tree.leaves(_sent(feed, reading))))
        arguments = caches, weights, words, feed.earlier, reading.history
        return CompiledSize(whole_step=build("bundled_step", *arguments, fixed=(structure, shapes, size)))

    assert isinstance(model.blocks, tuple)
    ends = without_blocks(model)
    x = _stand_in(execution, 1, size, config.hidden_size, dtype=execution.dtype)
    read = build("read", ends, x, reading)
    if not config.is_chain:
        return CompiledSize(all_layers=build("all_layers", caches, model, feed), read=read)
    by_specs: dict[tuple[LayerSpec, ...], Any] = {}
    staged = []
    for layers in (slice(each.start, each.stop) for each in stages(config)):
        specs = config.layers[layers]
        if specs not in by_specs:
            inputs = caches[layers], model.blocks[layers], x, feed.paging, model.relative_embedding
            by_specs[specs] = build("stage", *inputs, fixed=(specs,))
        staged.append((layers, by_specs[specs]))
    return CompiledSize(embed=build("embed", ends, feed), stages=tuple(staged), read=read)
