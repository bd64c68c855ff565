"""What to use in place of the settings of TRL, PEFT and transformers' Trainer."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SAME = {
    "learning_rate": "optimizer.lr (--lr)",
    "max_steps": "steps (--steps)",
    "num_train_epochs": "epochs (--epochs)",
    "output_dir": "--out",
    **dict.fromkeys(("max_length", "max_seq_length", "max_prompt_length"), "data.seq_len (--seq-len)"),
    "lr_scheduler_type": "optimizer.schedule",
    "warmup_ratio": "optimizer.warmup_fraction",
    "warmup_steps": "optimizer.warmup_steps",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta1": "optimizer.beta1",
    "adam_beta2": "optimizer.beta2",
    "adam_epsilon": "optimizer.epsilon",
    "max_grad_norm": "optimizer.clip_norm",
    "optim": "optimizer.name, with optimizer.moments",
    "gradient_checkpointing": "compute.remat, which is chosen to fit",
    **dict.fromkeys(("bf16", "fp16"), "compute.dtype"),
    "save_steps": "checkpoint_every (--checkpoint-every)",
    "save_total_limit": "keep_checkpoints",
    **dict.fromkeys(("eval_steps", "eval_strategy", "evaluation_strategy"), "validate_every"),
    "metric_for_best_model": "best_by",
    "early_stopping_patience": "patience (--patience)",
    "report_to": "wandb_project",
    "run_name": "wandb_name",
    "dataset_text_field": "data.columns.text",
    "train_dataset": "data",
    "eval_dataset": "data.validation_path, or from Python validation=",
    "chat_template_path": "data.chat_template",
    **dict.fromkeys(("r", "lora_r", "lora_rank", "use_peft", "peft_config"), "lora.rank (--lora)"),
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    **dict.fromkeys(("target_modules", "lora_target_modules"), "lora.targets"),
    **dict.fromkeys(("modules_to_save", "lora_modules_to_save"), "lora.train"),
    "load_in_4bit": "model.quantize=int4 (--quantize int4)",
    "load_in_8bit": "model.quantize=int8 (--quantize int8)",
    "beta": "preference.beta for DPO, grpo.kl for GRPO, and distill.beta for distillation",
    "loss_type": "preference.loss for DPO, and grpo.loss for GRPO",
    "simpo_gamma": "preference.margin",
    "num_generations": "grpo.group_size",
    **dict.fromkeys(("max_completion_length", "max_new_tokens"), "reward.max_tokens"),
    "epsilon": "grpo.clip for GRPO, and optimizer.epsilon for Adam",
    "epsilon_high": "grpo.clip_high",
    "num_iterations": "grpo.iterations",
    "importance_sampling_level": "grpo.loss, where gspo takes the ratio of whole replies",
    "reward_funcs": "reward.functions (--reward)",
    "reward_weights": "reward.weights",
    **dict.fromkeys(("teacher_model", "teacher_model_name_or_path"), "distill.teacher (--teacher)"),
    "compute_loss_func": "loss_function, or from Python loss=",
}
_BATCH = (
    "Set batch_size (--batch-size) to the whole step's examples, over all devices. "
    "Accumulation is then chosen to fit, and compute.micro_batch_size fixes it."
)
_OTHERWISE = {
    **dict.fromkeys(("gradient_accumulation_steps", "per_device_train_batch_size"), _BATCH),
    "per_device_eval_batch_size": "Leave it out: validation uses training's micro-batch.",
    "packing": "Leave it out: examples are always packed, and never see each other.",
    **dict.fromkeys(("completion_only_loss", "assistant_only_loss"), "Leave it out: only replies are trained."),
    **dict.fromkeys(("rpo_alpha", "cpo_alpha", "label_smoothing"), "Leave it out: this training has no such term."),
    "logging_steps": "Leave it out: every step is logged.",
    "load_best_model_at_end": "Leave it out: the best checkpoint is kept, as RUN/best.",
    "resume_from_checkpoint": "Leave it out: the same command resumes its run.",
    "use_vllm": "Leave it out: replies are sampled from the weights that are being trained.",
    "ref_model": "Leave it out: the reference is the model as the run began.",
    **dict.fromkeys(("push_to_hub", "hub_model_id"), "After training, run: meshwright export RUN DIR --push NAME"),
}


def advice_for(name: str) -> str | None:
    """None unless the name, which may be written as a flag, is one of theirs."""
    name = name.lstrip("-").replace("-", "_").lower()
    return f"That is TRL's name. Ours is {_SAME[name]}." if name in _SAME else _OTHERWISE.get(name)


def naming_our_settings(function: Callable[P, T]) -> Callable[P, T]:
    """A keyword of theirs is still a `TypeError`, but one that says what to use."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name not in known and (advice := advice_for(name)):
                raise TypeError(f"{function.__name__}() has no argument {name!r}. {advice} Any key goes in settings=.")
        return function(*arguments, **keywords)

    return checked
