"""What `meshwright.load` gives for a diffusion run."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.models.imagen.drawing import Drawing

if TYPE_CHECKING:
    from meshwright.models.imagen.inference import Cascade


def sampling_settings(**flags: Any) -> dict[str, Any]:
    return {f"samples.{key}": value for key, value in flags.items() if value is not None}


class DiffusionModel:
    """Made by `meshwright.load`."""

    def __init__(self, cascade: "Cascade") -> None:
        self._cascade = cascade

    def draw(
        self,
        prompts: str | Sequence[str],
        *,
        out: str | Path | None = None,
        n: int = 1,
        seed: int | None = None,
        guidance: float | str | Sequence[float] | None = None,
        steps: int | str | Sequence[int] | None = None,
        sampler: str | None = None,
        negative: str | None = None,
    ) -> list[Drawing]:
        """As `meshwright.draw`."""
        settings = sampling_settings(guidance=guidance, steps=steps, sampler=sampler, negative=negative)
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._cascade.sampling_with(settings).draw(
            listed, n, seed, None if out is None else Path(out).expanduser()
        )
