"""Tells from a message alone which module of JAX, Flax, Orbax, Optax, chex or Haiku raised it, in any release."""

import functools
import json
import re

from meshwright.diagnose.releases import FACTS

_FRAGMENT_WORDS = (6, 5, 4)
_WORDS_READ = 60


@functools.cache
def _modules() -> dict[str, str]:
    fragments = json.loads((FACTS / "wordings.json").read_text(encoding="utf-8"))
    return {fragment: module for module, listed in fragments.items() for fragment in listed}


def module_raising(message: str) -> str | None:
    words = re.findall("[a-z]+", message.lower())[:_WORDS_READ]
    for count in _FRAGMENT_WORDS:
        starts = range(len(words) - count + 1)
        # A shorter fragment opens its message. Elsewhere it may be an everyday phrase.
        for start in starts if count == _FRAGMENT_WORDS[0] else starts[:1]:
            if module := _modules().get(" ".join(words[start : start + count])):
                return module
    return None
