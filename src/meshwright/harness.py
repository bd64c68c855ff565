"""Importing this registers the model `meshwright` with lm-evaluation-harness.

`python -m meshwright.harness` is the harness's own command line, with that model known to it.
"""

from typing import Any

from lm_eval.api.registry import register_model

from meshwright import registry
from meshwright.evaluation.harness_model import DeployedLM


@register_model("meshwright")
class HarnessModel(DeployedLM):
    def __init__(
        self,
        pretrained: str,
        dtype: str | None = None,
        quantize: str | None = None,
        mesh: str | None = None,
        max_length: int | None = None,
        # The harness passes these to every model. The engine chooses its own batches.
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__(registry.deploy(pretrained, dtype=dtype, quantize=quantize, mesh=mesh), max_length)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
