"""The kinds of value that settings take."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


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
_SINCE_SECOND_READING = (
    *("splits", "quoted", "labels", "ignore"),
    *("chat", "system", "roles", "chat_template_kwargs", "allow_special_tokens"),
)


class DataSection(Section):
    """What the data of every recipe has."""

    path: Annotated[Texts, Field(min_length=1)]
    validation_path: Texts = []
    splits: bool | None = None  # Whether names such as train and test mean splits.
    quoted: bool | None = None  # Whether quotation marks enclose the cells of a table.
    # The rules by which files become examples. A run keeps those that it began with; data/v1 holds the first.
    reading: Annotated[int, Field(ge=1, le=LATEST_READING), NUMBER] = LATEST_READING

    @model_validator(mode="after")
    def _known_to_its_reading(self) -> Self:
        changed = self.model_dump(exclude_defaults=True) if self.reading == 1 else {}
        if later := [name for name in _SINCE_SECOND_READING if name in changed]:
            raise ValueError(f"has the setting {later[0]}, which needs a new run with data.reading={LATEST_READING}")
        return self
