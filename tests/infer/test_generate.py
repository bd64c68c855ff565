from collections import Counter

import numpy as np
import pytest

import meshwright
from meshwright import InputError
from meshwright.infer.sampling import Sampling
from tests.support import tiny

ODDS = np.array([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1), ODDS),
        (Sampling(0.5), ODDS**2),
        (Sampling(1, top_k=3), [0, 0.5, 0.15, 0.25]),
        (Sampling(1, top_p=0.6), [0, 0.5, 0, 0.25]),
        (Sampling(1e-320), [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_right_distribution(sampling, expected):
    random = np.random.default_rng(0)
    drawn = Counter(sampling.draw(np.log(ODDS), random) for _ in range(5000))
    np.testing.assert_allclose(
        [drawn[token] / 5000 for token in range(4)], np.divide(expected, sum(expected)), atol=0.02
    )
    assert set(drawn) == set(np.flatnonzero(expected))


def test_a_seed_repeats_and_the_context_ends_a_text(llama):
    model = meshwright.load(llama)
    one, again, other = (model.generate("a lamp", max_tokens=12, seed=seed) for seed in (1, 1, 2))
    assert one == again != other
    at_the_end = model.generate([9] * 125, max_tokens=10**9, temperature=0)
    assert (len(at_the_end.tokens), at_the_end.finish_reason) == (3, "length")


def test_generating_on_a_mesh_changes_nothing(gpt2):
    alone, spread = (
        meshwright.load(gpt2, mesh=mesh, cpu_devices=8).generate("a", max_tokens=6, seed=0)
        for mesh in (None, "fsdp=2,model=4")
    )
    assert alone.tokens == spread.tokens


def test_trap_18_rows_without_text_are_never_drawn(tmp_path):
    gptj = tiny.GPT2 | {"model_type": "gptj", "rotary_dim": 4}
    model = meshwright.load(tiny.save_model(tmp_path, gptj, edit=lambda weights: weights["head_bias"][-58:].fill(30)))
    spelled = tiny.VOCAB_SIZE - 6
    assert model.logprobs("a")[-1].argmax() >= spelled
    for temperature in (0, 1):
        assert max(model.generate("a", max_tokens=20, temperature=temperature, seed=0).tokens) < spelled
    with pytest.raises(InputError, match=f"token id {tiny.VOCAB_SIZE}"):
        model.generate([5, tiny.VOCAB_SIZE])


def test_traps_4_and_6_an_overfitted_model_stops_by_itself(llama, tmp_path):
    records = [{"prompt": "who lit", "completion": " the keeper"}, {"messages": tiny.chat("what", "a lamp")}]
    tiny.finetune(
        llama,
        tiny.write_jsonl(tmp_path / "a.jsonl", records),
        tmp_path / "run",
        steps=60,
        lr=1e-2,
        seq_len=64,
        batch_size=1,
    )
    model = meshwright.load(tmp_path / "run")
    results = [model.generate(each, temperature=0) for each in ("who lit", tiny.chat("what"))]
    assert [(each.text, each.finish_reason) for each in results] == [(" the keeper", "stop"), ("a lamp", "stop")]
