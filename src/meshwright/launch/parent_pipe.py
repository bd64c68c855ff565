"""Ends a host's process with its launcher, however that ends: the launcher holds its standard input open."""

import os
import threading

PARENT_PIPE = "MESHWRIGHT_LIFELINE"


def end_with_launcher() -> None:
    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait, name="meshwright-parent-pipe", daemon=True).start()
