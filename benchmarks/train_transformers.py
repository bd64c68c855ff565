"""The peer's side of `train.py`: transformers, PEFT and torch, set up as fast as their docs advise.

Usage: train_transformers.py MODEL BATCH_SIZE SEQ_LEN STEPS LORA_RANK DTYPE eager|compile

Prints one JSON line as each step ends. It has dropout off, as Meshwright does, and is spared reading
data, padding masks and logging.
"""

import json
import sys
import time

import peft
import torch
import transformers


def main(name: str, batch_size: int, seq_len: int, steps: int, rank: int, dtype: str, mode: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop"):
        if hasattr(config, key):
            setattr(config, key, 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=torch.float32, attn_implementation="sdpa"
    )
    if rank:
        adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter)
    model.to(device).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    forward = torch.compile(model) if mode == "compile" else model
    for _ in range(steps):
        tokens = torch.randint(config.vocab_size, (batch_size, seq_len), device=device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        record = {"loss": loss.item(), "time": time.time()}
        if device == "cuda":
            record["peak_device_bytes"] = torch.cuda.max_memory_allocated()
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    name, batch_size, seq_len, steps, rank, dtype, mode = sys.argv[1:]
    main(name, int(batch_size), int(seq_len), int(steps), int(rank), dtype, mode)
