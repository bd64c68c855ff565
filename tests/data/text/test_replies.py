import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from meshwright.data.text.packing import ID_BITS, TRAINED
from meshwright.data.text.replies import Group, RowShape, pack_groups, packed_length

ids = st.lists(st.integers(1, 3), min_size=1, max_size=30)
groups_of_replies = st.lists(st.tuples(ids, st.lists(ids, min_size=1, max_size=5)), min_size=1, max_size=12)


@given(groups_of_replies, st.integers(1, 3), st.booleans())
def test_every_sequence_comes_back_whole_from_its_row(drawn, spread, together):
    groups = []
    expected = {}
    for prompt, replies in drawn:
        replies = replies[: spread if together else None]
        sequences = [np.array([*prompt, *(each | TRAINED for each in reply)], np.uint32) for reply in replies]
        numbers = [len(expected) + each for each in range(len(sequences))]
        expected |= dict(zip(numbers, sequences, strict=True))
        groups.append(Group(sequences, {"number": numbers}))
    shape = RowShape(
        max(32, *(packed_length(each.sequences[: None if together else 1], spread > 1) for each in groups), 60), spread
    )
    batch = pack_groups(groups, shape, ["number"], together)

    assert batch["filled"].sum() == len(expected)
    for index, slot in np.argwhere(batch["filled"]):
        row = {name: each[index] for name, each in batch.items()}
        words = expected.pop(int(row["number"][slot]))
        own = np.flatnonzero(row["slots"] == slot)
        seen = row["sources"][row["segments"] == row["segments"][row["places"][own[0]]]]
        assert row["tokens"][seen].tolist() == (words[:-1] & ID_BITS).tolist()
        assert row["positions"][seen].tolist() == list(range(len(seen)))
        assert row["targets"][own].tolist() == (words[words >= TRAINED] & ID_BITS).tolist()
        assert row["sources"][row["places"][seen]].tolist() == seen.tolist()
    assert ((batch["slots"] >= 0) == (batch["mask"] > 0)).all()


def test_a_prompt_is_held_once_for_its_replies():
    sequences = [np.array([*range(1, 41), 50 + each | TRAINED, 2 | TRAINED], np.uint32) for each in range(8)]
    batch = pack_groups([Group(sequences, {})], RowShape(128, 3), [], together=False)
    assert len(batch["tokens"]) == 1 and np.count_nonzero(batch["tokens"]) == 39 + 8 * 2
