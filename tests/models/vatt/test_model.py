"""VATT's arithmetic: its towers, its colours and its losses."""

import colorsys
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshwright.config.contrastive import ClipFormat
from meshwright.config.load import load_config
from meshwright.models.media.retrieval import ranks, summary
from meshwright.models.vatt.config import VattConfig
from meshwright.models.vatt.model import Tower, Vatt
from meshwright.nn.colour import jitter
from meshwright.nn.losses import nce
from meshwright.nn.weights import fill, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from meshwright.training.planner import Planner
from tests.support import clips
from tests.support.references import require
from tests.support.setups import abstract_task
from tests.support.steps import cpus

FORM = ClipFormat(frames=4, frame_rate=8, image_size=16, sample_rate=4000, words=4)
ONE = Execution(build_mesh(MeshShape(), jax.devices()[:1]), attention="plain")


def random_model(**changes):
    blueprint, random = (
        Vatt.blueprint(VattConfig(**clips.SMALL | changes, vocab_size=8), FORM),
        np.random.default_rng(0),
    )
    arrays = {
        name: random.normal(spec.mean, 0.2, spec.shape).astype(np.float32) for name, spec in named(blueprint).items()
    }
    return fill(blueprint, jax.device_put(arrays))


@pytest.mark.parametrize(("size", "published"), [("small", 20.9), ("base", 87.9), ("medium", 155.0), ("large", 306.1)])
def test_parameter_counts_are_the_papers(size, published, record_property):
    tower = Tower.blueprint("video", VattConfig(video=size, audio=size, text=size), ClipFormat())
    millions = sum(spec.size for spec in named(tower).values()) / 1e6
    record_property("millions", millions)
    assert millions == pytest.approx(published, rel=0.03)


def test_the_video_tower_with_dropped_tokens_is_torchs():
    torch, model = require("torch"), random_model()
    frames, kept = (
        np.random.default_rng(1).normal(size=(2, 4, 16, 16, 3)).astype(np.float32),
        np.array([[0, 3, 6], [1, 2, 7]]),
    )
    w = {name: torch.tensor(np.array(each)) for name, each in named(model.towers["video"]).items()}
    functional = torch.nn.functional
    kernel = w["tokeniser.weight"].reshape(2, 8, 8, 3, -1).permute(4, 3, 0, 1, 2)
    x = functional.conv3d(torch.tensor(frames).permute(0, 4, 1, 2, 3), kernel, w["tokeniser.bias"], (2, 8, 8))
    places = w["positions.0"][:, None, None] + w["positions.1"][:, None] + w["positions.2"]
    x = x.permute(0, 2, 3, 4, 1) + functional.layer_norm(
        places, (16,), w["position_norm.weight"], w["position_norm.bias"], 1e-6
    )
    x = torch.cat([w["leading"].expand(2, 1, -1), x.flatten(1, 3)[[[0], [1]], kept.tolist()]], 1)
    names = {
        "self_attn.out_proj": "out",
        "linear1": "up",
        "linear2": "down",
        "norm1": "attention_norm",
        "norm2": "mlp_norm",
    }
    for index in range(2):
        own = {name.split(".", 3)[3]: each.t() for name, each in w.items() if f"blocks.{index}." in name}
        layer = torch.nn.TransformerEncoderLayer(
            16, 2, 32, 0, lambda x: functional.gelu(x, approximate="tanh"), 1e-6, True, True
        )
        state = {
            f"{theirs}.{part}": own[f"{ours}.{part}"] for theirs, ours in names.items() for part in ("weight", "bias")
        }
        state["self_attn.in_proj_weight"] = torch.cat([own[f"{each}.weight"] for each in ("query", "key", "value")])
        state["self_attn.in_proj_bias"] = torch.cat([own["query.bias"], torch.randn(16), own["value.bias"]])
        layer.load_state_dict(state)
        x = layer(x)
    expected = functional.layer_norm(x[:, :1], (16,), w["backbone.norm.weight"], w["backbone.norm.bias"], 1e-6)
    found = jax.jit(lambda model: model.encode("video", frames, ONE, kept))(model)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


@pytest.mark.parametrize("shared", [False, True])
def test_text_depends_on_the_order_of_words_and_not_on_padding(shared):
    model, words = random_model(shared=shared), np.array([[2, 3, 0, 0], [3, 2, 0, 0]])
    other = fill(model, named(model) | {"towers.text.words": model.towers["text"].words.at[0].add(5)})
    found, again = map(jax.jit(lambda model: model.encode("text", words, ONE)), (model, other))
    assert np.abs(found[0] - found[1]).max() > 1e-3
    np.testing.assert_allclose(found, again, atol=1e-6)
    assert sum(name.endswith("blocks.0.up.weight") for name in named(model)) == (1 if shared else 3)


def test_dropping_half_the_tokens_halves_the_work_at_base_size():
    def work(dropped):
        return abstract_task(load_config("vatt-base", {"data.path": "d", "model.drop_tokens": dropped}))

    assert work(0.5).kept == {"video": 784, "audio": 600}
    assert 2 < work(0).flops_per_example / work(0.5).flops_per_example < 2.4


def test_colours_change_as_in_hsv():
    random = np.random.default_rng(0)
    pixels, changes = random.random((6, 2, 5, 3), np.float32), random.uniform(-0.4, 0.4, (6, 4)).astype(np.float32)
    pixels[0, 0, 0] = 0.5
    for clip, (brightness, saturation, turn, contrast), found in zip(
        pixels, changes, jax.jit(jitter)(pixels, changes), strict=True
    ):
        hsv = np.apply_along_axis(lambda rgb: colorsys.rgb_to_hsv(*rgb), 2, np.clip(clip + brightness, 0, 1))
        hsv[..., 0], hsv[..., 1] = (hsv[..., 0] + turn) % 1, np.minimum(hsv[..., 1] * (1 + saturation), 1)
        rgb = np.apply_along_axis(lambda each: colorsys.hsv_to_rgb(*each), 2, hsv)
        mean = rgb.mean(1, keepdims=True)
        np.testing.assert_allclose(found, np.clip(mean + (rgb - mean) * (1 + contrast), 0, 1), atol=1e-5)


def released_nce(videos, candidates, has_video, has_candidate, symmetric):
    """The released code's `asymmetric_nce` and `symmetric_nce`, over the global count of valid clips."""

    def e(x, y):
        return np.exp(x @ y / np.linalg.norm(x) / np.linalg.norm(y) / 0.07)

    real, terms = np.flatnonzero(has_video), []
    for i in real:
        if len(own := candidates[i][has_candidate[i]]):
            positive = sum(e(videos[i], each) for each in own)
            row = sum(e(videos[i], each) for j in real for each in candidates[j][has_candidate[j]])
            column = sum(e(videos[j], each) for j in real for each in own)
            terms.append(
                -np.log(positive / row) - np.log(positive / column) if symmetric else -np.log(positive / (row + column))
            )
    return np.mean(terms) if terms else 0.0


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("each", [1, 3])
def test_the_loss_and_its_gradient_are_the_released_codes_on_any_devices(symmetric, each, record_property):
    random = np.random.default_rng(each)
    inputs, has_video = [random.normal(size=(8, 5)), random.normal(size=(8, each, 5))], np.arange(8) < 7
    has_candidate = (random.random((8, each)) < 0.7) & (np.arange(8) != 2)[:, None] & has_video[:, None]
    expected = [np.zeros_like(x) for x in inputs]
    for x, gradient in zip(inputs, expected, strict=True):
        for index in np.ndindex(x.shape):
            for sign in (1, -1):
                x[index] += sign * 1e-6
                gradient[index] += sign * released_nce(*inputs, has_video, has_candidate, symmetric) / 2e-6
                x[index] -= sign * 1e-6
    run = jax.jit(jax.value_and_grad(lambda *given: nce(*given, 0.07, symmetric), (0, 1)))
    for devices in (1, 2, 8):
        rows = jax.NamedSharding(build_mesh(MeshShape(data=devices), jax.devices()[:devices]), jax.P("data"))
        loss, gradients = run(*jax.device_put((*inputs, has_video, has_candidate), rows))
        errors = [abs(float(loss) - released_nce(*inputs, has_video, has_candidate, symmetric))]
        errors += [np.abs(np.asarray(found) - wanted).max() for found, wanted in zip(gradients, expected, strict=True)]
        record_property("error", float(max(errors)))
        assert max(errors) < 1e-5
    loss, gradients = run(0 * inputs[0], inputs[1], has_video, has_candidate & False)
    assert (loss, all(jnp.all(each == 0) for each in gradients)) == (0, True)


def test_ranks_count_ties_against_the_query():
    gallery = np.array([[1, 0], [0, 1], [0, 1], [-1, 0]], np.float32)
    found = ranks(np.array([[1, 0.1], [0, 1], [1, 0.1]], np.float32), gallery, np.array([0, 1, 3]))
    assert found.tolist() == [1, 2, 4]
    assert summary(found) == {"recall_at_1": 1 / 3, "recall_at_5": 1, "recall_at_10": 1, "median_rank": 2, "queries": 3}


@pytest.mark.parametrize(
    ("preset", "platform"),
    [
        ("vatt-medium", "cuda"),
        pytest.param("vatt-shared", "tpu", marks=pytest.mark.slow),
        pytest.param("vatt-medium", "tpu", marks=pytest.mark.slow),
    ],
)
def test_the_papers_settings_lower_for_accelerators(preset, platform):
    settings = {
        "data.path": "d",
        "mesh": "data=2,fsdp=2,model=2",
        "compute.dtype": "bfloat16",
        "compute.micro_batch_size": 64,
    }
    task = abstract_task(load_config(preset, settings))
    hardware = dataclasses.replace(cpus(8, 2**36), platform="gpu" if platform == "cuda" else platform)
    planner = Planner(task, hardware)
    text = planner.program(planner.surest()).lower(platform).as_text()
    assert "2048x2048x5xf32" in text  # Every video meets every narration, through 32 micro-batches.
    assert "x785x" in text and "x1569x" not in text
