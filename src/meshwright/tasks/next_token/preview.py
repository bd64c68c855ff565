"""A batch as text, with its trained tokens marked."""

import itertools
from typing import Any

import numpy as np

from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED
from meshwright.errors import InputError
from meshwright.tasks.next_token.setup import DecoderRecipe


def preview_batch(recipe: DecoderRecipe, step: int) -> dict[str, Any]:
    """Rows hold examples, and an example is a list of spans that are trained or not."""
    size, steps = recipe.config.batch_size or 0, recipe.config.steps or 0
    first = recipe.config.start.step + 1
    step = first if step == 1 else step
    if not first <= step <= steps:
        raise InputError(f"There is no step {step}.", f"Give {first} to {steps}.")
    rows, positions = [], np.arange((step - 1) * size, step * size)
    for (part, index), row in zip(recipe.corpus.locate(positions), recipe.corpus.training_rows(positions), strict=True):
        words = np.trim_zeros(row, "b")
        examples = []
        for example in np.split(words, np.flatnonzero(words & STARTS)[1:]):
            ids, flags, spans = (example & ID_BITS).tolist(), (example & TRAINED) != 0, []
            for start, stop in itertools.pairwise([0, *(np.flatnonzero(np.diff(flags)) + 1), len(ids)]):
                text = recipe.tokenizer.decode(ids[start:stop], after=ids[:start])
                spans.append({"text": text, "tokens": ids[start:stop], "trained": bool(flags[start])})
            examples.append(spans)
        rows.append(
            {
                "source": part.name,
                "row": index,
                "examples": examples,
                "padding": len(row) - len(words),
            }
        )
    return {"step": step, "rows": rows, "notes": recipe.notes}
