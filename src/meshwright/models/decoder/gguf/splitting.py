"""Finds which of llama.cpp's tokenizers cuts text as a tokenizer.json does.

llama.cpp reads no normaliser or pattern from the file. It has them in its code, and the file names one.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tokenizers

from meshwright.errors import InputError
from meshwright.io.terminal import counted

Json = Mapping[str, Any]
SPACE = "▁"  # SentencePiece's.
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letter: str = r"\p{L}", marks: str = "") -> str:
    return rf"{_CONTRACTION}|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # As tokenizer.json has them. Each cuts the pieces of the one before.
    ignores_merges: bool = False  # Whether a piece that is a token is taken whole.
    is_approximate: bool = False  # Whether llama.cpp's pattern knows the case of ASCII letters only.


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    "smollm": _PreTokenizer((_DIGIT, _GPT2)),  # Also llama.cpp's refact and starcoder.
    "llama-bpe": _PreTokenizer((_by_letters(_DIGITS),), ignores_merges=True),
    "dbrx": _PreTokenizer((_by_letters(_DIGITS),)),  # Also its glm4.
    "qwen2": _PreTokenizer((_by_letters(_DIGIT),)),
    "qwen35": _PreTokenizer((_by_letters(_DIGIT, r"[\p{L}\p{M}]", r"\p{M}"),)),
    "tekken": _PreTokenizer((_by_case(_DIGIT),), ignores_merges=True, is_approximate=True),
    "gpt-4o": _PreTokenizer((_by_case(_DIGITS, f"{_CONTRACTION}?"),), is_approximate=True),
    "deepseek-v3": _PreTokenizer(
        (
            _DIGITS,
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}


@dataclass
class Splitting:
    metadata: dict[str, Any]  # Without the prefix `tokenizer.ggml.`.
    notes: list[str] = field(default_factory=list)


def _refusal(what: str) -> InputError:
    return InputError(
        f"llama.cpp cannot cut text as this tokenizer does: {what}.",
        "Export with --format hf, or run the model with meshwright serve.",
    )


def describe_splitting(source: Json, architecture: str, chats_open_with_token: bool) -> Splitting:
    """`source` is tokenizer.json. Where llama.cpp can match only chats or only plain text, it is the chats."""
    model = source["model"]
    if model["type"] != "BPE":
        raise _refusal(f"it is a {model['type']} tokenizer, and only BPE can be exported")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix") or model.get("dropout"):
        raise _refusal("it marks the parts of words, or drops merges at random")
    if not model["merges"]:
        raise _refusal("it has no merges")
    normalisers = list(steps(source["normalizer"]))
    cutters = list(steps(source["pre_tokenizer"]))
    if any(step["type"] == "ByteLevel" for step in cutters):
        return _byte_level(source, normalisers, cutters)
    return _sentencepiece(source, normalisers + cutters, architecture, chats_open_with_token)


def steps(part: Json | None) -> Iterator[Json]:
    """Of a normaliser or a pre-tokenizer."""
    if part and part["type"] == "Sequence":
        for each in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from steps(each)
    elif part:
        yield part


def _byte_level(source: Json, normalisers: list[Json], cutters: list[Json]) -> Splitting:
    model = source["model"]
    patterns = tuple(pattern for step in cutters for pattern in _patterns(step))
    fitting = [name for name, each in _PRE_TOKENIZERS.items() if each.patterns == patterns]
    if not fitting:
        raise _refusal("it splits words by a pattern for which no counterpart is known")
    exact = [name for name in fitting if _PRE_TOKENIZERS[name].ignores_merges == model["ignore_merges"]]
    name = (exact or fitting)[0]
    splitting = Splitting({"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]})

    for step in normalisers:
        if step["type"] != "NFC":
            raise _refusal(f"it first rewrites text with the normaliser {step['type']}")
        splitting.notes.append(
            "llama.cpp does not normalise text to NFC as this tokenizer does, "
            "so it cuts a letter with a separate accent differently."
        )
    if _PRE_TOKENIZERS[name].is_approximate:
        splitting.notes.append(
            "llama.cpp approximates this tokenizer's pattern, "
            "so it may cut words differently at combining marks and at capitals outside ASCII."
        )
    if not exact and (count := _num_unreachable(source)):
        splitting.notes.append(
            f"This tokenizer has {counted(count, 'token')} that its merges do not lead to. "
            "llama.cpp will cut those words differently."
        )
    return splitting


def _patterns(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            raise _refusal("it puts a space before every text")
        case {"type": "ByteLevel"}:
            return [_GPT2] if step["use_regex"] else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "pattern": {"Regex": pattern}} if (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),  # It keeps only the matches, and the known patterns match everything.
        ):
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise _refusal(f"it has a {step['type']} step for which no counterpart is known")


def _num_unreachable(source: Json) -> int:
    model = source["model"]
    merging = tokenizers.models.BPE(model["vocab"], [tuple(pair) for pair in model["merges"]])
    return sum(len(merging.tokenize(token)) > 1 for token in _ordinary_tokens(source))


def _ordinary_tokens(source: Json) -> set[str]:
    return source["model"]["vocab"].keys() - {each["content"] for each in source["added_tokens"]} - BYTE_TOKENS


def _sentencepiece(source: Json, rewrites: list[Json], architecture: str, chats_open_with_token: bool) -> Splitting:
    model = source["model"]
    splitting = Splitting({"model": "llama", "pre": "default", "add_space_prefix": False})
    marks_spaces = False
    for step in rewrites:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                splitting.metadata["add_space_prefix"] = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Split", "pattern": {"String": " "}} if marks_spaces:
                pass  # Gemma's, which finds no space left to split at.
            case {"type": "Metaspace", "replacement": "▁"}:
                marks_spaces = True
                _follow_metaspace(splitting, step, model, chats_open_with_token)
            case _:
                raise _refusal(f"it has a {step['type']} step for which no counterpart is known")
    if not (marks_spaces and model["byte_fallback"] and model["vocab"].keys() >= BYTE_TOKENS):
        raise _refusal("it is neither byte-level nor SentencePiece's kind with a token for every byte")

    # Gemma 4 has a tokenizer of its own in llama.cpp, which follows the merges but cuts at every line's end first.
    spans_lines = any("\n" in token and token.strip("\n") for token in _ordinary_tokens(source))
    if architecture == "gemma4" and not (splitting.metadata["add_space_prefix"] or spans_lines):
        splitting.metadata |= {"model": "gemma4", "merges": [" ".join(pair) for pair in model["merges"]]}
        del splitting.metadata["pre"]
    elif count := _num_unlisted_merges(source):
        splitting.notes.append(
            "llama.cpp merges any two tokens that spell a third, and this tokenizer leaves "
            f"{counted(count, 'such pair')} apart, so some words may be cut differently."
        )
    return splitting


def _follow_metaspace(splitting: Splitting, step: Json, model: Json, chats_open_with_token: bool) -> None:
    """llama.cpp puts a space at the start and after every added token, whatever follows; or else nowhere."""
    scheme = step["prepend_scheme"]
    if scheme == "first" and chats_open_with_token:
        splitting.notes.append(
            "So that llama.cpp cuts chats as this tokenizer does, it adds no space before a text. "
            "Begin a plain prompt with one."
        )
    elif scheme != "never":
        splitting.metadata["add_space_prefix"] = True
        places = "after an added token, and before" if scheme == "first" else "before"
        splitting.notes.append(f"Unlike this tokenizer, llama.cpp adds a space {places} a text that begins with one.")
    if step["split"] and any(SPACE in token[1:] for token in model["vocab"]):
        splitting.notes.append("Unlike this tokenizer, llama.cpp merges across spaces, so it may cut text differently.")


def _num_unlisted_merges(source: Json) -> int:
    """A tokenizer that was converted from SentencePiece has none."""
    vocab = source["model"]["vocab"]
    listed = set(map(tuple, source["model"]["merges"]))
    pairs = ((token[:cut], token[cut:]) for token in _ordinary_tokens(source) for cut in range(1, len(token)))
    return sum(left in vocab and right in vocab and (left, right) not in listed for left, right in pairs)
