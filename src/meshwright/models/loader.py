"""Opens a model by its name, through whichever family recognises it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from meshwright.config.run import RunConfig
from meshwright.errors import InputError
from meshwright.models.family import ModelFamily
from meshwright.store.location import Location

Family = TypeVar("Family", bound=ModelFamily)


@dataclass(frozen=True)
class ModelLoader:
    families: Sequence[type[ModelFamily]]  # They are asked in this order.

    def family_of(self, location: Location) -> type[ModelFamily] | None:
        for family in self.families:
            if location.names_one_of(family.architectures):
                return family
        return next((family for family in self.families if family.recognises(location)), None)

    def open(self, wanted: type[Family], reference: str | Path, config: Any = None) -> Family:
        location = Location(reference, config)
        family = self.family_of(location) or wanted
        if not issubclass(family, wanted):
            raise InputError(f"{reference} is {family.what}, not {wanted.what}.", f"It works with {family.commands}.")
        return family.open(location, self)

    def builder(self, wanted: type[Family], config: RunConfig) -> type[Family]:
        return next(family for family in self.families if issubclass(family, wanted) and family.builds(config))

    def starting_model(self, wanted: type[Family], config: RunConfig) -> Family:
        """The model that a run begins with."""
        if config.model.path:
            model = self.open(wanted, config.model.path, getattr(config.model, "config", None))
        else:
            model = self.builder(wanted, config).fresh(config)
        return model.for_run(config)
