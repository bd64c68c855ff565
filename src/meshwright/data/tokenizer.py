"""A model's tokenizer, its special tokens and its chat template, as transformers 4 or 5 saved them."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from meshwright.data.chat import ChatTemplate, Span
from meshwright.errors import InputError
from meshwright.files import read_optional_json, read_text

# GPT-2's alphabet writes each byte as a visible character: itself, or else the next one from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


def _as_ids(value: Any) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int)]


def stored_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    settings = read_optional_json(folder / "chat_template.json") | read_optional_json(folder / "tokenizer_config.json")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


class Tokenizer:
    def __init__(self, folder: Path, template: str | None = None) -> None:
        """`template` takes the place of the folder's own chat template."""
        self.folder: Path | None = folder
        path = folder / "tokenizer.json"
        if not path.exists():
            raise InputError(
                f"{folder} has no tokenizer.json.",
                "Save the tokenizer there with transformers.",
            )
        self._source = read_text(path)
        try:
            self._backend = _plain_backend(self._source)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{path} is not a tokenizer ({error}).", "Fetch it again.") from error
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        settings = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
            folder / "tokenizer_config.json"
        )
        model, generation = (read_optional_json(folder / name) for name in ("config.json", "generation_config.json"))
        self._special = {
            key: text
            for key, value in settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self._listed_stops = _as_ids(generation.get("eos_token_id")) + _as_ids(model.get("eos_token_id"))
        eos = self._find("eos_token", self._listed_stops)
        if eos is None:
            raise InputError(f"{folder} names no end-of-text token.", "Set eos_token in tokenizer_config.json.")
        self.eos: int = eos
        self.bos = self._find("bos_token", _as_ids(model.get("bos_token_id")))

        # Version 4 says whether a text starts with BOS in add_bos_token; version 5, only in tokenizer.json.
        probe = self._backend.encode("a")
        self.prefix: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        if settings.get("add_bos_token") is not None and self.bos is not None:
            self.prefix = [self.bos] if settings["add_bos_token"] else []
        self._backend.post_processor = None  # It would also trim the offsets that masks are made from.
        self.template_source = template or stored_template(folder)
        self._spellings: dict[int, bytes] = {}

    def _find(self, key: str, fallback: Sequence[int]) -> int | None:
        """The id of a special token, whose text is then known to chat templates too."""
        found = self._backend.token_to_id(self._special[key]) if key in self._special else None
        if found is None:
            found = next((each for each in fallback if 0 <= each < self.vocab_size), None)
        if found is not None:
            self._special[key] = self._backend.id_to_token(found)
        return found

    @property
    def special_tokens(self) -> dict[str, str]:
        return dict(self._special)

    @property
    def opening(self) -> int:
        """What a text follows when there is nothing before it."""
        return self.eos if self.bos is None else self.bos

    @property
    def eos_text(self) -> str:
        return self._special["eos_token"]

    @functools.cached_property
    def fingerprint(self) -> str:
        described = [self._source, self.prefix, self._special, self.template_source]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        if self.template_source is None:
            raise InputError(
                "This model has no chat template, so it cannot read messages.",
                "Use its instruction-tuned release, or train it with one: --set data.chat_template=FILE_OR_MODEL",
            )
        added = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        return ChatTemplate(self.template_source, self._special, [text for text in added if text.strip()])

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a reply: those that the model lists, and the one that its template writes."""
        stops = [*self._listed_stops, self.eos]
        with contextlib.suppress(InputError):
            stops.append(self._backend.token_to_id(self.chat.end_of_turn))
        return list(dict.fromkeys(stops))

    @functools.cached_property
    def _continuing(self) -> Any:
        """The tokenizer for the middle of a text, where SentencePiece must not add its opening space."""
        parts = json.loads(self._source)
        adjusted = {key: _without_opening_space(parts.get(key)) for key in ("normalizer", "pre_tokenizer")}
        if all(parts.get(key) == value for key, value in adjusted.items()):
            return self._backend
        return _plain_backend(json.dumps(parts | adjusted | {"post_processor": None}))

    def with_prefix(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def encode(self, text: str) -> list[int]:
        """A text from its start, with one BOS if the model expects one."""
        return self.with_prefix(self.encode_many([text], opening=True)[0])

    def encode_chat(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        """A chat up to the start of the next reply. The template alone decides about BOS."""
        text = self.chat.render(messages, prompt=True)
        text.encode()  # Half a character is refused here, in words.
        return self.encode_many([text], opening=True)[0]

    def encode_many(self, texts: Sequence[str], *, opening: bool) -> list[list[int]]:
        """On all cores, and without BOS. `opening` says whether these start their documents."""
        if not texts:
            return []
        return [each.ids for each in (self._backend if opening else self._continuing).encode_batch_fast(texts)]

    def encode_passages(self, passages: Sequence[Any]) -> list[list[int]]:
        """Each has a `text`, and says whether it `opens` its document."""
        encoded = {
            opening: iter(self.encode_many([each.text for each in passages if each.opens == opening], opening=opening))
            for opening in (True, False)
        }
        return [next(encoded[each.opens]) for each in passages]

    def encode_marked(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[tuple[list[int], np.ndarray]]:
        """For each text its ids, and which of them spell its spans, exactly."""
        results = []
        for (text, spans), whole in zip(texts, self._backend.encode_batch([text for text, _ in texts]), strict=True):
            ids, offsets = whole.ids, whole.offsets
            edges = [edge for span in spans for edge in span]
            cuts = [bisect.bisect_left(offsets, (edge, 0)) for edge in edges]
            if any(cut and offsets[cut - 1][1] > edge for cut, edge in zip(cuts, edges, strict=True)):
                # A token straddles an edge. Encoding the parts apart is also what generating will see.
                parts = [
                    (self._continuing if start else self._backend).encode(text[start:stop]).ids
                    for start, stop in itertools.pairwise([0, *edges, len(text)])
                ]
                ids, cuts = (
                    [each for part in parts for each in part],
                    np.cumsum([len(part) for part in parts[:-1]]).tolist(),
                )
            marked = np.zeros(len(ids), bool)
            for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
                marked[start:stop] = True
            results.append((ids, marked))
        return results

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text that `ids` add to `after`. Without that context SentencePiece drops an opening space."""
        before, whole = (
            self._backend.decode([int(each) for each in part], skip_special_tokens=False)
            for part in (after, [*after, *ids])
        )
        return whole[len(before if whole.startswith(before) else before.rstrip("\ufffd")) :]

    def spell(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text. They may be part of a character."""
        if token not in self._spellings:
            text, name = self.decode([token], after=[self.eos]), self._backend.id_to_token(token) or ""
            if "\ufffd" in text and re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                self._spellings[token] = bytes.fromhex(name[3:5])
            elif "\ufffd" in text and _BYTE_OF.keys() >= set(name):
                self._spellings[token] = bytes(_BYTE_OF[each] for each in name)
            else:
                self._spellings[token] = text.encode()
        return self._spellings[token]


def _plain_backend(source: str) -> Any:
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_truncation()
    backend.no_padding()
    return backend


def _without_opening_space(part: Any) -> Any:
    if isinstance(part, list):
        return [each for each in map(_without_opening_space, part) if each is not None]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return None
    if part.get("type") == "Metaspace":
        return {key: value for key, value in part.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    if part.get("type") == "ByteLevel":
        return part | {"add_prefix_space": False}
    return {key: _without_opening_space(value) for key, value in part.items()}
