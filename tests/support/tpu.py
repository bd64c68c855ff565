"""Compiling for TPUs that this machine lacks."""

import jax
import jax.numpy as jnp

from meshwright.engine.programs import abstract_caches, embed, read_logits, stage_program, stages, without_blocks
from meshwright.engine.sampling import Settings, choose
from meshwright.nn.weights import abstract, fill, named
from meshwright.parallel.topology import find_target


def absent_tpu(name):
    return find_target(name).for_compiler()


def compile_step(blueprint, execution, shapes, size):
    """The programs of a step, compiled without weights, and so also for devices that this machine lacks."""
    model = fill(blueprint, abstract(named(blueprint), execution.mesh, execution.dtype))
    assert isinstance(model.blocks, tuple)
    config = model.config
    specs = config.layers[: stages(config)[0].stop]

    def stand_in(shape, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=execution.sharding())

    tokens, paging = jax.tree.map(lambda each: stand_in(each.shape, each.dtype), shapes.lay_out([], size))
    x = stand_in((1, size, config.hidden_size), execution.dtype)
    caches = abstract_caches(specs, shapes.num_pages, execution)
    num_rows = shapes.rows(size)
    logits = stand_in((num_rows, config.padded_vocab_size), jnp.float32)
    settings = stand_in((len(Settings._fields), num_rows), jnp.float32)
    stage = stage_program(execution.platform)
    lowered = [
        embed.lower(without_blocks(model), tokens, paging, execution),
        stage.lower(model.blocks[: len(specs)], caches, x, paging, model.relative_embedding, specs, execution),
        read_logits.lower(without_blocks(model), x, stand_in((num_rows,), jnp.int32), execution),
        choose.lower(logits, logits, settings, config.vocab_size, True),
    ]
    return [each.compile() for each in lowered]
