"""Packing, shuffling, mixing and holding out."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshwright.config.language import DataConfig
from meshwright.data.order import Order, shuffled
from meshwright.data.text.corpus import Corpus
from meshwright.data.text.packing import ID_BITS, STARTS, TRAINED, pack, unpack
from meshwright.data.text.sources import find_source
from meshwright.text import blocks
from meshwright.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.reading import pieces, read
from tests.support.steps import cpus, planner


@given(st.lists(st.integers(2, 17), min_size=1, max_size=400))
def test_packing_keeps_every_piece_whole_and_once(lengths):
    made = [
        np.r_[STARTS | np.uint32(number), np.full(size - 1, TRAINED | np.uint32(number))]
        for number, size in enumerate(lengths, 1)
    ]
    batch = unpack(np.array(list(pack(made, 17))))
    trained = batch["mask"] > 0
    assert (batch["tokens"] == batch["targets"])[trained].all()
    found = sorted(zip(batch["targets"][trained].tolist(), batch["positions"][trained].tolist(), strict=True))
    assert found == [(number, at) for number, size in enumerate(lengths, 1) for at in range(size - 1)]
    assert len(trained) <= 2 * sum(lengths) / 17 + 1


@pytest.mark.parametrize("style", ["bytes", "metaspace", "prepend"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_streamed_document_trains_each_token_of_the_whole_once(tmp_path, monkeypatch, style, bos):
    monkeypatch.setattr(blocks, "BLOCK_CHARS", 50)
    tokenizer = Tokenizer(tiny.save_tokenizer(tmp_path / "model", style=style, bos=bos))
    text = "  " + tiny.prose(300).replace("bell ", "bell   ").replace("a lamp", "a\n\nlamp")
    (tmp_path / "a.txt").write_text(text)
    rows = pieces(read(tmp_path / "a.txt", tokenizer, seq_len=19))
    assert np.concatenate([row[row & TRAINED != 0] & ID_BITS for row in rows]).tolist() == [
        *tokenizer.encode(text)[1:],
        tiny.EOS,
    ]
    assert all((row[0] & ID_BITS == tiny.BOS) == bos for row in rows)


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_a_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed)) == list(range(size))


def test_a_shuffle_is_even():
    firsts = Counter(int(shuffled(np.arange(1), 5, seed)[0]) for seed in range(2000))
    assert all(330 < firsts[row] < 470 for row in range(5))


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.05, 10)), min_size=2, max_size=4), st.integers(0, 10**9))
def test_a_mix_has_its_weights_over_any_stretch(sources, start):
    sizes, weights = zip(*sources, strict=True)
    order = Order(sizes, weights, 0)
    np.testing.assert_allclose(
        np.bincount(order(np.arange(start, start + 1000))[0]), 1000 * np.divide(weights, sum(weights)), atol=4
    )
    chosen, rows = order(np.arange(3000))
    for source, size in enumerate(sizes):
        first_epoch = rows[chosen == source][:size]
        assert len(set(first_epoch)) == len(first_epoch)


def test_devices_read_disjoint_shares_that_make_up_each_epoch():
    """Any process can read any position, so a restart on other hosts (here: meshes) needs no saved state."""
    order, seen = Order([10, 14], None, 0), []

    def reader(positions):
        sources, rows = order(positions)
        seen.append((10 * sources + rows).tolist())
        return unpack(np.zeros((len(positions), 9), np.uint32))

    for step, devices in enumerate([4, 4, 2, 2, 4, 4]):
        plan = planner(tiny.LLAMA, 8, 8, {"mesh": f"data={devices}"}, cpus(devices))
        program = plan.program(plan.candidates[0])
        program.place(reader, range(8 * step, 8 * step + 8), program.num_micro_batches)
    assert {len(share) for share in seen} == {2, 4}
    first, second = np.concatenate(seen).reshape(2, 24).tolist()
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second


@pytest.mark.parametrize("seed", [0, 1])
def test_held_out_rows_are_never_trained_on(tokenizer, story, tmp_path, seed):
    (tmp_path / "b.txt").write_text(tiny.prose(300, seed=5))
    sources = [find_source(str(each)) for each in (story, tmp_path / "b.txt")]
    corpus = Corpus(DataConfig(path="unread", validation_fraction=0.2), sources, [], tokenizer, 16, seed)
    rows = [
        *corpus.training_sequences(np.arange(corpus.num_sequences)),
        *corpus.validation_sequences(np.arange(corpus.num_validation_sequences)),
    ]
    assert Counter(row.tobytes() for row in rows) == Counter(
        row.tobytes() for part in corpus.parts for row in part.sequences
    )
    assert corpus.num_validation_sequences == pytest.approx(0.2 * len(rows), abs=1)
