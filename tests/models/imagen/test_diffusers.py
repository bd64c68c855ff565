"""Pipelines from diffusers, against diffusers."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import meshwright
from meshwright.config.diffusion import DiffusionSampling
from meshwright.kernels import native
from meshwright.models.imagen import diffusion
from meshwright.models.imagen.conditioning import Small, Text
from meshwright.models.imagen.config import FromDiffusers
from meshwright.models.imagen.family import ImagenModel
from meshwright.models.imagen.hub_config import Scheduler
from meshwright.models.imagen.hub_tensors import hub_tensors
from meshwright.models.imagen.sampling import Bounds, Method, Progress, advance, caution, moves_for, predict
from meshwright.nn.weights import named
from meshwright.parallel.sharding import Execution
from meshwright.store.weight_source import one_device_mesh
from tests.support import pipelines, tiny
from tests.support.pipelines import as_torch, from_torch, inputs_for, pipeline, their_prediction
from tests.support.references import require

CIFAR = "google/ddpm-cifar10-32"


def opened(reference):
    (model,) = ImagenModel.cascade(reference).values()
    return model, model.on_devices(one_device_mesh())


def our_prediction(unet, pixels, timesteps, text, labels):
    channels = unet.config.channels
    small = Small(pixels[..., channels:], labels.astype(np.float32)) if unet.config.small_size else None
    prompt = labels if text is None else Text(text, np.ones(text.shape[:2], bool))
    execution = Execution(one_device_mesh(), native=native.in_use("cpu"))
    run = jax.jit(type(unet).__call__, static_argnums=6)
    return run(unet, pixels[..., :channels], timesteps.astype(np.float32), prompt, small, None, execution)


def check_agrees(reference, their_unet, record_property=lambda *_: None):
    _, unet = opened(reference)
    inputs = inputs_for(unet.config, unet.text_width)
    theirs = from_torch(their_prediction(their_unet, *inputs))
    error = float(np.abs(our_prediction(unet, *inputs) - theirs).max())
    record_property("error", error)
    assert error < 1e-4 < theirs.std() / 100


@pytest.mark.parametrize("name", pipelines.UNETS)
def test_small_models_predict_as_in_diffusers(pipeline_folder, name, record_property):
    check_agrees(pipeline_folder(name), pipeline(pipeline_folder(name)).unet, record_property)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpm", "if-2"])
def test_gradients_are_torchs(pipeline_folder, name):
    _, unet = opened(pipeline_folder(name))
    inputs = inputs_for(unet.config, unet.text_width)
    theirs = pipeline(pipeline_folder(name)).unet
    their_prediction(theirs, *inputs).square().mean().backward()
    wanted = {key: each.grad.numpy() for key, each in theirs.named_parameters()}
    found = named(jax.jit(jax.grad(lambda unet: jnp.square(our_prediction(unet, *inputs)).mean()))(unet))
    for tensor in hub_tensors(opened(pipeline_folder(name))[0].blueprint()):
        expected = wanted[tensor.name]
        tolerance = 1e-4 * max(np.abs(expected).max(), 1e-3)
        np.testing.assert_allclose(tensor.as_stored(np.asarray(found[tensor.parts[0]])), expected, atol=tolerance)


def our_noise(stage, seed, purpose, side):
    keys = jax.random.wrap_key_data(np.array([[stage, seed]], np.uint32), impl="threefry2x32")
    return as_torch(diffusion.noise_for(keys, purpose, (1, side, side, 3)))


def as_bytes(images):
    return np.round((from_torch(images)[0].clip(-1, 1) + 1) * 127.5)


@pytest.mark.hub
@pytest.mark.slow
def test_the_published_ddpm_predicts_and_samples_as_in_diffusers(record_property, caplog):
    torch, diffusers = require("torch"), require("diffusers")
    model, _ = opened(CIFAR)
    model.origin()
    theirs = pipeline(model.weights.files.folder)
    check_agrees(CIFAR, theirs.unet, record_property)
    ours = meshwright.load(CIFAR, cpu_devices=1)
    assert "No files matched" not in caplog.text  # It has no unet/ folder, and needs none.
    for sampler, kind in (("ddim", diffusers.DDIMScheduler), ("dpm++", diffusers.DPMSolverMultistepScheduler)):
        scheduler = kind.from_config(theirs.scheduler.config)
        scheduler.set_timesteps(20)
        images = our_noise(1, 5, 1, 32)
        with torch.no_grad():
            for timestep in scheduler.timesteps:
                images = scheduler.step(theirs.unet(images, timestep).sample, timestep, images).prev_sample
        error = np.abs(ours.draw(sampler=sampler, steps=20, seed=5)[0].pixels - as_bytes(images)).max()
        record_property(sampler, float(error))
        assert error <= 2 < as_bytes(images).std() / 10


@pytest.mark.slow
def test_the_two_stages_of_if_sample_as_its_pipelines_do(pipeline_folder, monkeypatch, record_property):
    """With guidance, a negative prompt, thresholding and the learned variance. diffusers is handed our noise."""
    first, second = (pipeline(pipeline_folder(name)) for name in ("if-1", "if-2"))
    draws = [our_noise(1, 3, purpose, 8) for purpose in range(1, 6)]
    draws += [our_noise(2, 3, purpose, 32) for purpose in (1, 0, 2, 3, 4, 5)]
    for module in (type(first).__module__, type(second).__module__, type(first.scheduler).__module__):
        monkeypatch.setattr(f"{module}.randn_tensor", lambda *_, **__: draws.pop(0))
    options = {"prompt": "A RED wall", "num_inference_steps": 5, "output_type": "pt", "clean_caption": False}
    small = first(**options, negative_prompt="blue").images

    ours = meshwright.load(pipeline_folder("if-1"), cpu_devices=1)
    pixels = ours.draw("A RED wall", negative="blue", steps=5, seed=3)[0].pixels
    large = second(**options, image=as_torch(pixels[None]) / 127.5 - 1, negative_prompt="blue").images
    (both,) = meshwright.draw(
        pipeline_folder("if-1"), "A RED wall", negative="blue", steps=5, seed=3, upscaler=pipeline_folder("if-2")
    )
    errors = [float(np.abs(pixels - as_bytes(small)).max()), float(np.abs(both.pixels - as_bytes(large)).max())]
    record_property("errors", errors)
    assert (max(errors) <= 2, draws) == (True, [])


def wavy(noisy, timestep, xp):
    """Stands for a U-Net: a prediction and a variance that depend on the image and on the timestep."""
    return xp.sin(noisy + timestep / 300) * 0.9, xp.cos(3 * noisy) * 0.4 + 0.5


@dataclasses.dataclass
class Wavy:
    config: object

    def __call__(self, noisy, times, *_):
        return jnp.concatenate(wavy(noisy, times[:, None, None, None], jnp), 3)


SCHEDULERS = [
    ("ddpm", {"variance_type": "fixed_large", "timestep_spacing": "trailing"}),
    ("ddpm", {"variance_type": "fixed_small_log", "beta_schedule": "sigmoid", "clip_sample_range": 2.0}),
    ("ddpm", {"variance_type": "learned", "prediction_type": "sample", "timestep_spacing": "linspace"}),
    ("ddpm", pipelines.IF_SCHEDULER | {"prediction_type": "v_prediction"}),
    ("ddim", {}),
    ("ddim", {"steps_offset": 1, "set_alpha_to_one": False, "clip_sample": False, "beta_schedule": "scaled_linear"}),
    ("ddim", {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "prediction_type": "v_prediction"}),
    ("ddim", {"timestep_spacing": "linspace", "thresholding": True, "sample_max_value": 3.0}),
    ("ddim", {"trained_betas": np.geomspace(1e-3, 0.3, 50).tolist(), "num_train_timesteps": 50}),
    ("dpm++", {}),
    ("dpm++", {"timestep_spacing": "leading", "solver_type": "heun", "thresholding": True}),
    ("dpm++", {"timestep_spacing": "trailing", "solver_order": 1}),
    ("dpm++", {"use_karras_sigmas": True, "prediction_type": "v_prediction"}),
    ("dpm++", {"final_sigmas_type": "sigma_min", "lower_order_final": False}),
    ("dpm++", {"lambda_min_clipped": -5.1, "beta_schedule": "squaredcos_cap_v2"}),
]


@pytest.mark.parametrize(("sampler", "values"), SCHEDULERS)
def test_a_schedulers_config_is_honoured(pipeline_folder, monkeypatch, tmp_path, sampler, values):
    torch, diffusers = require("torch"), require("diffusers")
    kinds = {"ddpm": "DDPMScheduler", "ddim": "DDIMScheduler", "dpm++": "DPMSolverMultistepScheduler"}
    theirs = getattr(diffusers, kinds[sampler])(**values)
    folder = shutil.copytree(pipeline_folder("if-1"), tmp_path / "pipeline")
    theirs.save_pretrained(folder / "scheduler")
    (model,) = ImagenModel.cascade(folder).values()
    assert model.notes == ()
    settings = model.usage.sampling.model_copy(update={"sampler": sampler, "steps": [12]})
    start, *noises = np.random.default_rng(0).standard_normal((13, 2, 8, 8, 3), np.float32)

    state = Progress(start, 0 * start)
    bounds = Bounds.of(model.architecture, Method.of(settings, 1))
    for move, noise in zip(moves_for(model.architecture, 1, settings, None), noises, strict=True):
        move = type(move)(*map(np.float32, move))
        state = advance(state, predict(Wavy(model.architecture), {}, state, move, None), noise, move, bounds)

    theirs.set_timesteps(12)
    images = as_torch(start)
    monkeypatch.setattr(f"{type(theirs).__module__}.randn_tensor", lambda *_, **__: as_torch(noises.pop(0)))
    for timestep in theirs.timesteps:
        output = wavy(images, timestep, torch)
        learns = values.get("variance_type", "").startswith("learned")
        images = theirs.step(torch.cat(output, 1) if learns else output[0], timestep, images).prev_sample
    wanted = from_torch(images)
    np.testing.assert_allclose(state.noisy, wanted, atol=2e-3 * max(1, np.abs(wanted).max()))


def test_too_many_steps_for_the_schedule_are_refused(pipeline_folder):
    config = opened(pipeline_folder("grey"))[0].architecture
    short = FromDiffusers(unet=config.diffusers.unet, scheduler=Scheduler(num_train_timesteps=10))
    with pytest.raises(meshwright.InputError, match="10 timesteps, too few for 11"):
        moves_for(config.model_copy(update={"diffusers": short}), 1, DiffusionSampling(steps=[11]), None)


def test_settings_that_spoil_images_get_a_caution(pipeline_folder):
    linear = opened(pipeline_folder("grey"))[0].architecture
    hub = FromDiffusers(unet=linear.diffusers.unet, scheduler=Scheduler(beta_schedule="squaredcos_cap_v2"))
    cosine = linear.model_copy(update={"diffusers": hub})
    usual, solver, odd = (DiffusionSampling(threshold=0, **each) for each in ({}, {"sampler": "dpm++"}, {"steps": 600}))
    assert [caution(*each) for each in ((linear, 1, usual), (linear, 1, solver), (cosine, 1, usual))] == [None] * 3
    assert "timestep 599" in caution(linear, 1, odd) and "magnifies" in caution(cosine, 1, solver)
    few = DiffusionSampling(sampler="ddpm", steps=8)
    for variance in ("fixed_large", "fixed_large_log"):
        wide = FromDiffusers(unet=linear.diffusers.unet, scheduler=Scheduler(variance_type=variance))
        assert "leave noise" in caution(linear.model_copy(update={"diffusers": wide}), 1, few)


def test_the_first_layout_and_a_half_precision_variant_are_read(pipeline_folder, tmp_path):
    flat = shutil.copytree(pipeline_folder("ddpm") / "unet", tmp_path / "flat")
    shutil.copy(pipeline_folder("ddpm") / "scheduler/scheduler_config.json", flat)
    tensors = load_file(file := flat / "diffusion_pytorch_model.safetensors")
    renamed = {key.replace("to_q", "query").replace("to_out.0", "proj_attn"): each for key, each in tensors.items()}
    save_file(renamed, file)
    theirs = pipeline(pipeline_folder("ddpm"))
    check_agrees(flat, theirs.unet)
    theirs.unet.half()
    theirs.save_pretrained(tmp_path / "half", variant="fp16")
    check_agrees(tmp_path / "half", theirs.unet.float())


def tuned(folder, data, out, settings=None, **options):
    settings = {"samples.prompts": [], "data.validation_fraction": 0} | (settings or {})
    return meshwright.finetune(folder, data, out=out, steps=3, lr=1e-2, settings=settings, cpu_devices=1, **options).run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddpm", "if-1", "if-2"])
def test_a_lora_runs_exports_load_in_diffusers_and_agree(pipeline_folder, painted, tmp_path, name, record_property):
    settings = {"lora.alpha": 6, "optimizer.average_decay": 0.5} | (
        {"model.conditioning": "none"} if name == "ddpm" else {}
    )
    tuned(pipeline_folder(name), painted, tmp_path / "run", settings, lora=2)
    merged = pipeline(meshwright.export(tmp_path / "run", tmp_path / "merged", format="diffusers"))
    check_agrees(tmp_path / "run", merged.unet, record_property)
    check_agrees(tmp_path / "merged", merged.unet)

    adapted = pipeline(pipeline_folder(name))
    with pytest.raises(AssertionError):
        check_agrees(tmp_path / "run", adapted.unet)
    adapters = meshwright.export(tmp_path / "run", tmp_path / "adapters", format="peft")
    if name != "if-1":
        require("peft").PeftModel.from_pretrained(adapted.unet, adapters)
    else:
        adapted.load_lora_weights(adapters)
        np.testing.assert_array_equal(merged.encode_prompt("a red wall")[0], adapted.encode_prompt("a red wall")[0])
    check_agrees(tmp_path / "run", adapted.unet)


@pytest.mark.slow
def test_classes_that_a_run_added_are_exported_with_their_names(pipeline_folder, colours, tmp_path):
    run = tuned(pipeline_folder("ddpm"), colours, tmp_path / "run")
    for _ in range(2):
        export = meshwright.export(run, tmp_path / "export", overwrite=True)
    check_agrees(run, pipeline(export).unet)
    assert opened(export)[0].classes.names == ["blue", "green", "red"]
    one, other = (meshwright.draw(each, "Red", seed=0, steps=2, guidance=2, cpu_devices=1)[0] for each in (run, export))
    np.testing.assert_array_equal(one.pixels, other.pixels)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"vae": ["diffusers", "AutoencoderKL"]}, "is a latent-diffusion model"),
        ("model_index.json", {"unet": [None, None], "_class_name": "Other"}, "is a Other, which has no U-Net"),
        ("unet/config.json", {"in_channels": 4}, "is a latent-diffusion model"),
        ("unet/config.json", {"sample_size": [8, 16]}, "square"),
        ("unet/config.json", {"time_embedding_type": "fourier"}, "time_embedding_type = 'fourier' is not supported"),
        ("unet/config.json", {"down_block_types": ["SkipDownBlock2D"] * 2}, "not 'SkipDownBlock2D'"),
        ("unet/config.json", {"layers_per_block": 2}, "lacks the tensor"),
        ("scheduler/scheduler_config.json", {"variance_type": "learned_range"}, "its U-Net gives none"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": True}, "use_flow_sigmas = True is not supported"),
    ],
)
def test_what_cannot_be_read_is_named(pipeline_folder, command, file, changes, message, tmp_path):
    tiny.edit_json(shutil.copytree(pipeline_folder("ddpm"), tmp_path / "pipeline") / file, **changes)
    status, _, log = command("generate pipeline --out drawn")
    assert (status, message in " ".join(log.split())) == (2, True), log


def test_what_is_not_used_is_named(pipeline_folder, tmp_path):
    folder = shutil.copytree(pipeline_folder("if-1"), tmp_path / "pipeline")
    tiny.edit_json(folder / "model_index.json", safety_checker=["deepfloyd_if", "IFSafetyChecker"])
    tiny.edit_json(folder / "unet/config.json", dropout=0.1, novelty=1)
    notes = " ".join(ImagenModel.cascade(folder)[1].notes)
    assert all(word in notes for word in ("safety_checker", "dropout of 0.1", "novelty"))
    index = json.loads((meshwright.export(folder, tmp_path / "export") / "model_index.json").read_text())
    assert index["safety_checker"] == [None, None]
