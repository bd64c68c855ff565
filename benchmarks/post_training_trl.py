"""TRL's side of `post_training.py`. It prints a line of JSON as each step ends."""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl


class Steps(transformers.TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            print(json.dumps({"time": time.time(), "reply_tokens": logs.get("completions/mean_length")}), flush=True)


def main() -> None:
    name, method, scratch, *sizes, activations = sys.argv[1:]
    batch_size, max_tokens, rank, steps = map(int, sizes)
    records = list(map(json.loads, Path(scratch, "data.jsonl").read_text().splitlines()))
    settings = {
        "output_dir": f"{scratch}/trl-{activations}",
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": batch_size,
        "max_steps": steps,
        "learning_rate": 1e-6,
        "gradient_checkpointing": activations == "recompute",
        "use_cpu": True,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    shared = {
        "train_dataset": datasets.Dataset.from_list(records),
        "peft_config": peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None,
        "callbacks": [Steps()],
    }
    if method == "dpo":
        trainer = trl.DPOTrainer(name, args=trl.DPOConfig(**settings), **shared)
    else:
        reward = runpy.run_path(f"{scratch}/reward.py")["short_words"]
        trainer = trl.GRPOTrainer(name, reward, trl.GRPOConfig(max_completion_length=max_tokens, **settings), **shared)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main()
