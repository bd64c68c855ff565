"""Takes secrets and the user's home folder out of text that is meant to be shared."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

_SECRET_NAME = (
    r"[\w.-]{0,60}(?:token|secret|passw|credential|(?:api|access|private)[_-]?key|[_-]key\b|auth)[\w.-]{0,60}"
)
_PATTERNS = (
    re.compile(rf"(?<![\w.-])({_SECRET_NAME}=|--{_SECRET_NAME} )[^\s&]+", re.IGNORECASE),
    re.compile(r"(://)[^/\s@]+(?=@)"),
    re.compile(r"(Bearer )\S+"),
    re.compile(r"\b()(?:hf_|ghp_|github_pat_|sk-|AKIA|AIza|ya29\.)[\w.-]{12,}"),
)
_SHORTEST_SECRET = 6


def redactor(variables: Mapping[str, str]) -> Callable[[str], str]:
    """The value of any variable with a secret's name goes wherever it turns up."""
    values = [value for name, value in variables.items() if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE)]

    def redact(text: str) -> str:
        for value in sorted(values, key=len, reverse=True):
            text = text.replace(value, "[removed]") if len(value) >= _SHORTEST_SECRET else text
        for pattern in _PATTERNS:
            text = pattern.sub(r"\1[removed]", text)
        return text

    return redact


def without_home(text: str) -> str:
    return re.sub(rf"{re.escape(str(Path.home()))}(?![\w.-])", "~", text) if len(Path.home().parts) > 1 else text
