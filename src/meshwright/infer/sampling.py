"""Draws the next token. It runs in NumPy, as XLA sorts a vocabulary slowly on a CPU."""

import math
from dataclasses import dataclass

import numpy as np

from meshwright.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """Temperature applies first, then top-k, then top-p. Temperature 0 takes the likeliest token."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.temperature) and self.temperature >= 0):
            raise InputError(f"The temperature is {self.temperature}.", "Give 0 for the likeliest text, or more.")
        if self.top_k < 0:
            raise InputError(f"top-k is {self.top_k}.", "Give a number of tokens, or 0 for all.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}.", "Give a share above 0 and at most 1.")

    def draw(self, logprobs: np.ndarray, random: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logprobs.argmax())
        filtered = self.top_k or self.top_p < 1
        ids = np.argsort(-logprobs, kind="stable")[: self.top_k or None] if filtered else np.arange(len(logprobs))
        with np.errstate(over="ignore"):
            totals = np.exp((logprobs[ids].astype(np.float64) - logprobs.max()) / self.temperature).cumsum()
        totals = totals[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return int(ids[np.searchsorted(totals, random.random() * totals[-1], side="right")])
