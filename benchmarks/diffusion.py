"""A pipeline of diffusers, in Meshwright and in diffusers, both in float32. Prints Markdown tables.

    python -m benchmarks.diffusion speed [--model google/ddpm-cifar10-32] [--rounds 2]
    python -m benchmarks.diffusion tuning /usr/share/datasets/fashion-mnist FOLDER

`speed` has the contenders take turns. Meshwright's whole `finetune` command is timed, with its decoding; diffusers
gets one ready batch, and has fused AdamW and huge pages. `tuning` trains adapters on 200 images of one garment, and
measures the distance to others of that kind before and after.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.measure import measure, processor
from tests.support import images

PEERS = ("eager", "channels last", "compiled")
JOBS = ("sampling", "training", "LoRA")
MESHWRIGHT = (sys.executable, "-m", "meshwright")
BATCH_SIZE = 16
NUM_SAMPLING_STEPS = 4
NUM_RECORDS = {"sampling": 4, "training": 7, "LoRA": 7}  # The first of each includes compiling.
RANK = 8
ADAPTED = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2", "conv_shortcut", "time_emb_proj"]
SNEAKER = 7
TUNING = f"--lora {RANK} --steps 250 --batch-size 16"


def record() -> None:
    print(json.dumps({"time": time.time()}), flush=True)


def sample_ours(reference: str) -> None:
    import meshwright

    model = meshwright.load(reference, dtype="float32")
    for _ in range(NUM_RECORDS["sampling"]):
        model.draw(n=BATCH_SIZE, sampler="ddim", steps=NUM_SAMPLING_STEPS)
        record()


def run_theirs(job: str, contender: str, reference: str) -> None:
    import diffusers
    import peft
    import torch

    pipeline = diffusers.DDIMPipeline.from_pretrained(reference, use_safetensors=True)
    unet = pipeline.unet
    if job == "LoRA":
        unet.requires_grad_(False)
        peft.inject_adapter_in_model(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=ADAPTED), unet)
    layout = torch.contiguous_format if contender == "eager" else torch.channels_last
    unet.to(memory_format=layout)
    if contender == "compiled":
        unet.compile()
    if job == "sampling":
        for _ in range(NUM_RECORDS[job]):
            pipeline(batch_size=BATCH_SIZE, num_inference_steps=NUM_SAMPLING_STEPS, output_type="np")
            record()
        return

    trained = [each for each in unet.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    side = unet.config.sample_size
    clean = torch.rand(BATCH_SIZE, 3, side, side).to(memory_format=layout)
    for _ in range(NUM_RECORDS[job]):
        noise = torch.randn_like(clean)
        timesteps = torch.randint(pipeline.scheduler.config.num_train_timesteps, (BATCH_SIZE,))
        predicted = unet(pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        torch.nn.functional.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record()


def trial(job: str, contender: str, reference: str, scratch: Path) -> tuple[np.ndarray, float]:
    """The seconds of each step, and the peak memory."""
    environment = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor")}
    if contender == "Meshwright" and job != "sampling":
        settings = [f"batch_size={BATCH_SIZE}", f"steps={NUM_RECORDS[job]}", f"lora.rank={RANK * (job == 'LoRA')}"]
        settings += ["data.validation_fraction=0", "model.conditioning=none", "samples.prompts=[]"]
        flags = [*(f"--set={each}" for each in [*settings, "compute.dtype=float32"]), "--overwrite"]
        command = [*MESHWRIGHT, "finetune", reference, scratch / "images", *flags, "--out", scratch / "run"]
        measured = measure(command, environment)
        lines = (scratch / "run/metrics.jsonl").read_text()
    else:
        command = [sys.executable, "-m", "benchmarks.diffusion", "one", job, contender, "--model", reference]
        measured = measure(command, environment)
        lines = measured.output
    seconds = np.diff([json.loads(line)["time"] for line in lines.splitlines()])
    return seconds / (NUM_SAMPLING_STEPS if job == "sampling" else 1), measured.peak_gib


def speed(options: argparse.Namespace) -> None:
    print(processor())
    print(f"| Job | Seconds a step: Meshwright / {' / '.join(options.peers)} | Against the fastest | Peak GiB |")
    print("|---" * 4 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        images.class_folders(Path(scratch, "images"), 20)
        for job in options.only:
            trials: dict[str, list[Any]] = {name: [] for name in ("Meshwright", *options.peers)}
            for name in [*trials] * options.rounds:
                trials[name].append(trial(job, name, options.model, Path(scratch)))
            times = [statistics.median(np.concatenate([each for each, _ in runs])) for runs in trials.values()]
            peaks = [max(peak for _, peak in runs) for runs in trials.values()]
            print(
                f"| {job} | {' / '.join(f'{each:.3f}' for each in times)} | {min(times[1:]) / times[0]:.2f}x "
                f"| {' / '.join(f'{each:.1f}' for each in peaks)} |",
                flush=True,
            )


def tuning(options: argparse.Namespace) -> None:
    from meshwright.data.images.arrays import read_idx

    folder = options.folder
    for split, file, count in (("tuned-on", "train", 200), ("held-out", "t10k", options.samples)):
        (folder / split).mkdir(parents=True, exist_ok=True)
        listed = read_idx(options.fashion / f"{file}-images-idx3-ubyte.gz").images
        for index, image in enumerate([each for each in listed if each.label == str(SNEAKER)][:count]):
            Image.fromarray(image.pixels).save(folder / split / f"{index}.png")
    command = [*MESHWRIGHT, "finetune", options.model, folder / "tuned-on", *TUNING.split(), "--out", folder / "run"]
    print(f"{processor()}\nTuning took {measure(command, {}).seconds / 60:.1f} minutes.", flush=True)
    print("| Model | Fréchet distance | Kernel distance |\n|---|---|---|")
    for model in (options.model, folder / "run"):
        flags = ["--features=facebook/dinov2-small", "--set=samples.sampler=dpm++", "--set=samples.steps=20", "--json"]
        scores = json.loads(measure([*MESHWRIGHT, "eval", model, folder / "held-out", *flags], {}).output)
        print(f"| {model} | {scores['frechet_distance']:.0f} | {scores['kernel_distance']:.2f} |", flush=True)


def one(options: argparse.Namespace) -> None:
    if options.contender == "Meshwright":
        sample_ours(options.model)
    else:
        run_theirs(options.job, options.contender, options.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (speed, tuning, one)}
    for run, each in parsers.items():
        each.add_argument("--model", default="google/ddpm-cifar10-32")
        each.set_defaults(run=run)
    parsers[speed].add_argument("--rounds", type=int, default=2)
    parsers[speed].add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parsers[speed].add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parsers[tuning].add_argument("fashion", type=Path)
    parsers[tuning].add_argument("folder", type=Path)
    parsers[tuning].add_argument("--samples", type=int, default=200)
    parsers[one].add_argument("job", choices=JOBS)
    parsers[one].add_argument("contender", choices=("Meshwright", *PEERS))
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
