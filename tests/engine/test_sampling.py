import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright import InputError
from meshwright.engine.request import Request, Sampling
from meshwright.engine.sampling import Settings, choose, penalise
from tests.support.references import require

ROWS, WIDTH, SPELLED = 400, 384, 300
CHOOSE = jax.jit(choose, static_argnums=3)
EVENLY = (np.arange(ROWS) + np.e - 2) / ROWS  # Irrational, so that none falls on an edge between equal chances.


def samples(logits, temperature, top_k=0, top_p=1.0, min_p=0.0, uniform=EVENLY, filter_first=False):
    """A row for each random number. The ids without text have the highest logits."""
    rows = np.tile(np.concatenate([logits, np.full(WIDTH - SPELLED, 50)]).astype(np.float32), (ROWS, 1))
    settings = np.broadcast_arrays(temperature, top_k, top_p, min_p, uniform, -1, 0, filter_first, 1, 0, 0, 0)
    return np.asarray(CHOOSE(rows, np.array(settings, np.float32), np.full((ROWS, 1), WIDTH), SPELLED).ids)


def penalties(*repetition_presence_frequency, prompt_length):
    return Settings(*np.array([*[0] * 8, *repetition_presence_frequency, prompt_length], np.float32)[:, None])


def by_sorting(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    probabilities = np.exp((logits[order] - logits.max()) / temperature)
    kept = (probabilities.cumsum() - probabilities < top_p * probabilities.sum()) & (probabilities >= min_p)
    order, probabilities = order[kept], probabilities[kept]
    if not top_k and top_p == 1:
        order, probabilities = np.sort(order), probabilities[np.argsort(order)]
    return order[np.searchsorted(probabilities.cumsum(), EVENLY * probabilities.sum(), side="right")]


@given(
    st.integers(0, 999),
    st.sampled_from([0.05, 0.7, 1.0, 3.0, 1e9]),
    st.sampled_from([0, 0, 1, 7, 299, 331]),
    st.sampled_from([1.0, 1.0, 0.901, 0.301, 1e-9]),
    st.sampled_from([0.0, 0.0, 0.05]),
)
def test_each_random_number_gives_the_token_that_sorting_would(seed, temperature, top_k, top_p, min_p):
    logits = 3 * np.random.default_rng(seed).standard_normal(SPELLED)
    settings = temperature, top_k, top_p, min_p
    ours, expected = samples(logits, *settings), by_sorting(logits, *settings)
    assert set(ours) <= set(np.argsort(-logits)[: top_k or None])
    assert (ours != expected).mean() <= 0.01


@given(
    st.integers(0, 999), st.sampled_from([0.3, 2.5]), st.sampled_from([0, 3, 50]), st.sampled_from([1.0, 0.901, 0.4])
)
def test_filtering_first_judges_both_filters_on_the_plain_distribution(seed, temperature, top_k, top_p):
    logits = 3 * np.random.default_rng(seed).standard_normal(SPELLED)
    plain = np.sort(np.exp(logits) / np.exp(logits).sum())[::-1]
    count = min(top_k or SPELLED, 1 + int((plain.cumsum() <= top_p).sum()))
    expected = by_sorting(logits, temperature, count if top_k or top_p < 1 else 0, 1.0, 0.0)
    assert (samples(logits, temperature, top_k, top_p, filter_first=True) != expected).mean() <= 0.01


def test_ties_extremes_and_the_ends_of_the_range():
    logits = np.full(SPELLED, -200.0)
    logits[[7, 130, 299]] = 0
    assert np.unique(samples(logits, 1, top_p=0.9), return_counts=True)[1].tolist() == [133, 133, 134]
    assert set(samples(logits, 1, uniform=np.arange(ROWS) % 2)) == {7, 299}
    assert set(samples(logits, 1, top_k=5, uniform=np.arange(ROWS) % 2)) == {7, 299}
    logits[130] = 1e-3
    assert set(samples(logits, 1e-30)) == set(samples(logits, 0)) == set(samples(logits, 1, min_p=1)) == {130}


def test_filters_and_the_repetition_penalty_match_transformers():
    torch, transformers = require("torch"), require("transformers")
    logits, history = np.random.default_rng(0).standard_normal((1, SPELLED), np.float32), np.arange(100)[None]
    expected = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.4),
            transformers.TemperatureLogitsWarper(0.6),
            transformers.TopKLogitsWarper(40),
            transformers.TopPLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.2),
        ]
    )(torch.tensor(history), torch.tensor(logits))
    penalised = penalise(logits, history, penalties(1.4, 0, 0, prompt_length=100))
    shares = np.bincount(samples(np.asarray(penalised)[0], 0.6, 40, 0.8, 0.2), minlength=SPELLED) / ROWS
    np.testing.assert_allclose(shares, expected.softmax(-1)[0], atol=1.01 / ROWS)


def test_presence_and_frequency_count_the_reply_alone():
    logits, history = np.array([[4, -4, 4, 4]], np.float32), np.array([[0, 1, 2, 2, 1, 4]])
    penalised = penalise(logits, history, penalties(2, 0.5, 0.25, prompt_length=2))
    assert penalised.tolist() == [[2, -8.75, 1, 4]]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Sampling(float("nan")),
        lambda: Sampling(1, min_p=1.1),
        lambda: Sampling(1, repetition_penalty=0),
        lambda: Sampling(1, frequency_penalty=float("inf")),
        lambda: Request([0], 1, stop=[""]),
        lambda: Request([0], 1, num_alternatives=21),
    ],
)
def test_settings_out_of_range_are_refused(make):
    with pytest.raises(InputError):
        make()
