import os
from pathlib import Path

import pytest


@pytest.fixture
def check_kept():
    """Fails if a line of `released/NAME.txt` is not among today's. With MESHWRIGHT_TEST_PIN=1, adds the new ones."""

    def check(name, lines):
        file, today = Path(__file__).parent / "released" / f"{name}.txt", set(lines)
        if os.environ.get("MESHWRIGHT_TEST_PIN"):
            file.touch()
            file.write_text("".join(f"{line}\n" for line in sorted(today.union(file.read_text().splitlines()))))
        released = file.read_text().splitlines()
        assert released
        assert [line for line in released if line not in today] == []

    return check
