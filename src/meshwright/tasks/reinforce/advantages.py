"""From a step's rewards to what each reply counts for in the loss."""

import numpy as np

from meshwright.config.post_training import GrpoConfig

_EPSILON = 1e-4


def advantages_of(rewards: np.ndarray, settings: GrpoConfig) -> np.ndarray:
    """`rewards` has a row for each group. A reply without one, which is NaN there, gets no advantage."""
    scored = np.ma.masked_invalid(rewards)
    gaps = scored - scored.mean(1, keepdims=True)
    gaps[(scored.max(1) == scored.min(1)).filled(True)] = 0  # Exactly, which a mean may not give.
    if settings.scale_rewards != "none":
        spread = scored.std(1, ddof=1, keepdims=True) if settings.scale_rewards == "group" else scored.std(ddof=1)
        gaps = gaps / (spread + _EPSILON)
    return np.ma.filled(gaps, 0)


def token_shares(lengths: np.ndarray, max_tokens: int, settings: GrpoConfig) -> np.ndarray:
    """For each reply, the weight of one of its tokens."""
    if settings.loss == "dapo":
        return np.full(lengths.shape, 1 / lengths.sum())
    if settings.loss == "dr_grpo":
        return np.full(lengths.shape, 1 / (lengths.size * max_tokens))
    return 1 / (lengths.size * lengths)
