"""Importing this registers the model `meshwright` with lm-evaluation-harness.

`python -m meshwright.harness` is the harness's own command line, with that model known to it.
"""

import meshwright.evaluation.harness_model  # noqa: F401

if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
