"""The kinds of value that settings take."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NUMBER = BeforeValidator(_not_a_switch)
ANY_CASE = BeforeValidator(_lower)
Count = Annotated[int, Field(gt=0, lt=2**31), NUMBER]
Whole = Annotated[int, Field(ge=0, lt=2**31), NUMBER]
Positive = Annotated[float, Field(gt=0), NUMBER]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
Share = Annotated[float, Field(ge=0, lt=1), NUMBER]
Texts = Annotated[list[str], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


LATEST_READING = 2


class DataSection(Section):
    """What the data of every recipe has."""

    path: Annotated[Texts, Field(min_length=1)]
    validation_path: Texts = []
    splits: bool | None = None  # Whether names such as train and test mean splits.
    # The rules by which files become examples. A run keeps those that it began with; data/v1 holds the first.
    reading: Annotated[int, Field(ge=1, le=LATEST_READING), NUMBER] = LATEST_READING
