"""Turns prompts into what a stage reads: a text's vectors, the number of a class, or nothing."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meshwright.errors import InputError, suggest
from meshwright.parallel.feed import HostBatch

# None is a prompt that has been dropped, for classifier-free guidance.
ReadPrompts = Callable[[Sequence[str | None]], HostBatch]


def no_prompts(prompts: Sequence[str | None]) -> HostBatch:
    return {}


def text_batch(vectors: Mapping[str | None, np.ndarray], length: int, prompts: Sequence[str | None]) -> HostBatch:
    width = next(iter(vectors.values())).shape[1]
    batch: HostBatch = {
        "text": np.zeros((len(prompts), length, width), np.float16),
        "words": np.ones(len(prompts), np.int32),
    }
    for row, prompt in enumerate(prompts):
        batch["text"][row, : len(vectors[prompt])] = vectors[prompt]
        batch["words"][row] = len(vectors[prompt])
    return batch


class ClassTable:
    """If the table has a row after those of the named classes, that stands for no class."""

    def __init__(self, names: Sequence[str], num_rows: int) -> None:
        self.names = names
        self.has_no_class = num_rows > len(names)
        numbers = {name: index for index, name in enumerate(names)}
        self._numbers = {name.casefold(): index for name, index in numbers.items()} | numbers

    def find(self, prompt: str | None) -> int | None:
        if not prompt:
            return len(self.names) if self.has_no_class else None
        return self._numbers.get(prompt, self._numbers.get(prompt.strip().casefold()))

    def __call__(self, prompts: Sequence[str | None]) -> HostBatch:
        for prompt in prompts:
            if self.find(prompt) is None:
                problem = f"{prompt[:80]!r} is not one" if prompt else "none was named"
                fix = suggest(prompt or "", self.names) if self.names else "Give no prompt."
                raise InputError(f"The model's prompt is one of its {len(self.names):,} classes, and {problem}.", fix)
        return {"classes": np.array([self.find(prompt) for prompt in prompts], np.int32)}
