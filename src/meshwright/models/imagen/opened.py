"""What `meshwright.load` gives for a diffusion model."""

from collections.abc import Mapping, Sequence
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
        prompts: str | Sequence[str] | None = None,
        *,
        out: str | Path | None = None,
        n: int = 1,
        seed: int | None = None,
        guidance: float | str | Sequence[float] | None = None,
        steps: int | str | Sequence[int] | None = None,
        sampler: str | None = None,
        negative: str | None = None,
        init_image: Any = None,
        mask: Any = None,
        strength: float | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> list[Drawing]:
        """As `meshwright.draw`."""
        from meshwright.models.imagen.editing import Edit

        given = sampling_settings(guidance=guidance, steps=steps, sampler=sampler, negative=negative)
        cascade = self._cascade.sampling_with(given | dict(settings or {}))
        if prompts is None:
            cascade.check_needs_no_prompt()
        listed = [prompts or ""] if prompts is None or isinstance(prompts, str) else list(map(str, prompts))
        order = cascade.order(listed, n, seed, Edit.of(init_image, mask, strength))
        return cascade.draw(order, None if out is None else Path(out).expanduser())
