"""A mesh-transformer-jax run's data: its records in their order, and the start of each validation set."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.compat.mtj.config import MtjConfig
from meshwright.compat.mtj.record_rows import RecordFile, RecordRows
from meshwright.config.language import LanguageConfig
from meshwright.data.text.sources import find_records
from meshwright.errors import InputError


def training_files(config: LanguageConfig) -> list[Path]:
    return [path for name in config.data.path for path in find_records(name)]


def loader_position(state: Any, files: Sequence[Path], batch_size: int, place: str) -> tuple[int, int]:
    """The file and the record at which the original's loader, with this saved state, would go on."""
    if state is None:
        return 0, 0
    used, batch = (state.get(key) if isinstance(state, dict) else None for key in ("used", "file_idx"))
    if not (isinstance(used, list) and type(batch) is int and 0 <= (batch + 1) * batch_size < 2**31):
        raise InputError(f"{place}: train_loader should hold `used` and `file_idx`.", "Correct it, or delete it.")
    # Files are known by their names, as they may have moved out of the bucket.
    names = [str(each).rpartition("/")[2] for each in used]
    if names != [file.name for file in files[: len(names)]]:
        raise InputError(
            f"{place} says that {', '.join(names[:5])} had been read, and the index does not start with those files.",
            "List them first and in that order, or delete train_loader there to start at the index's first record.",
        )
    return (len(names), (batch + 1) * batch_size) if len(names) < len(files) else (0, 0)


class RecordCorpus:
    has_chats = False

    def __init__(self, config: LanguageConfig, mtj: MtjConfig, files: Sequence[Path]) -> None:
        assert config.steps and config.batch_size
        start = config.start
        self._width = mtj.seq + 1

        def opened(paths: Sequence[Path]) -> list[RecordFile]:
            return [RecordFile(path, mtj.seq, mtj.n_vocab) for path in paths]

        self.files = opened([*files[start.file :], *files[: start.file]])
        self._first_position = start.step * config.batch_size
        wanted = config.steps * config.batch_size - self._first_position
        self.training = RecordRows(self.files, wanted, start.record and min(start.record, len(self.files[0])))

        names = list(mtj.val_set) if len(mtj.val_set) == len(config.data.validation_path) else None
        most = mtj.val_batches * int(mtj.micro_batch_size * mtj.val_batch_multiplier)
        self._validation: list[tuple[range, RecordRows]] = []
        self.validation_sets: Mapping[str, range] = {}
        self.num_validation_sequences = 0
        for number, index in enumerate(config.data.validation_path if most else ()):
            rows = RecordRows(opened(find_records(index)), most)
            positions = range(self.num_validation_sequences, self.num_validation_sequences + min(most, rows.num_rows))
            self._validation.append((positions, rows))
            self.validation_sets = {**self.validation_sets, (names[number] if names else Path(index).stem): positions}
            self.num_validation_sequences = positions.stop

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(file.digest for file in self.files).encode()).hexdigest()

    def locate(self, positions: np.ndarray) -> list[tuple[RecordFile, int]]:
        return self.training.locate(positions - self._first_position)

    def training_sequences(self, positions: np.ndarray) -> np.ndarray:
        return self._stacked(self.training.read(positions - self._first_position))

    def validation_sequences(self, positions: np.ndarray) -> np.ndarray:
        """`positions` ascend."""
        parts = [
            rows.read(positions[(positions >= span.start) & (positions < span.stop)] - span.start)
            for span, rows in self._validation
        ]
        return self._stacked([row for part in parts for row in part])

    def _stacked(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.array(rows, np.uint32).reshape(-1, self._width)
