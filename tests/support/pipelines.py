"""Small pipelines with random weights, as diffusers builds and saves them."""

import functools

import numpy as np

from tests.support import captions
from tests.support.references import require

_PLAIN = {"sample_size": 8, "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
UNETS = {
    "ddpm": {
        **_PLAIN,
        "down_block_types": ("AttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "AttnUpBlock2D"),
        "attention_head_dim": None,
        "downsample_padding": 0,
        "flip_sin_to_cos": False,
        "freq_shift": 1,
        "norm_eps": 1e-2,
    },
    "classes": {
        **_PLAIN,
        "down_block_types": ("AttnDownBlock2D", "ResnetDownsampleBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "ResnetUpsampleBlock2D"),
        "downsample_type": "resnet",
        "upsample_type": "resnet",
        "resnet_time_scale_shift": "scale_shift",
        "mid_block_scale_factor": 1.5,
        "center_input_sample": True,
        "act_fn": "gelu",
        "num_class_embeds": 3,
    },
    "grey": {
        **_PLAIN,
        "sample_size": 6,
        "in_channels": 1,
        "out_channels": 1,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
        "add_attention": False,
    },
}
_IF = {
    **_PLAIN,
    "in_channels": 3,
    "out_channels": 6,
    "down_block_types": ("ResnetDownsampleBlock2D", "SimpleCrossAttnDownBlock2D"),
    "mid_block_type": "UNetMidBlock2DSimpleCrossAttn",
    "up_block_types": ("SimpleCrossAttnUpBlock2D", "ResnetUpsampleBlock2D"),
    "act_fn": "gelu",
    "norm_eps": 1e-2,
    "addition_embed_type": "text",
    "addition_embed_type_num_heads": 2,
    "cross_attention_dim": 64,
    "cross_attention_norm": "group_norm",
    "encoder_hid_dim": captions.T5["d_model"],
    "resnet_time_scale_shift": "scale_shift",
}
UNETS["if-1"] = _IF
UNETS["if-2"] = _IF | {
    "sample_size": 32,
    "in_channels": 6,
    "layers_per_block": (1, 2),
    "attention_head_dim": (4, 16),
    "class_embed_type": "timestep",
    "only_cross_attention": (False, True),
    "mid_block_scale_factor": 1.414,
    "resnet_out_scale_factor": 1.414,
    "resnet_skip_time_act": True,
    "time_embedding_act_fn": "gelu",
    "time_embedding_dim": 24,
}
IF_SCHEDULER = {
    "beta_schedule": "squaredcos_cap_v2",
    "thresholding": True,
    "dynamic_thresholding_ratio": 0.95,
    "sample_max_value": 1.5,
    "variance_type": "learned_range",
}


def saver(root):
    """Gives the folder of any of `UNETS`."""
    return functools.cache(lambda name: _save(name, root / name))


def _save(name, folder):
    torch, diffusers, transformers = (require(each) for each in ("torch", "diffusers", "transformers"))
    torch.manual_seed(0)
    reads_text = name.startswith("if")
    unet = (diffusers.UNet2DConditionModel if reads_text else diffusers.UNet2DModel)(**UNETS[name])
    with torch.no_grad():
        for parameter in unet.parameters():
            parameter += (0.1 if parameter.ndim == 1 else 0.02) * torch.randn_like(parameter)
    if not reads_text:
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(variance_type="fixed_large")).save_pretrained(folder)
        return folder
    t5 = captions.save_t5(folder.with_suffix(".t5"))
    parts = {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_file=str(t5 / "tokenizer.json"), pad_token="<pad>"),
        "text_encoder": transformers.T5EncoderModel.from_pretrained(t5),
        "unet": unet,
        "scheduler": diffusers.DDPMScheduler(**IF_SCHEDULER),
        "requires_safety_checker": False,
        **dict.fromkeys(("safety_checker", "feature_extractor", "watermarker")),
    }
    if name == "if-2":
        parts["image_noising_scheduler"] = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2")
    (diffusers.IFSuperResolutionPipeline if name == "if-2" else diffusers.IFPipeline)(**parts).save_pretrained(folder)
    return folder


def pipeline(folder):
    opened = require("diffusers").DiffusionPipeline.from_pretrained(str(folder))
    opened.set_progress_bar_config(disable=True)
    return opened


def as_torch(images):
    return require("torch").tensor(np.array(images)).permute(0, 3, 1, 2)


def from_torch(images):
    return images.detach().permute(0, 2, 3, 1).numpy()


def inputs_for(config, text_width, seed=0):
    """Of two images: the U-Net's channels, timesteps, a text, and classes or the small image's timesteps."""
    random = np.random.default_rng(seed)
    hub = config.diffusers.unet
    pixels = random.standard_normal((2, hub.sample_size, hub.sample_size, hub.in_channels), np.float32)
    text = random.standard_normal((2, 7, text_width), np.float32) if text_width else None
    labels = np.array([250, 3] if hub.enlarges else [2, 0]) if hub.enlarges or config.num_classes else None
    return pixels, np.array([999, 17]), text, labels


def their_prediction(unet, pixels, timesteps, text, labels):
    torch = require("torch")
    given = {"encoder_hidden_states": text, "class_labels": labels}
    more = {name: torch.tensor(each) for name, each in given.items() if each is not None}
    return unet(as_torch(pixels), torch.tensor(timesteps), **more).sample
