"""The settings that follow from the model, for any task that trains a decoder."""

from pathlib import Path

from meshwright.config.language import LanguageConfig
from meshwright.config.load import flattened, revised
from meshwright.config.post_training import PATTERN
from meshwright.config.run import LoraConfig
from meshwright.data.v1.text import V1Tokenizer
from meshwright.errors import InputError, suggest
from meshwright.io.files import read_text
from meshwright.io.user_functions import function_from_anywhere
from meshwright.models.decoder.added_tokens import with_added_tokens
from meshwright.models.decoder.config import DecoderConfig
from meshwright.models.decoder.family import DecoderModel
from meshwright.models.loader import ModelLoader
from meshwright.nn.linear import Linear
from meshwright.store.location import from_anywhere, tokenizer_folder
from meshwright.tasks.next_token.balance import balance_choices
from meshwright.text.tokenizer import CHATML, stored_template

_METHOD_OF_SECTION = {"preference": "dpo", "grpo": "grpo", "distill": "distill"}
_PEFT_NAMES = {
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "output",
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
}


def with_model_choices(config: LanguageConfig, decoder: DecoderConfig, scan: bool) -> LanguageConfig:
    """`scan` is the default for `compute.scan`."""
    if (config.data.seq_len or 0) > decoder.max_positions:
        raise InputError(
            f"The sequence length is {config.data.seq_len:,}, and the model has {decoder.max_positions:,} positions.",
            f"Use --seq-len {decoder.max_positions} or less.",
        )
    rewards = config.reward.functions
    choices = {
        "lora.targets": _lora_targets(config.lora, decoder) if config.lora.rank else None,
        "lora.alpha": config.lora.alpha or 2 * config.lora.rank or None,
        "lora.train": ["embedding", "head"] if config.lora.rank and config.model.add_tokens else config.lora.train,
        "reward.functions": [each if each.startswith(PATTERN) else function_from_anywhere(each) for each in rewards],
        "loss_function": config.loss_function and function_from_anywhere(config.loss_function),
        "compute.scan": scan if config.compute.scan is None else config.compute.scan,
        "model.config": from_anywhere(config.model.config),
        "model.tokenizer": from_anywhere(config.model.tokenizer),
        "data.chat_template": from_anywhere(config.data.chat_template),
        **balance_choices(config, decoder),
    }
    return revised(config, choices)


def _lora_targets(lora: LoraConfig, decoder: DecoderConfig) -> list[str]:
    blueprints = [part.blueprint(decoder.stream) for part in decoder.sublayers]
    linear = [name for blueprint in blueprints for name, part in blueprint.items() if isinstance(part, Linear)]
    # Stored runs list the usual ones in this order.
    available = [name for name in dict.fromkeys([*_PEFT_NAMES.values(), *linear]) if name in linear]
    wanted = [name for target in lora.targets or available for name in _meanings(target.lower(), available)]
    for name in wanted:
        if "head" in name or "embed" in name:
            raise InputError(
                f"LoRA cannot adapt {name!r}: where the head and the embedding are tied, merging changes both.",
                "Leave it out of lora.targets, and train it whole: --set lora.train=embedding,head",
            )
        if "router" in name and name not in available:
            raise InputError(
                "LoRA cannot adapt this model's routers.", "Leave it out of lora.targets, or tune the whole model."
            )
        if name not in available:
            raise InputError(
                f"lora.targets names {name!r}, and this model has no such layer.", suggest(name, available)
            )
    return [name for name in available if name in wanted]


def _meanings(target: str, available: list[str]) -> list[str]:
    """PEFT's name for a part of the MLP also means that part of every expert. A query may be made in two steps."""
    if target in ("query", "q_proj") and "query_latent" in available:
        return ["query_latent", "query_from_latent"]
    if target not in _PEFT_NAMES:
        return [target]
    ours = _PEFT_NAMES[target]
    return [name for name in (ours, f"expert_{ours}", f"shared_{ours}") if name in available] or [ours]


def open_decoder(config: LanguageConfig, loader: ModelLoader) -> DecoderModel:
    """The model that the run starts from, with the run's tokenizer and chat template."""
    if config.lora.rank and config.model.path is None:
        raise InputError("The config asks for LoRA, which adapts trained weights.", "Give it a model.path.")
    template = config.data.chat_template and _read_template(config.data.chat_template)
    model = loader.starting_model(DecoderModel, config)
    model.tokenizer = model.open_tokenizer(config.model.tokenizer, template)
    if config.data.reading == 1 and model.tokenizer.folder:
        model.tokenizer = V1Tokenizer(model.tokenizer.folder, template)
    return with_added_tokens(model, config.model.add_tokens) if config.model.add_tokens else model


def planned_decoder(config: LanguageConfig, loader: ModelLoader) -> DecoderModel:
    """For `plan`, which fetches no tokenizer if it can do without."""
    architecture = config.model.architecture or {}
    if "vocab_size" in architecture:
        return loader.builder(DecoderModel, config).from_architecture(architecture, config.seed)
    return loader.starting_model(DecoderModel, config)


def refuse_settings(config: LanguageConfig, method: str, *keys: str) -> None:
    """These keys, and those that begin with them, mean nothing to this method."""
    given = flattened(config.model_dump(exclude_defaults=True))
    if key := next((key for key in given if key.startswith(keys)), None):
        owner = _METHOD_OF_SECTION.get(key.partition(".")[0]) if method == "sft" else None
        fix = f"Add --method {owner}, or leave it out." if owner else "Leave it out."
        raise InputError(f"The config sets {key}, which the method {method} does not use.", fix)


def _read_template(reference: str) -> str:
    path = Path(reference).expanduser()
    if reference.lower() == "chatml" and not path.exists():
        path = CHATML
    if path.is_file() or path.suffix.lower() == ".jinja":
        template: str | None = read_text(path)
    else:
        template = stored_template(tokenizer_folder(reference))
    if not template:
        raise InputError(f"{reference} has no chat template.", "Name a Jinja file, or an instruction-tuned model.")
    return template
