"""mesh-transformer-jax's files: those that it wrote, where they are at hand, and small ones of our own."""

import json
import shutil

import numpy as np

from meshwright.compat.mtj.config import MtjConfig
from meshwright.compat.mtj.export import write_checkpoint
from meshwright.compat.mtj.layout import decoder_config
from meshwright.data import tfrecords
from meshwright.models.decoder.model import Decoder
from tests.support import tiny
from tests.support.shared import shared

CONFIG = {
    **{"layers": 2, "d_model": 32, "n_heads": 4, "n_vocab": 96, "seq": 48, "norm": "layernorm", "pe": "rotary"},
    **{"pe_rotary_dims": 4, "cores_per_replica": 2, "tpu_size": 2},
    **{"per_replica_batch": 2, "gradient_accumulation_steps": 2, "total_steps": 4},
    **{"warmup_steps": 4, "anneal_steps": 20, "lr": 3e-3, "end_lr": 3e-4, "weight_decay": 0.1},
    **{"bucket": "no-such-bucket", "model_dir": "tuned", "train_set": "train.index", "wandb_project": None},
}


def reference(name, copy_to=None):
    """The folder, and what the original computed from it."""
    folder = shared("mtj-reference") / name
    if copy_to:
        folder = shutil.copytree(folder, copy_to, copy_function=shutil.copyfile)
    return folder, np.load(folder / "reference.npz")


def save_checkpoint(folder, shards=2, step=6, full=True, dtype=np.float32, **changes):
    """With random weights and moments, which it returns by part."""
    config = CONFIG | {"cores_per_replica": shards, "tpu_size": shards} | changes
    blueprint = Decoder.blueprint(decoder_config(MtjConfig(**config)))
    parts = {part: tiny.random_weights(blueprint, seed) for seed, part in enumerate(("weight", "mu", "nu"))}
    parts["mu"] = {name: each / 100 for name, each in parts["mu"].items()}
    parts["nu"] = {name: np.square(each / 10) + 1e-4 for name, each in parts["nu"].items()}
    count = 50 if full else None
    write_checkpoint(
        folder / f"step_{step}", MtjConfig(**config), shards, lambda part: parts[part].get, dtype, step, count
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "meta.json").write_text(json.dumps({"step": step, "checkpoints": [step], "aux": {str(step): {}}}))
    return parts


def write_records(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(tfrecords.to_frame(tfrecords.to_record(list(map(int, row)))) for row in rows))
    return path


def write_index(folder, *files, name="train"):
    """Each of `files` is the rows of one."""
    paths = [write_records(folder / f"{name}_{number}.tfrecords", rows) for number, rows in enumerate(files)]
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / f"{name}.index").write_text("".join(f"{path}\n" for path in paths))
    return paths


def random_rows(count, seed=0):
    return np.random.default_rng(seed).integers(0, CONFIG["n_vocab"], (count, CONFIG["seq"] + 1))
