"""Compiling for TPUs that this machine lacks."""

from meshwright.engine.programs import Programs, compile_size
from meshwright.nn.weights import abstract, fill, named
from meshwright.parallel.topology import find_target


def absent_tpu(name):
    return find_target(name).for_compiler()


def compile_step(blueprint, execution, shapes, size):
    """The programs of a step, compiled without weights, and so also for devices that this machine lacks."""
    model = fill(blueprint, abstract(named(blueprint), execution.mesh, execution.dtype))
    return compile_size(Programs(model.config, execution, model.config.vocab_size), model, shapes, size)
