"""Compiles with the real TPU compiler. Nothing here runs on a TPU."""

import importlib.util
import json
import math
import re

import jax
import pytest

from meshwright.config.load import load_config
from meshwright.engine.placement import Placement
from meshwright.engine.shapes import Shapes
from meshwright.parallel.mesh import all_shapes, build_mesh
from tests.support import tiny
from tests.support.steps import planner
from tests.support.tpu import absent_tpu, compile_step

pytestmark = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason='needs libtpu: pip install ".[tpu]"')

WIDTH, SEQ_LEN, BATCH_SIZE = 2048, 384, 8
GPTJ = {"model_type": "gptj", "n_embd": WIDTH, "n_head": 8, "n_layer": 2, "rotary_dim": 64, "vocab_size": 1000}
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def collectives(target, architecture, settings):
    """Each collective of the compiled step, with the shapes that it produces."""
    plan = planner(architecture, BATCH_SIZE, SEQ_LEN, {"compute.scan": True} | settings, absent_tpu(target))
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # The splash kernel relies on both.
        text = plan.compile().executable.as_text()
    assert ("tpu_custom_call" in text) == (plan.attention == "splash")
    return [
        (kind, tuple(map(int, filter(None, shape.split(",")))))
        for results, kind in _COLLECTIVE.findall(text)
        for shape in re.findall(r"\w+\[([\d,]*)\]", results)
    ]


def moves_activations(shape):
    """No size of a weight has the sequence length's factor of three."""
    return math.prod(shape) % 3 == 0


def test_any_mesh_can_be_laid_on_a_cube_of_chips():
    devices = absent_tpu("v5p-128").devices
    assert all(set(build_mesh(shape, devices).devices.flat) == set(devices) for shape in all_shapes(64))


def test_data_parallelism_only_sums_gradients():
    found = collectives("v5e-8", GPTJ, {"mesh": "data=8"})
    assert {kind for kind, _ in found} == {"all-reduce"}
    assert not [each for each in found if moves_activations(each[1])]


def test_fsdp_gathers_weights_and_sums_gradients():
    found = collectives("v3-8", GPTJ, {"mesh": "fsdp=8"})
    assert "all-gather" in {kind for kind, _ in found} <= {"all-gather", "all-reduce", "reduce-scatter"}
    assert not [each for each in found if moves_activations(each[1])]


def test_tensor_parallelism_only_sums_activations():
    found = collectives("v4-8", GPTJ, {"mesh": "model=4"})
    assert {kind for kind, _ in found} == {"all-reduce"}
    assert all(moves_activations(shape) or math.prod(shape) <= 2 * WIDTH for _, shape in found), found


def test_a_mixed_mesh_with_windows_and_accumulation_never_reshuffles():
    gemma = tiny.LLAMA | {"model_type": "gemma2", "hidden_size": 512, "intermediate_size": 1024, "sliding_window": 100}
    gemma |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 1000}
    found = collectives("v5e-8", gemma, {"mesh": "data=2,fsdp=2,model=2", "compute.micro_batch_size": 4})
    assert {"all-gather", "all-reduce"} <= {kind for kind, _ in found} <= {"all-gather", "all-reduce", "reduce-scatter"}
    assert not [each for each in found if each[0] == "all-gather" and moves_activations(each[1])]


@pytest.mark.parametrize("target", ["v3-8", "v5e-8"])
def test_gptj_6b_prefills_and_decodes_within_memory_and_moves_no_cache(target):
    config = tiny.decoder_config(load_config("gptj-6b", {"data.path": "unread"}).model.architecture)
    placement = Placement.choose(config, absent_tpu(target), None, None, None)
    cache_tokens = placement.default_cache_tokens(64)
    shapes, cache_bytes = Shapes("tpu", 64, 2048, cache_tokens // 16), placement.cache_bytes(64, cache_tokens)
    assert (placement.execution.mesh.shape["model"], cache_tokens) == (8, 64 * 2048)
    for size in (64, 1024):
        programs = compile_step(placement.blueprint, placement.execution, shapes, size)
        compiled = [programs.whole_step] if size == 64 else [programs.stages[0][1], programs.embed, programs.read]
        stage = compiled[0].memory_analysis()
        assert stage.alias_size_in_bytes == (cache_bytes if size == 64 else cache_bytes * 4 // 28)
        assert stage.temp_size_in_bytes < stage.alias_size_in_bytes / 2
        work = max(each.memory_analysis().temp_size_in_bytes for each in compiled)
        assert placement.weight_bytes + cache_bytes + work < placement.hardware.bytes_per_device
    assert {kind for _, kind in _COLLECTIVE.findall(compiled[0].as_text())} == {"all-reduce"}


@pytest.mark.parametrize(("line", "fits"), [("llama-1b --on v5e-4 batch_size=8", True), ("gptj-6b --on v2-8", False)])
def test_plans_estimate_is_near_the_compilers_figure(command, line, fits):
    line += " model.architecture.vocab_size=49152 --json"
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        quick, real = (json.loads(command(f"plan {line} {flag}")[1]) for flag in ("", "--compile"))
    assert (quick["fits"], real["fits"], real["method"]) == (fits, fits, "compiler")
    assert quick["bytes_per_device"] == pytest.approx(real["bytes_per_device"], rel=0.15)


@pytest.mark.slow
def test_coatnet_0_compiles_for_a_v3_8(command):
    found = json.loads(command("plan coatnet-0 --on v3-8 --batch-size 256 --compile --json")[1])
    assert (found["fits"], found["method"], found["image_size"]) == (True, "compiler", 224)


@pytest.mark.slow
def test_vatts_medium_base_small_compiles_for_a_v3_256(command):
    found = json.loads(command("plan vatt-medium --on v3-256 --compile --json")[1])
    assert (found["fits"], found["method"], found["batch_size"]) == (True, "compiler", 2048)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["imagen-64 --on v4-512", "imagen-256 --on v4-256", "imagen-1024 --on v4-256"])
def test_imagens_three_models_compile_for_the_papers_slices(command, line):
    found = json.loads(command(f"plan {line} --compile --json")[1])
    assert (found["fits"], found["method"], found["batch_size"]) == (True, "compiler", 2048)
