"""The `expert` and `context` axes: the same step as on one device, what is sent, and what is held."""

import re

import jax
import numpy as np
import pytest

from meshwright.data.text.packing import STARTS, unpack
from meshwright.parallel.devices import Hardware
from meshwright.parallel.mesh import parse_mesh
from tests.support import tiny
from tests.support.references import architecture
from tests.support.steps import cpus, planner, rows_with_targets

GATHERS = {"all-gather", "all-reduce", "reduce-scatter"}


def compiled_for(model, batch_size, seq_len, mesh, **settings):
    settings = {"mesh": mesh, "compute.remat": "none", "compute.micro_batch_size": batch_size, **settings}
    return planner(model, batch_size, seq_len, settings, cpus(8 if mesh else 1)).compile()


def two_steps(compiled):
    """Their metrics, and the state after them."""
    program = compiled.program
    rows = rows_with_targets([96, 7, 50, 96, 80, 96, 33, 90], 96)
    rows[:, [30, 49]] |= STARTS
    weights = program.task.load({**program.task.trained, **program.task.buffers}, program.execution.mesh, np.float32)
    for name, values in tiny.random_weights(program.task.blueprint).items():
        weights[name] = jax.device_put(values, weights[name].sharding)
    state = program.first_state(weights, 0)
    batch = program.place(lambda positions: unpack(rows[positions]), range(8), program.num_micro_batches)
    rate = jax.device_put(np.float32(1e-5), program.execution.sharding())
    state, first = compiled.executable(state, {}, batch, rate)
    state, second = compiled.executable(state, {}, batch, rate)
    return [{key: float(value) for key, value in each.items()} for each in (first, second)], jax.device_get(state)


def collectives(compiled):
    """Each kind, with the shapes of its results."""
    found = {}
    pattern = r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
    for result, kind in re.findall(pattern, compiled.executable.as_text()):
        found.setdefault(kind, set()).update(re.findall(r"f32\[([\d,]*)\]", result))
    return found


@pytest.mark.parametrize(
    ("name", "mesh", "expected"),
    [
        ("olmoe", "expert=4,fsdp=2", GATHERS),
        ("llama3", "context=4,data=2", GATHERS | {"all-to-all"}),
        ("qwen3-next", "context=4,data=2", GATHERS | {"all-to-all", "collective-permute"}),
        ("gpt-oss", "expert=2,context=2,model=2", None),
    ],
)
def test_a_mesh_follows_one_device_and_sends_only_what_it_must(name, mesh, expected, record_property):
    model = architecture(name)
    settings = {"experts.loss_weight": 0.1} if name != "llama3" else {}
    alone, split = (compiled_for(model, 8, 96, each, **settings) for each in (None, mesh))
    (metrics, state), (split_metrics, split_state) = two_steps(alone), two_steps(split)
    for ours, theirs in zip(split_metrics, metrics, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    moments = {key: each for key, each in state["optimizer"].items() if key.startswith("mu.")}
    floor = 1e-2 * max(map(np.linalg.norm, moments.values()))
    error = max(
        np.linalg.norm(split_state["optimizer"][key] - each) / max(np.linalg.norm(each), floor)
        for key, each in moments.items()
    )
    record_property("largest_error", float(error))
    assert error < 1e-4

    sent = collectives(split)
    assert expected is None or expected - GATHERS <= sent.keys() <= expected
    gathered = [[int(size) for size in shape.split(",")] for shape in sent["all-gather"]]
    if "context" in mesh:
        assert [shape for shape in gathered if shape[1:2] == [96] and len(shape) > 2] == []  # No whole sequences,
    else:
        assert [shape for shape in gathered if shape[0] == 8 and len(shape) == 3] == []  # nor all the experts.


def test_context_divides_a_devices_activations(record_property):
    model = tiny.LLAMA | {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2}
    model |= {"num_hidden_layers": 4, "intermediate_size": 256, "max_position_embeddings": 8192}

    def working_bytes(mesh):
        settings = {"mesh": mesh, "compute.remat": "none"}
        compiled = planner(model, 1, 8192, settings, cpus(4 if mesh else 1)).compile()
        return compiled.executable.memory_analysis().temp_size_in_bytes

    share = working_bytes("context=4") / working_bytes(None)
    record_property("share", share)
    assert share < 1 / 3


@pytest.mark.parametrize("mesh", ["expert=4,fsdp=2", "context=4,data=2"])
@pytest.mark.parametrize(
    ("name", "platform", "kind"), [("qwen3-next", "cuda", "NVIDIA A100"), ("gpt-oss", "tpu", "TPU v5p")]
)
def test_both_lower_for_accelerators(name, platform, kind, mesh):
    hardware = Hardware(tuple(jax.devices("cpu")), platform.replace("cuda", "gpu"), kind, 2**34)
    settings = {"mesh": mesh, "compute.scan": True, "compute.dtype": "bfloat16"}
    plan = planner(architecture(name, max_position_embeddings=512), 8, 512, settings, hardware)
    attention = "splash" if platform == "tpu" else "blockwise"  # cuDNN must be present to be traced.
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        text = plan.program(plan.candidates[0], attention).lower(platform).as_text()
    assert ("ragged_dot" in text, "tpu_custom_call" in text) == (platform == "tpu",) * 2
    assert ("all_to_all" if parse_mesh(mesh, 8).context > 1 else "reduce_scatter") in text
