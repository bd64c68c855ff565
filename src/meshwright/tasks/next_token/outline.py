"""A run's model and loss from its config alone, without reading data or weights."""

from meshwright.compat.mtj.layout import decoder_config
from meshwright.compat.mtj.task import MtjObjective
from meshwright.config import Config, revised
from meshwright.models.decoder.family import FreshModel
from meshwright.models.decoder.hub_config import read_config, text_config
from meshwright.store.sources import blueprint_for, open_model, tokenizer_folder
from meshwright.tasks.next_token.batches import DEFAULT_BATCH_SIZE, DEFAULT_SEQ_LEN, check_seq_len
from meshwright.tasks.next_token.setup import lora_targets
from meshwright.tasks.next_token.task import NextToken
from meshwright.text.tokenizer import Tokenizer


def outline(config: Config) -> tuple[Config, NextToken, str]:
    """The config with the choices that a run on an accelerator would make, its objective, and the model's name."""
    model = config.model
    if config.mtj:
        decoder = decoder_config(config.mtj)
    elif model.path:
        decoder = open_model(model.path, model.config).config
    elif "vocab_size" in (model.architecture or {}):
        decoder = read_config(text_config(model.architecture or {}), "model.architecture")
    else:
        decoder = FreshModel(model.architecture or {}, Tokenizer(tokenizer_folder(str(model.tokenizer))), 0).config
    check_seq_len(config, decoder)
    seq_len = config.data.seq_len or min(DEFAULT_SEQ_LEN, decoder.max_positions)
    choices = {
        "batch_size": config.batch_size or DEFAULT_BATCH_SIZE,
        "lora.targets": lora_targets(config.lora, decoder.gated_mlp),
        "lora.alpha": config.lora.alpha or 2 * config.lora.rank or None,
        "compute.scan": config.compute.scan is not False,
    }
    config = revised(config, choices)
    blueprint = blueprint_for(decoder, config)
    objective = MtjObjective(blueprint, config, config.mtj) if config.mtj else NextToken(blueprint, seq_len, config)
    return config, objective, model.path or (model.architecture or {})["model_type"]
