"""A tiny T5 with random weights, and small captioned images."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

import meshwright
from meshwright.models.t5.hub import T5Files
from meshwright.nn.weights import named
from tests.support import images

WORDS = ["<pad>", "</s>", "<unk>", "a", "wall", *images.COLOURS]
T5 = {"model_type": "t5", "vocab_size": 8, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
SMALL = {"widths": [8, 16], "blocks": [1, 1], "attention": ["none", "both"], "head_width": 8, "condition_width": 16}
STAGES = {1: SMALL | {"image_size": 4}, 2: SMALL | {"image_size": 16, "small_size": 4, "crop_size": 8}}


def save_t5(folder, seed=0):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(T5))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    files, random = T5Files(str(folder)), np.random.default_rng(seed)
    tensors = {
        files._their_name(name): random.normal(
            spec.mean, 0.2 if spec.is_projection or spec.mean else 1, spec.shape[:: -1 if spec.is_projection else 1]
        )
        for name, spec in named(files.blueprint).items()
    }
    save_file({name: each.astype(np.float32) for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def walls(root, each, seed=0):
    for file, colour in images.class_folders(root, each, seed).items():
        file.with_suffix(".txt").write_text(f"a {colour} wall\n")
    return root


def config(data, encoder, stage=1):
    return {
        "stage": stage,
        "model": {"name": "imagen-tiny", "architecture": STAGES[stage], "encoder": str(encoder)},
        "data": {"path": str(data), "flip": 0.5},
        "optimizer": {"lr": 1e-2, "average_decay": 0.999, "epsilon": 1e-4},
        "samples": {"steps": 8, "guidance": 2},
        "batch_size": 12,
        "steps": 150,
        "validate_every": 50,
    }


def train(data, encoder, out, settings=None, stage=1, **options):
    return meshwright.train(config(data, encoder, stage), out=out, settings=settings, **{"cpu_devices": 1} | options)
