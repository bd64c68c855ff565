"""A tokenizer as GGUF metadata: its tokens, those that open and end a text, and its chat template."""

import contextlib
import enum
import json
from dataclasses import dataclass, field
from typing import Any

from meshwright.errors import InputError
from meshwright.io.terminal import counted, listed
from meshwright.models.decoder.gguf.splitting import BYTE_TOKENS, SPACE, Json, describe_splitting, steps
from meshwright.text.messages import Chat
from meshwright.text.tokenizer import Tokenizer

# Tokens that end a reply in llama.cpp whatever the file says. It has keys for only three others.
_KNOWN_STOPS = frozenset(
    ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|call|>", "<end_of_turn>", "<eos>")
)
# In a model named "phi3", all added tokens but these swallow the white space after them. It needs `</s>` too.
_PHI3_UNSTRIPPED = frozenset(("<unk>", "<s>", "<|endoftext|>"))


class _TokenType(enum.IntEnum):
    NORMAL = 1
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class GgufVocabulary:
    metadata: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    added_bos: str = ""  # The token that llama.cpp puts before every prompt.
    stops: list[str] = field(default_factory=list)


def describe_vocabulary(tokenizer: Tokenizer, vocab_size: int, architecture: str) -> GgufVocabulary:
    """`vocab_size` is the model's, which may have rows that no token uses."""
    if tokenizer.folder is None:
        return GgufVocabulary({"tokenizer.ggml.model": "none"})
    source = tokenizer.parts()
    chat = _sample_chat(tokenizer)
    splitting = describe_splitting(source, architecture, chat.startswith(tuple(tokenizer.added_tokens)))
    notes = splitting.notes
    tokens = _tokens(source, vocab_size, notes)
    values = {**splitting.metadata, "tokens": tokens, "token_type": _types(source, tokens)}
    if values["model"] != "gpt2":
        values["scores"] = _scores(source, tokens)
    if source["model"]["unk_token"] in tokens:
        values["unknown_token_id"] = tokens.index(source["model"]["unk_token"])

    if max(tokenizer.eos, tokenizer.opening, *tokenizer.prefix) >= vocab_size:
        raise _too_many_tokens(tokenizer.vocab_size, vocab_size)
    bos = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.opening
    adds_bos = _adds_bos(tokenizer, tokens[bos], chat, values["model"], notes)
    values |= {"bos_token_id": bos, "add_bos_token": adds_bos, "add_eos_token": False}
    stops = [each for each in tokenizer.stop_ids if 0 <= each < vocab_size]
    values |= _stop_keys(tokenizer.eos, stops, tokens, notes)
    values["eos_token_ids"] = stops  # Only Ollama reads this one.

    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    metadata |= _stripping(source, notes)
    if tokenizer.template_source:
        metadata["tokenizer.chat_template"] = _with_special_tokens(tokenizer, tokens[bos])
    return GgufVocabulary(metadata, notes, tokens[bos] if adds_bos else "", [tokens[each] for each in stops])


def _sample_chat(tokenizer: Tokenizer) -> str:
    with contextlib.suppress(InputError):
        return tokenizer.render_prompt(Chat([{"role": "user", "content": "Hello"}]))
    return ""


def _too_many_tokens(num_tokens: int, vocab_size: int) -> InputError:
    return InputError(
        f"The tokenizer has {num_tokens:,} tokens, and the model has embeddings for only {vocab_size:,}.",
        "Export with the tokenizer that the model was trained with.",
    )


def _tokens(source: Json, vocab_size: int, notes: list[str]) -> list[str]:
    by_id = {number: text for text, number in source["model"]["vocab"].items()}
    if max(by_id) >= vocab_size:
        raise _too_many_tokens(max(by_id) + 1, vocab_size)
    by_id |= {each["id"]: each["content"] for each in source["added_tokens"]}
    if beyond := [text for number, text in by_id.items() if number >= vocab_size]:
        notes.append(f"Left out {counted(len(beyond), 'added token')} without an embedding: {listed(beyond)}.")
    return [by_id.get(number, f"[unused row {number}]") for number in range(vocab_size)]


def _types(source: Json, tokens: list[str]) -> list[int]:
    model = source["model"]
    types = dict.fromkeys(model["vocab"], _TokenType.NORMAL)
    for each in source["added_tokens"]:
        text = each["content"]
        if each["special"]:
            types[text] = _TokenType.CONTROL
        elif not (SPACE in text and text in types):  # Gemma's runs of spaces, which llama.cpp would print as marks.
            types[text] = _TokenType.USER_DEFINED
    if model["byte_fallback"]:
        types |= dict.fromkeys(BYTE_TOKENS, _TokenType.BYTE)
    return [int(types.get(text, _TokenType.UNUSED)) for text in tokens]


def _scores(source: Json, tokens: list[str]) -> list[float]:
    """llama.cpp's SentencePiece first makes the token with the highest score, where BPE makes the earliest merge."""
    merges = source["model"]["merges"]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _adds_bos(tokenizer: Tokenizer, bos: str, chat: str, model: str, notes: list[str]) -> bool:
    """llama.cpp has one switch for plain prompts and for chats, whose BOS we leave to the template."""
    is_wanted = bool(tokenizer.prefix) and (not chat or chat.startswith(bos))
    if model == "gemma4" and not is_wanted:
        notes.append(f"llama.cpp begins every prompt for Gemma 4 with {bos}, which this tokenizer does not.")
        return True
    if tokenizer.prefix and not is_wanted:
        notes.append(f"The chat template writes no {bos} first, so llama.cpp adds none. Begin a plain prompt with it.")
    return is_wanted


def _stop_keys(eos: int, stops: list[int], tokens: list[str], notes: list[str]) -> dict[str, int]:
    others = sorted((each for each in stops if each != eos), key=lambda each: tokens[each] in _KNOWN_STOPS)
    keys = dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), (eos, *others), strict=False))
    if missed := [tokens[each] for each in others if each not in keys.values() and tokens[each] not in _KNOWN_STOPS]:
        notes.append(f"GGUF has room for three stop tokens. Give llama.cpp the others as stop words: {listed(missed)}.")
    return keys


def _stripping(source: Json, notes: list[str]) -> dict[str, str]:
    """GGUF has no place for an added token's flags, and llama.cpp guesses Phi 3's from the model's name."""
    added = source["added_tokens"]
    texts = {each["content"] for each in added}
    as_phi3 = any(each["rstrip"] for each in added) and texts >= {*_PHI3_UNSTRIPPED, "</s>"}
    prepends = any(step["type"] == "Prepend" for step in steps(source["normalizer"]))

    def differs(token: Json) -> bool:
        strips = as_phi3 and token["content"] not in _PHI3_UNSTRIPPED
        needs_space = token["normalized"] and prepends  # The token's own text gets a space before it too.
        return token["rstrip"] != strips or token["lstrip"] or token["single_word"] or needs_space

    if different := [each["content"] for each in added if differs(each)]:
        notes.append(f"llama.cpp treats the white space beside these tokens differently: {listed(different)}.")
    return {"general.name": "phi3"} if as_phi3 else {}


def _with_special_tokens(tokenizer: Tokenizer, bos: str) -> str:
    """llama.cpp gives a template only `bos_token` and `eos_token`, so any others that it reads are set in it."""
    source = tokenizer.template_source or ""
    given = {"bos_token": bos, "eos_token": tokenizer.eos_text}
    ours = {"bos_token": "", **tokenizer.special_tokens}
    missing = {name: text for name, text in ours.items() if tokenizer.chat.mentions(name) and given.get(name) != text}
    settings = (f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n" for name, text in missing.items())
    return "".join(settings) + source
