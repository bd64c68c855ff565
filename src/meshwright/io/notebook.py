"""Progress in a notebook: one line of the cell's output, which is redrawn in place."""

import contextlib
import html
import time
from collections.abc import Callable, Iterator
from typing import Any

_REDRAW_INTERVAL_S = 0.5


@contextlib.contextmanager
def notebook_bar(total: float | None, lasting: bool, delay_s: float) -> Iterator[Callable[[float, str], None]]:
    """Yields `update(done, text)`. Without a `total`, the bar only shows that work goes on."""
    from IPython.display import display

    handle: Any = None
    due = time.monotonic() + delay_s
    latest: dict[str, str] = {}

    def draw() -> None:
        nonlocal handle
        if handle is None:
            handle = display(latest, raw=True, display_id=True)
        else:
            handle.update(latest, raw=True)

    def update(done: float, text: str) -> None:
        nonlocal due, latest
        amount = "" if total is None else f' value="{done}" max="{total}"'
        latest = {"text/html": f"<progress{amount}></progress> <code>{html.escape(text)}</code>", "text/plain": text}
        if time.monotonic() >= due:
            due = time.monotonic() + _REDRAW_INTERVAL_S
            draw()

    try:
        yield update
    finally:
        if not lasting:
            latest = {"text/html": "", "text/plain": ""}
        if latest and (lasting or handle):
            draw()
