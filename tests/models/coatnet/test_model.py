"""The model, against the paper's table and against timm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import meshwright
from meshwright.config.classify import Preprocessing
from meshwright.config.load import load_config
from meshwright.data.images.stored_image import centred
from meshwright.kernels import convolution
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.media.family import normalised
from meshwright.nn.batch_norm import BatchNorm
from meshwright.nn.weights import fill, named
from meshwright.parallel.mesh import MeshShape, build_mesh
from meshwright.parallel.sharding import Execution
from meshwright.registry import LOADER
from meshwright.training.planner import Planner
from tests.support import images
from tests.support.references import require
from tests.support.setups import abstract_task
from tests.support.steps import cpus

# Dai et al. 2021: millions of parameters, and billions of multiply-adds by the image's side.
TABLE = {
    0: (25, {224: 4.2, 384: 13.4}),
    1: (42, {224: 8.4, 384: 27.4}),
    2: (75, {224: 15.7, 384: 49.8, 512: 96.7}),
    3: (168, {224: 34.7, 384: 107.4, 512: 203.1}),
    4: (275, {384: 189.5, 512: 360.9}),
    5: (688, {512: 812}),
}


def outlined(preset, settings):
    return abstract_task(load_config(preset, {"data.path": "unread"} | settings))


def one_cpu():
    return Execution(build_mesh(MeshShape(), jax.devices("cpu")[:1]))


@pytest.mark.parametrize("size", TABLE)
def test_sizes_are_the_papers(size, record_property):
    millions, billions = TABLE[size]
    for side, expected in billions.items():
        task = outlined(f"coatnet-{size}", {"data.image_size": side})
        found = (task.num_parameters / 1e6 / millions, task.blueprint.multiply_adds / 1e9 / expected)
        record_property(str(side), found)
        # Products alone fall further short of the paper's count as the image grows.
        assert found == pytest.approx((1, 1), abs=0.035 if (size, side) == (2, 512) else 0.03)


def test_the_count_of_products_is_what_the_model_runs():
    blueprint = outlined("coatnet-0", {}).blueprint
    model = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, jnp.float32), blueprint)
    lowered = jax.jit(lambda model, x: model(x, one_cpu())).lower(model, jnp.zeros((1, 224, 224, 3)))
    assert lowered.cost_analysis()["flops"] / 2 == pytest.approx(blueprint.multiply_adds, rel=0.03)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_coatnet_0_lowers_for_accelerators(platform):
    task = outlined("coatnet-0", {"batch_size": 64, "mesh": "fsdp=8", "compute.dtype": "bfloat16"})
    hardware = cpus(8, 2**34)
    planner = Planner(task, type(hardware)(hardware.devices, platform.replace("cuda", "gpu"), "", 2**34))
    text = planner.program(planner.surest()).lower(platform).as_text()
    assert "feature_group_count = 384" in text
    assert "64x112x112x64xbf16" in text


@pytest.mark.parametrize(
    "name",
    [
        "coatnet_0_rw_224",
        *(
            pytest.param(f"coatnet_{each}_224", marks=pytest.mark.slow)
            for each in ("0", "nano_rw", "pico_rw", "1_rw", "2_rw", "3_rw", "rmlp_nano_rw", "rmlp_1_rw2", "rmlp_2_rw")
        ),
    ],
)
def test_timms_logits_from_the_jpeg_onward(name, tmp_path, record_property):
    theirs, timm, torch = images.save_timm(name, tmp_path / "timm"), images.timm(), require("torch")
    images.noisy((120, 90, 150), 0, (37, 29)).resize((451, 333)).save(file := tmp_path / "photo.jpg")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    with torch.no_grad():
        expected = theirs(transform(Image.open(file).convert("RGB"))[None])[0].numpy()
    (found,) = meshwright.predict(tmp_path / "timm", file, top=10, cpu_devices=1)
    logits = np.log([found.top[str(each)] for each in range(10)])
    error = np.abs(logits - logits.mean() - (expected - expected.mean())).max()
    record_property("logits", float(error))
    assert error < 1e-3 < 0.1 < expected.std()


@pytest.mark.slow
def test_the_papers_variant_trains_as_timms_does_when_set_up_alike(tmp_path):
    torch, timm = require("torch"), images.timm()
    theirs = images.save_timm("coatnet_0_224", tmp_path / "timm")
    changes = {"conv_stride_mode": "1x1", "conv_pool_type": "max2", "transformer_pool_type": "max2"}
    paper = timm.create_model("coatnet_0_224", num_classes=10, **changes)
    paper.load_state_dict(theirs.state_dict())
    pixels = np.random.default_rng(0).normal(size=(2, 224, 224, 3)).astype(np.float32)
    expected = paper.train()(torch.tensor(pixels).permute(0, 3, 1, 2))
    expected.square().sum().backward()
    blueprint, execution = outlined("coatnet-0", {"model.num_classes": 10}).blueprint, one_cpu()
    model = fill(blueprint, LOADER.open(CoAtNetModel, tmp_path / "timm").load(named(blueprint), execution.mesh))
    gradient = jax.jit(jax.grad(lambda model: jnp.square(model(pixels, execution, jnp.ones(2))[0]).sum()))(model)
    wanted = paper.stem.conv1.weight.grad.permute(2, 3, 1, 0).numpy()
    np.testing.assert_allclose(gradient.stem_first, wanted, atol=1e-2 * np.abs(wanted).max())
    wanted = paper.stages[2].blocks[1].attn.rel_pos.relative_position_bias_table.grad.T.numpy()
    np.testing.assert_allclose(gradient.blocks[6].offsets.reshape(12, -1), wanted, atol=1e-2 * np.abs(wanted).max())


@given(
    st.integers(20, 160),
    st.integers(20, 160),
    st.sampled_from([0.875, 0.9, 0.95, 1.0]),
    st.sampled_from(["bicubic", "bilinear"]),
)
def test_any_shape_is_cropped_as_timm_crops_it(width, height, crop, interpolation):
    image, ours = (
        images.noisy((128,) * 3, 0, (width, height)),
        Preprocessing(image_size=32, crop=crop, interpolation=interpolation),
    )
    theirs = images.timm().data.create_transform(32, crop_pct=crop, interpolation=interpolation)(image)
    found = normalised(np.asarray(centred(image, ours))[None], ours)
    np.testing.assert_allclose(found[0], theirs.permute(1, 2, 0).numpy(), atol=1e-5)


@pytest.mark.parametrize(("name", "stride"), [("depthwise", 1), ("depthwise", 2), ("convolve", 1), ("convolve", 2)])
def test_the_cpus_convolutions_and_their_gradients_are_xlas(name, stride):
    random, features = np.random.default_rng(0), (5,) if name == "depthwise" else (5, 4)
    x, kernel = (random.normal(size=shape).astype(np.float32) for shape in ((3, 36, 5), (3, 3, *features)))

    def results(platform):
        y, back = jax.vjp(lambda x, kernel: getattr(convolution, name)(x, kernel, stride, platform), x, kernel)
        return y, *back(jnp.sin(y))

    for ours, theirs in zip(results("cpu"), results("gpu"), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_max_pooling_gives_its_gradient_to_one_input_of_a_tie():
    x = np.float32([[1, 1, 0, 2], [0, 1, 3, 0], [0, 0, 5, 4], [0, 7, 4, 5]])
    y, back = jax.vjp(lambda x: convolution.halve(x, "max"), x.reshape(1, 16, 1))
    assert (y.ravel().tolist(), np.flatnonzero(back(y)[0]).tolist()) == ([1, 3, 7, 5], [0, 6, 10, 13])


def test_batch_norm_is_torchs_and_ignores_padding():
    torch, random = require("torch"), np.random.default_rng(0)
    x, after = (random.normal(2, 3, (5, 4, 3)).astype(np.float32) for _ in range(2))
    present, theirs = np.float32([1, 1, 0, 1, 0]), torch.nn.BatchNorm1d(3, momentum=1.0)
    real = torch.tensor(x[present > 0], requires_grad=True)
    expected = theirs(real.transpose(1, 2)).transpose(1, 2)
    expected.backward(torch.tensor(after[present > 0]))
    norm = BatchNorm(jnp.ones(3), jnp.zeros(3), jnp.zeros(3), jnp.ones(3))
    y, back, measured = jax.vjp(lambda norm, x: norm(x, present), norm, x, has_aux=True)
    norm_gradient, gradient = back(after * present[:, None, None])
    pairs = [(y[present > 0], expected), (gradient[present > 0], real.grad), (norm_gradient.weight, theirs.weight.grad)]
    for ours, wanted in [*pairs, (measured["mean"], theirs.running_mean), (measured["variance"], theirs.running_var)]:
        np.testing.assert_allclose(ours, wanted.detach().numpy(), atol=1e-4)
    assert not gradient[present == 0].any()


def test_batch_norm_keeps_the_variance_of_examples_that_are_much_alike():
    x = np.random.default_rng(0).normal(100, 0.05, (12, 1, 3)).astype(np.float32)
    norm, exact = BatchNorm(jnp.ones(3), jnp.zeros(3), jnp.zeros(3), jnp.ones(3)), x.astype(np.float64)
    y, measured = norm(x, np.ones(12, np.float32), alike=True)
    np.testing.assert_allclose(y, (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5), atol=1e-5)
    np.testing.assert_allclose(measured["mean"], exact.mean((0, 1)), rtol=1e-6)
    np.testing.assert_allclose(measured["variance"], exact.var((0, 1), ddof=1), rtol=1e-5)
