"""A run's examples where all are held in memory: a part held out, and the rest in order."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np

from meshwright.config.language import DataConfig
from meshwright.data.order import Order, shuffled
from meshwright.data.text.reading import RecordReader
from meshwright.data.text.sources import TextSource, find_sources
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.terminal import working

T = TypeVar("T")


def read_all(source: TextSource, reader: Callable[[Account], RecordReader[T]], notes: list[str]) -> list[T]:
    """Adds to `notes` what was guessed or left out."""
    account = Account()
    account.merge(source.account)
    with working("Reading", source.name):
        examples = list(reader(account).read(source))
    if not examples:
        raise InputError(
            " ".join([f"{source.name} leaves no example.", *account.notes(source.name)]),
            "Check that it is the file you meant.",
        )
    notes += account.notes(source.name)
    return examples


class Records(Generic[T]):
    def __init__(
        self,
        data: DataConfig,
        read: Callable[[TextSource], list[T]],
        prompt_of: Callable[[T], bytes],
        most_held_out: int,
        seed: int,
    ) -> None:
        """Examples that have the same prompt are held out together, or not at all."""
        self.sources, self.validation_sources = find_sources(data)
        self._training = list(map(read, self.sources))
        given = self.validation_sources or [source.validation for source in self.sources if source.validation]
        self.held_out = [example for source in given for example in read(source)]
        if not given:
            self._hold_out(prompt_of, data.validation_fraction, most_held_out)
        self.training = [example for part in self._training for example in part]
        self._order = Order(list(map(len, self._training)), data.weights, seed)

    def _hold_out(self, prompt_of: Callable[[T], bytes], fraction: float, most: int) -> None:
        """Whatever the seed, so that runs can be compared. Every source keeps its first prompt to train on."""
        prompts = list(dict.fromkeys(prompt_of(example) for part in self._training for example in part))
        wanted = min(math.floor(round(fraction * len(prompts), 6)), most)
        chosen = {prompts[index] for index in shuffled(np.arange(wanted), len(prompts), "validation")}
        chosen -= {prompt_of(part[0]) for part in self._training if all(prompt_of(each) in chosen for each in part)}
        self.held_out = [each for part in self._training for each in part if prompt_of(each) in chosen]
        self._training = [[each for each in part if prompt_of(each) not in chosen] for part in self._training]

    def at(self, positions: Sequence[int] | np.ndarray) -> list[T]:
        """The training examples at these positions of endless epochs."""
        sources, indices = self._order(np.asarray(positions))
        return [self._training[source][index] for source, index in zip(sources, indices, strict=True)]

    def fingerprint(self, content_of: Callable[[T], bytes]) -> str:
        digest = hashlib.sha256()
        for example in (*self.training, *self.held_out):
            digest.update(hashlib.sha256(content_of(example)).digest())
        return digest.hexdigest()
