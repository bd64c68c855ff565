import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshwright
from meshwright.nn.linear import quantize
from tests.support import tiny
from tests.support.engines import deployed, uncached_logprobs
from tests.support.references import TOKENS


@given(st.integers(0, 999), st.sampled_from([0, 1, 1000]))
def test_rounding_is_to_the_nearest_step_and_outliers_do_not_drown_a_product(seed, outlier):
    random = np.random.default_rng(seed)
    matrix, rows = random.standard_normal((40, 24), np.float32), random.standard_normal((3, 40), np.float32)
    matrix[:, 0], rows[0], rows[1, 0] = 0, 0, outlier
    steps, scale = jax.device_get(quantize(matrix))
    assert (np.abs(steps * scale - matrix) <= 0.5001 * scale).all()


def test_int8_is_close_and_smaller_on_a_mesh_too(llama):
    alone, spread = (
        meshwright.load(llama, quantize="INT8", mesh=mesh).logprobs(TOKENS[:16]) for mesh in (None, "fsdp=4,model=2")
    )
    assert 1e-4 < np.abs(alone - uncached_logprobs(llama, TOKENS[:16])).max() < 0.05
    np.testing.assert_allclose(alone, spread, atol=1e-3)
    saved = deployed(llama).placement.weight_bytes - deployed(llama, quantize="int8").placement.weight_bytes
    assert saved == 2 * (3 * (2 * 48 * 48 + 2 * 48 * 24 + 3 * 48 * 64) - 4 * (48 * 3 + 24 * 2 + 64 * 2))


@pytest.mark.parametrize("scan", [pytest.param(False, marks=pytest.mark.slow), True])
def test_lora_trains_on_an_int8_base_and_the_export_is_the_model_that_was_trained(llama, tmp_path, scan):
    held_out = tmp_path / "held-out.txt"
    held_out.write_text(tiny.prose(8, seed=1))
    options = {"data.validation_path": str(held_out), "compute.scan": scan, "samples.max_tokens": 2 * scan}
    result = tiny.finetune(llama, held_out, tmp_path / "run", options, lora=4, quantize="int8", lr=1e-2, seq_len=64)
    assert result.validation_loss < result.validation_loss_before - 0.05
    tokens = [*meshwright.load(llama).encode(held_out.read_text()), tiny.EOS]

    def loss(folder):
        return -uncached_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]].mean()

    assert abs(loss(llama) - result.validation_loss_before) > 1e-4
    assert loss(meshwright.export(tmp_path / "run", tmp_path / "hf")) == pytest.approx(result.validation_loss, abs=1e-5)
