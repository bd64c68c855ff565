"""Batches of judged replies. A step's examples are packed together, into as few rows as they need."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshwright.data.text.packing import ID_BITS
from meshwright.data.text.preferences import Judged
from meshwright.data.text.records import Records
from meshwright.data.text.replies import Group, pack_groups, prompt_length
from meshwright.io.terminal import listed
from meshwright.parallel.feed import HostBatch
from meshwright.store.run_folder import TRAINING_SET
from meshwright.tasks.preference.task import MISMATCHED, Preference
from meshwright.training.batches import Batches


def _content(example: Judged) -> bytes:
    return b"".join(each.tobytes() for each in example.sequences) + bytes(example.labels)


class PreferenceBatches(Batches):
    def __init__(self, task: Preference, records: Records[Judged], held_out: Sequence[Judged]) -> None:
        assert task.config.batch_size
        self._task = task
        self._records = records
        self._batch_size = task.config.batch_size
        self._rows_of_step = functools.lru_cache(2)(self._pack_step)
        self._held_out = self._packed(held_out)
        num_rows = len(self._held_out["tokens"])
        if task.surveys:
            self._held_out = task.blank(num_rows) | self._held_out
        self.validation_sets = {"validation_loss": range(num_rows)} if num_rows else {}

    def origin(self) -> dict[str, str]:
        return {"data": self._records.fingerprint(_content), TRAINING_SET: str(len(self._records.training))}

    def training(self, positions: np.ndarray) -> HostBatch:
        if not len(positions):
            return self._task.blank(0)
        step = int(positions[0]) // self._batch_size
        return {name: rows[positions % self._batch_size] for name, rows in self._rows_of_step(step).items()}

    def validation(self, positions: np.ndarray) -> HostBatch:
        return {name: rows[positions] for name, rows in self._held_out.items()}

    def _pack_step(self, step: int) -> HostBatch:
        examples = self._records.at(range(step * self._batch_size, (step + 1) * self._batch_size))
        rows = self._packed(examples, self._batch_size)
        if not self._task.surveys:
            return rows
        others = [self._mismatched(example, examples[index - 1]) for index, example in enumerate(examples)]
        return rows | {MISMATCHED + name: each for name, each in self._packed(others, self._batch_size).items()}

    def _mismatched(self, example: Judged, other: Judged) -> Judged:
        (own,), (theirs,) = example.sequences, other.sequences
        words = np.concatenate([own[: prompt_length(own)], theirs[prompt_length(theirs) :]])
        return example._replace(sequences=(words[: (self._task.config.data.seq_len or 0) + 1],))

    def _packed(self, examples: Sequence[Judged], num_rows: int | None = None) -> HostBatch:
        groups = [Group(each.sequences, {"label": each.labels}) for each in examples]
        return pack_groups(groups, self._task.rows, self._task.values, together=True, num_rows=num_rows)

    def describe(self, positions: range) -> str:
        return listed([each.place for each in self._records.at(positions)])

    def preview(self, positions: np.ndarray) -> dict[str, Any]:
        return {"prompts": list(map(self._shown, self._records.at(positions)))}

    def _shown(self, example: Judged) -> dict[str, Any]:
        decode = self._task.model.tokenizer.decode
        start = min(map(prompt_length, example.sequences))
        prompt = (example.sequences[0][:start] & ID_BITS).tolist()
        replies = [
            {"label": "chosen" if label else "rejected", "text": decode((words[start:] & ID_BITS).tolist(), prompt)}
            for words, label in zip(example.sequences, example.labels, strict=True)
        ]
        return {"place": example.place, "prompt": decode(prompt), "replies": replies}
