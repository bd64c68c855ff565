"""Which model a command means, when a mesh-transformer-jax config can name it too."""

from meshwright.config.load import read_mtj_config
from meshwright.errors import InputError


def model_name(model: str | None, config: str | None) -> str:
    if model is not None:
        return model
    if config is None:
        raise InputError("The command needs a MODEL.", "Name one, such as HuggingFaceTB/SmolLM2-135M, or add --config.")
    return read_mtj_config(config).location
