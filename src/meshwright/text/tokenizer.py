"""A model's tokenizer, its special tokens and its chat template, as transformers 4 or 5 saved them."""

import bisect
import contextlib
import datetime
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from meshwright.errors import InputError
from meshwright.io.files import read_optional_json, read_text
from meshwright.io.terminal import warn
from meshwright.text.blocks import BLOCK_CHARS, LONG_CHARS, cut_between_words, in_blocks
from meshwright.text.chat import ChatTemplate, Span
from meshwright.text.control_tokens import ControlTokens, LiteralEncoder
from meshwright.text.messages import Chat, Message

# GPT-2's alphabet writes each byte as a visible character: itself, or else the next one from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
CHATML = Path(__file__).with_name("chatml.jinja")
_SEAM_TOKENS = 4  # More than a cut between two blocks adds to a text.
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
    _template_class = ChatTemplate

    def __init__(self, folder: Path, template: str | None = None, base_folder: Path | None = None) -> None:
        """`template` replaces the folder's own chat template. An adapter's `base_folder` lists more stop tokens."""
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

        settings = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
            folder / "tokenizer_config.json"
        )
        model, generation = (read_optional_json(folder / name) for name in ("config.json", "generation_config.json"))
        self.generation_config = generation
        if base_folder:
            self.generation_config = read_optional_json(base_folder / "generation_config.json") | generation
        if self._add_listed_tokens(folder, settings, model.get("vocab_size")):
            self._source = self._backend.to_str()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self._special = {
            key: text
            for key, value in settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self._listed_stops = _as_ids(self.generation_config.get("eos_token_id")) + _as_ids(model.get("eos_token_id"))
        eos = self._find("eos_token", self._listed_stops)
        if eos is None:
            raise InputError(f"{folder} names no end-of-text token.", "Set eos_token in tokenizer_config.json.")
        self.eos: int = eos
        self.bos = self._find("bos_token", _as_ids(model.get("bos_token_id")))

        # Version 4 says whether a text starts with BOS in add_bos_token; version 5, only in tokenizer.json.
        probe = self._backend.encode("a")
        self.prefix: list[int] = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        self.suffix: list[int] = probe.ids[-1:] if probe.special_tokens_mask[-1:] == [1] else []  # Only for embedding.
        if settings.get("add_bos_token") is not None and self.bos is not None:
            self.prefix = [self.bos] if settings["add_bos_token"] else []
        self._backend.post_processor = None  # It would also trim the offsets that masks are made from.
        self.template_source = template or stored_template(folder)
        self._spellings: dict[int, bytes] = {}
        self._literal_encoders: dict[bool, LiteralEncoder] = {}

    def _add_listed_tokens(self, folder: Path, settings: dict[str, Any], num_embeddings: Any) -> bool:
        """Adds, as transformers does, the tokens that other files list and tokenizer.json lacks. Says if any were."""
        named = [value for key, value in settings.items() if key.endswith("_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = settings.get(key) or []
            named += more.values() if isinstance(more, dict) else more
        contents = (each.get("content") if isinstance(each, dict) else each for each in named)
        special = dict.fromkeys(each for each in contents if isinstance(each, str) and each)

        listed = {int(number): each for number, each in (settings.get("added_tokens_decoder") or {}).items()}
        for text, number in read_optional_json(folder / "added_tokens.json").items():
            listed.setdefault(int(number), {"content": text, "special": text in special})
        for text in special:
            if (number := self._backend.token_to_id(text)) is not None:
                listed.setdefault(number, {"content": text, "special": True})

        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        missing = {number: each for number, each in sorted(listed.items()) if each["content"] not in known}
        if isinstance(num_embeddings, int):  # The model could not read any others, so they are spelt out.
            missing = {number: each for number, each in missing.items() if number < num_embeddings}
        for number, each in missing.items():
            flags = {key: bool(each[key]) for key in _TOKEN_FLAGS if key in each}
            self._backend.add_tokens([tokenizers.AddedToken(each["content"], **flags)])
            if (found := self._backend.token_to_id(each["content"])) != number:
                warn(f"{folder} lists the token {each['content']!r} as {number}. As in transformers, it gets {found}.")
        return bool(missing)

    def _find(self, key: str, fallback: Sequence[int]) -> int | None:
        """The id of a special token, whose text is then known to chat templates too."""
        found = self._backend.token_to_id(self._special[key]) if key in self._special else None
        if found is None:
            found = next((each for each in fallback if 0 <= each < self.vocab_size), None)
        if found is not None:
            self._special[key] = self._backend.id_to_token(found)
        return found

    @property
    def source(self) -> str:
        """Its tokenizer.json, with the tokens that other files list."""
        return self._source

    def parts(self) -> dict[str, Any]:
        """Those of `source` that cut text, with all that an old file leaves out filled in."""
        return json.loads(self._backend.to_str())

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

    def has_vocabulary_of(self, other: "Tokenizer") -> bool:
        return self._source == other._source or self._backend.get_vocab() == other._backend.get_vocab()

    def spells_like(self, other: "Tokenizer") -> bool:
        """Whether they cut text alike, but for their added tokens."""
        return self._backend.get_vocab(with_added_tokens=False) == other._backend.get_vocab(with_added_tokens=False)

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        if self.template_source is None:
            raise InputError(
                "This model has no chat template, so it cannot read messages.",
                "Use its instruction-tuned release, or train it with one: --set data.chat_template=FILE_OR_MODEL",
            )
        return self._template_class(self.template_source, self._special, list(self.added_tokens))

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of those that are more than white space, by their text."""
        added = self._backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.content.strip()}

    @functools.cached_property
    def turn_tokens(self) -> dict[str, int]:
        """Empty without a chat template that works."""
        try:
            return self.chat.turn_tokens
        except InputError:
            return {}

    @property
    def turn_openings(self) -> list[str]:
        """The tokens that show a chat to go on. BOS is one only if it opens every turn, as in SmolLM2."""
        special = self._special.values()
        tokens = (token for token, count in self.turn_tokens.items() if token not in special or count >= 3)
        return [token for token in tokens if token != self.eos_text]

    @functools.cached_property
    def control(self) -> ControlTokens:
        """The tokens that only a chat template may write."""
        special = (token.content for token in self._backend.get_added_tokens_decoder().values() if token.special)
        return ControlTokens({text for text in (*special, *self.turn_tokens) if text.strip()})

    def prepared(self, chat: Chat, allow_special_tokens: bool) -> Chat:
        """Ready for the template. Unless they are allowed, control tokens in it will be tokenised as text."""
        chat = self.chat.adapted(chat)
        if allow_special_tokens:
            return chat
        try:
            return Chat(*self.control.masked([chat.messages, chat.tools, dict(chat.variables)]))
        except RecursionError as error:
            raise InputError("the chat is nested too deeply.", "Simplify it.") from error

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

    def encode_end(self, text: str, num_tokens: int) -> list[int]:
        """The last tokens of a text, for which only enough of its end is read."""
        size = BLOCK_CHARS
        while len(ids := self.encode(text[-size:])) < num_tokens + BLOCK_CHARS // 64 and size < len(text):
            size *= 2
        return ids[-num_tokens:]

    def render_prompt(self, chat: Chat, allow_special_tokens: bool = False) -> str:
        """A chat up to the start of the next reply, for `encode_rendered`."""
        return self.chat.render(self.prepared(chat, allow_special_tokens), prompt=True, day=datetime.datetime.now())

    def encode_rendered(self, text: str, opening: bool = True) -> list[int]:
        """The template alone decides about BOS."""
        text.encode()  # Half a character is refused here, in words.
        return self._with_offsets([text], opening)[0][0]

    def encode_chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
    ) -> list[int]:
        return self.encode_rendered(
            self.render_prompt(Chat(list(messages), None, variables or {}), allow_special_tokens)
        )

    def is_longer(self, text: str, num_tokens: int) -> bool:
        """Whether a long text surely has more tokens than that. It stops reading as soon as it knows."""
        counts = (
            len(self.encode_rendered(block, False)) - _SEAM_TOKENS for block in cut_between_words(in_blocks(text))
        )
        return len(text) > BLOCK_CHARS and any(total > num_tokens for total in itertools.accumulate(counts))

    def _with_offsets(self, texts: Sequence[str], opening: bool) -> list[tuple[list[int], list[tuple[int, int]]]]:
        backend = self._backend if opening else self._continuing
        masked = list(map(self.control.has_mask, texts))
        if any(masked) and opening not in self._literal_encoders:
            self._literal_encoders[opening] = LiteralEncoder(backend, self.control)
        plain = iter(backend.encode_batch([text for text, has_mask in zip(texts, masked, strict=True) if not has_mask]))
        results = []
        for text, has_mask in zip(texts, masked, strict=True):
            if has_mask:
                results.append(self._literal_encoders[opening].encode(text))
            else:
                encoding = next(plain)
                results.append((encoding.ids, encoding.offsets))
        return results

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

    def encode_in_blocks(self, text: str, spans: Sequence[Span]) -> Iterator[tuple[list[int], np.ndarray]]:
        """As `encode_marked`, for a text of any length."""
        start = 0
        for block in cut_between_words(in_blocks(text)) if len(text) > LONG_CHARS else [text]:
            stop = start + len(block)
            inside = [(max(first, start), min(last, stop)) for first, last in spans if first <= stop and last >= start]
            yield from self.encode_marked(
                [(block, [(first - start, last - start) for first, last in inside])], not start
            )
            start = stop

    def encode_marked(
        self, texts: Sequence[tuple[str, Sequence[Span]]], opening: bool = True
    ) -> list[tuple[list[int], np.ndarray]]:
        """For each text its ids, and which of them spell its spans, exactly."""
        results = []
        encodings = self._with_offsets([text for text, _ in texts], opening)
        for (text, spans), (ids, offsets) in zip(texts, encodings, strict=True):
            edges = [edge for span in spans for edge in span]
            cuts = [bisect.bisect_left(offsets, (edge, 0)) for edge in edges]
            if any(cut and offsets[cut - 1][1] > edge for cut, edge in zip(cuts, edges, strict=True)):
                # A token straddles an edge. Encoding the parts apart is also what generating will see.
                parts = [
                    self._with_offsets([text[start:stop]], opening and not start)[0][0]
                    for start, stop in itertools.pairwise([0, *edges, len(text)])
                ]
                ids = [each for part in parts for each in part]
                cuts = np.cumsum([len(part) for part in parts[:-1]]).tolist()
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
            self._spellings[token] = self._as_bytes(token, self.decode([token], after=[self.eos]))
        return self._spellings[token]

    def spell_all(self) -> list[bytes]:
        start = len(self.decode([self.eos]))
        pairs = [[self.eos, token] for token in range(self.vocab_size)]
        texts = self._backend.decode_batch(pairs, skip_special_tokens=False)
        return [self._as_bytes(token, text[start:]) for token, text in enumerate(texts)]

    def _as_bytes(self, token: int, text: str) -> bytes:
        if "\ufffd" not in text:
            return text.encode()
        name = self._backend.id_to_token(token) or ""
        if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(_BYTE_OF[each] for each in name) if _BYTE_OF.keys() >= set(name) else text.encode()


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
