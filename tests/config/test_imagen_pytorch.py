"""imagen-pytorch's JSON config."""

import copy
import json

import pytest

import meshwright
from meshwright import InputError
from meshwright.config.load import load_config
from tests.support.setups import abstract_task

CONFIG = {
    "type": "original",
    "imagen": {
        "video": False,
        "timesteps": [8, 4],
        "image_sizes": [8, 32],
        "random_crop_sizes": [None, 16],
        "pred_objectives": ["x_start", "v"],
        "cond_drop_prob": 0.2,
        "text_encoder_name": "some/t5",
        "unets": [
            {"dim": 16, "dim_mults": [1, 2], "layer_attns": [False, True], "attn_dim_head": 8, "self_cond": True},
            {"dim": 32, "dim_mults": [1], "num_resnet_blocks": [2], "layer_attns": False, "memory_efficient": True},
        ],
    },
    "trainer": {"lr": [1e-3, 2e-4], "warmup_steps": 5},
    "dataset_name": "someone/pictures",
    "dataset": {"batch_size": 4, "shuffle": True},
    "image_label": "photo",
    "url_label": None,
    "text_label": "words",
    "checkpoint_path": "./imagen.pt",
    "sample_texts": ["a red wall"],
}


def changed(**sections):
    config = copy.deepcopy(CONFIG)
    for name, values in sections.items():
        (config["imagen"]["unets"][0] if name == "unet" else config if name == "top" else config[name]).update(values)
    return config


def test_each_stage_gets_its_own_settings(t5, capsys):
    first, second = (load_config(CONFIG, {"stage": stage, "model.encoder": t5}) for stage in (1, 2))
    assert "not used: checkpoint_path" in capsys.readouterr().err
    one, two = (abstract_task(each).model.architecture for each in (first, second))
    assert (one.widths, one.attention, one.prediction, one.self_conditioning) == (
        (16, 32),
        ("text", "both"),
        "image",
        True,
    )
    assert (two.small_size, two.crop_size, two.blocks, two.efficient, two.prediction) == (8, 16, (2,), True, "v")
    assert (first.optimizer.lr, second.optimizer.lr, second.samples.steps, first.text_dropout) == (1e-3, 2e-4, [4], 0.2)
    assert (first.data.path, first.data.columns.caption, first.min_snr_gamma) == (["someone/pictures"], "words", 5)


def test_keys_with_no_counterpart_are_all_named():
    config = changed(unet={"use_linear_attn": True, "ff_mult": 2.0}, imagen={"video": True}, top={"url_label": "URL"})
    with pytest.raises(InputError, match=r"Meshwright: imagen.unets\[0\].use_linear_attn, imagen.video, url_label\."):
        load_config(config, {})
    assert load_config(changed(top={"url_label": "URL"}), {"data.path": "here"}).data.columns.caption is None


@pytest.mark.parametrize(
    ("config", "stage", "message"),
    [
        (CONFIG, 3, "no U-Net for stage 3"),
        (changed(unet={"is_null": True}), 1, "no U-Net for stage 1"),
        (changed(top={"type": "other"}), 1, "not original or elucidated"),
        (changed(top={"trainer": 3}), 1, "trainer should be a section"),
        (changed(imagen={"unets": [3]}), 1, "should be a section"),
        (changed(unet={"dim": None}), 1, r"lacks imagen.unets\[0\].dim"),
        (changed(unet={"layer_attns": [True]}), 1, "layer_attns should have a value for each of dim_mults"),
    ],
)
def test_a_broken_config_is_explained(config, stage, message):
    with pytest.raises(InputError, match=message):
        load_config(config, {"stage": stage})


@pytest.mark.slow
def test_an_elucidated_unconditional_config_trains_and_samples(painted, tmp_path, command):
    imagen = {"condition_on_text": False, "sigma_max": [40, 20], "num_sample_steps": 3, "timesteps": None}
    top = {"type": "elucidated", "image_label": None, "text_label": None, "sample_texts": None}
    (tmp_path / "imagen.json").write_text(json.dumps(changed(imagen=imagen | {"pred_objectives": None}, top=top)))
    assert command(f"train imagen.json data.path={painted} steps=2 --out run --cpu-devices 1")[0] == 0
    assert json.loads((tmp_path / "run/model/config.json").read_text())["architecture"]["edm"]["sigma_max"] == 40
    (drawing,) = meshwright.draw("run", cpu_devices=1)
    assert (drawing.settings["churn"], drawing.settings["stages"][0]["steps"]) == (80, 3)
