import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright.kernels.quantised import quantise, restored, times_in_integers
from meshwright.nn.linear import quantise_by_output
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs
from tests.support.references import TOKENS, require


@given(st.integers(0, 999))
def test_an_int8_base_is_rounded_to_the_nearest_step_of_each_output(seed):
    matrix = np.random.default_rng(seed).standard_normal((40, 24), np.float32)
    matrix[:, 0] = 0
    steps, scale = jax.device_get(quantise_by_output(matrix))
    assert (np.abs(steps * scale - matrix) <= 0.5001 * scale).all()
    assert np.abs(steps).max(0).tolist() == [0, *[127] * 23]


@pytest.mark.parametrize(("bits", "kind"), [(8, "Q8_0"), (4, "Q4_0")])
def test_groups_keep_the_large_weights_better_than_llama_cpps(bits, kind):
    gguf = require("gguf")
    matrix = np.random.default_rng(0).standard_t(5, (64, 256)).astype(np.float32)
    matrix[0], matrix[1], matrix[2] = 0, -1, 1e-30
    ours = np.asarray(restored(*quantise(matrix, bits), bits))
    kind = gguf.GGMLQuantizationType[kind]
    theirs = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    errors = [np.square(matrix * (each - matrix)).sum() for each in (ours, theirs)]
    assert errors[0] < errors[1]
    np.testing.assert_allclose(ours[:3], matrix[:3], atol=4e-3)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("outlier", [0, 1000])
def test_outliers_do_not_drown_a_plain_integer_product(bits, outlier):
    random = np.random.default_rng(0)
    matrix, row = random.standard_normal((24, 40), np.float32), random.standard_normal((1, 40), np.float32)
    row[0, 0] = outlier
    weights = np.asarray(restored(*quantise(matrix, bits), bits))[:, :40]
    error = np.abs(np.asarray(times_in_integers(row, *quantise(matrix, bits), bits)) - row @ weights.T)
    assert (error <= np.abs(row).max() * np.abs(weights).sum(1) / 60_000).all()


def test_an_int4_base_is_rounded_as_stored_runs_expect():
    matrix = np.sin(np.arange(80, dtype=np.float32) ** 2).reshape(2, 40) ** 3
    steps, scales = jax.device_get(quantise(matrix, 4))
    assert [row.tobytes().hex() for row in steps] == [
        "400d00a9e67fefa609006c600b0fc907a00028f6000000000000000000000000",
        "0c7973f93a0e0401120270a91e079f6dc0803889000000000000000000000000",
    ]
    assert scales.tobytes().hex() == "103efdbd093ef7bd"


@pytest.mark.parametrize(("quantize", "worst", "share"), [("INT8", 0.05, 0.37), ("int4", 0.6, 0.3)])
def test_quantised_weights_are_close_and_smaller_on_a_mesh_too(llama, quantize, worst, share):
    alone, spread = (
        meshwright.load(llama, quantize=quantize, mesh=mesh).logprobs(TOKENS[:16]) for mesh in (None, "fsdp=4,model=2")
    )
    assert 1e-4 < np.abs(alone - uncached_logprobs(llama, TOKENS[:16])).max() < worst
    np.testing.assert_allclose(alone, spread, atol=1e-3)
    assert deployed(llama, quantize=quantize).placement.weight_bytes < share * deployed(llama).placement.weight_bytes


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("scan", [pytest.param(False, marks=pytest.mark.slow), True])
def test_lora_trains_on_a_quantised_base_and_the_export_is_the_model_that_was_trained(llama, tmp_path, scan, quantize):
    held_out = tmp_path / "held-out.txt"
    held_out.write_text(tiny.prose(8, seed=1))
    options = {"data.validation_path": str(held_out), "compute.scan": scan, "samples.max_tokens": 2 * scan}
    result = tiny.finetune(llama, held_out, tmp_path / "run", options, lora=4, quantize=quantize, lr=1e-2, seq_len=64)
    assert result.validation_loss < result.validation_loss_before - 0.05
    tokens = [*meshwright.load(llama).encode(held_out.read_text()), tiny.EOS]

    def loss(folder):
        return -uncached_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]].mean()

    assert abs(loss(llama) - result.validation_loss_before) > 1e-4
    assert loss(meshwright.export(tmp_path / "run", tmp_path / "hf")) == pytest.approx(result.validation_loss, abs=1e-5)
