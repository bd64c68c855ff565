"""The Modelfile from which Ollama makes a model that chats as ours does."""

import datetime

from meshwright.models.decoder.gguf.turns import Turns, find_turns
from meshwright.models.decoder.gguf.vocabulary import GgufVocabulary
from meshwright.text.tokenizer import Tokenizer

_ESCAPES = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}  # Three plain quotes would end the Modelfile's TEMPLATE.


def describe_for_ollama(weights_file: str, tokenizer: Tokenizer, vocabulary: GgufVocabulary) -> tuple[str, list[str]]:
    """The Modelfile's text, and notes on where Ollama will differ."""
    lines = [f"FROM ./{weights_file}"]
    notes: list[str] = []
    if not tokenizer.template_source:
        lines.append("TEMPLATE {{ .Prompt }}")
    elif turns := find_turns(tokenizer.chat, datetime.datetime.now()):
        lines.append(f'TEMPLATE """{_go_template(turns, vocabulary.added_bos)}"""')
        notes += turns.notes
    else:
        notes.append(
            "The chat template does not write every turn alike, so the Modelfile has no TEMPLATE. "
            "llama.cpp does not need one; for Ollama, write it by hand."
        )
    # A parameter has no escapes. A token that cannot be written here still stops a reply by its id.
    lines += [f'PARAMETER stop "{each}"' for each in vocabulary.stops if each.isprintable() and '"' not in each]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's default would change even a greedy reply.
    return "\n".join(lines) + "\n", notes


def _go_template(turns: Turns, added_bos: str) -> str:
    """A chat that ends with the assistant's message is continued, as Ollama's own templates have it."""
    opening = _literal(turns.opening.removeprefix(added_bos))
    before_system = _literal(turns.before_system.removeprefix(added_bos))
    lines = [
        '{{- $previous := "" }}',
        "{{- if .System }}" + before_system + "{{ .System }}" + _literal(turns.after_system),
        "{{- else }}" + opening,
        "{{- end }}",
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}',
        '{{- if eq $previous "assistant" }}' + _literal(turns.after_reply) + "{{ end }}",
        "{{- .Content }}{{ $previous = .Role }}",
        '{{- else if eq .Role "assistant" }}' + _literal(turns.before_reply),
        "{{- .Content }}{{ $previous = .Role }}",
        "{{- end }}",
        "{{- end }}",
        '{{- if ne $previous "assistant" }}' + _literal(turns.prompt) + "{{ end }}",
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """As a Go string, in which braces are not actions and white space is not trimmed."""
    escaped = (_ESCAPES.get(each) or (each if each.isprintable() else rf"\U{ord(each):08x}") for each in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
