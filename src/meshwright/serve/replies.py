"""The bodies of replies, whole or streamed, as OpenAI defines them."""

import abc
import dataclasses
import json
import math
import time
import uuid
from collections import Counter, defaultdict
from typing import Any

from meshwright.engine.detokenizer import spell_out
from meshwright.engine.prompts import Prepared
from meshwright.engine.request import Delta, Token
from meshwright.serve.bodies import Body
from meshwright.serve.refusal import Refusal
from meshwright.text.replies.formats import as_json
from meshwright.text.replies.parser import Parts

Json = dict[str, Any]


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class Reply(abc.ABC):
    """A stream is its `opening`, the `events` of each delta, and its `closing` or a `failure`."""

    id_prefix: str

    def __init__(self, body: Body, prompts: list[Prepared], model: str) -> None:
        self._body = body
        self._prompts = [each for each in prompts for _ in range(body.n)]  # For each choice.
        self._tokenizer = prompts[0].encoder.tokenizer
        self._heading = {"id": f"{self.id_prefix}{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._parsers = [each.new_parser() for each in self._prompts]
        self._num_reused: dict[int, int] = {}
        self._num_generated: Counter[int] = Counter()
        self._num_reasoning: dict[int, int] = {}

    def _read(self, index: int, delta: Delta) -> Parts:
        self._num_reused.setdefault(index, delta.num_reused)
        self._num_generated[index] += len(delta.tokens)
        parts = self._parsers[index].add(delta.text, is_last=delta.finish_reason is not None)
        if parts.reasoning:
            self._num_reasoning[index] = self._num_generated[index]
        return parts

    @abc.abstractmethod
    def add(self, index: int, delta: Delta) -> None:
        """For the `whole` reply."""

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> str:
        return ""

    @abc.abstractmethod
    def events(self, index: int, delta: Delta) -> str: ...

    @abc.abstractmethod
    def closing(self) -> str: ...

    def failure(self, refusal: Refusal) -> str:
        return event(refusal.body)

    def _usage(self) -> Json:
        firsts = range(0, len(self._prompts), self._body.n)
        prompt = sum(len(self._prompts[index].ids) for index in firsts)
        completion = self._num_generated.total()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_reused[index] for index in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(self._num_reasoning.values())},
        }


class ChoicesReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, prompts: list[Prepared], model: str) -> None:
        super().__init__(body, prompts, model)
        self._pieces: dict[int, list[tuple[Delta, Parts]]] = defaultdict(list)

    def add(self, index: int, delta: Delta) -> None:
        self._pieces[index].append((delta, self._read(index, delta)))

    def whole(self) -> Json:
        choices = []
        for index in range(len(self._prompts)):
            deltas, parts = zip(*self._pieces[index], strict=True)
            choices.append(self._choice(index, Delta.joined(deltas), Parts.joined(parts), True))
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def events(self, index: int, delta: Delta) -> str:
        opens = index not in self._num_reused
        choice = self._choice(index, delta, self._read(index, delta), opens)
        return event(self._heading | {"object": self.chunk_object, "choices": [choice]})

    def closing(self) -> str:
        usage = self._heading | {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        return (event(usage) if self._body.stream_options.include_usage else "") + "data: [DONE]\n\n"

    def _choice(self, index: int, delta: Delta, parts: Parts, opens: bool) -> Json:
        has_called = delta.finish_reason == "stop" and self._parsers[index].num_calls
        reason = "tool_calls" if has_called else delta.finish_reason
        return {"index": index, "logprobs": None, "finish_reason": reason} | self._content(index, delta, parts, opens)

    @abc.abstractmethod
    def _content(self, index: int, delta: Delta, parts: Parts, opens: bool) -> Json: ...

    def _name(self, token: int) -> str:
        """OpenAI's name for a token: its text, or its bytes if they are not whole characters."""
        spelling = self._tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Body, prompts: list[Prepared], model: str) -> None:
        super().__init__(body, prompts, model)
        self._offsets: dict[int, int] = {}

    def _prompt(self, index: int, scores: list[Token]) -> list[Token]:
        ids = self._prompts[index].ids
        given = self._body.prompts[index // self._body.n]
        texts = spell_out(self._tokenizer, ids)
        if isinstance(given, str):
            # The tokenizer may have put BOS, or a space, before what the client wrote.
            extra = len(spelled) - len(given) if (spelled := "".join(texts)).endswith(given) else 0
            for place, text in enumerate(texts[:2]):
                texts[place] = text[extra:]
                extra = max(0, extra - len(text))
        unscored = [Token(each, math.nan, {}) for each in ids[: len(ids) - len(scores)]]
        return [dataclasses.replace(token, text=text) for token, text in zip(unscored + scores, texts, strict=True)]

    def _content(self, index: int, delta: Delta, parts: Parts, opens: bool) -> Json:
        tokens = delta.tokens
        wanted = self._body.num_alternatives is not None
        if opens and (wanted or self._body.echoes):
            prompt = self._prompt(index, delta.scores)
            self._offsets[index] = 0 if self._body.echoes else sum(len(each.text) for each in prompt)
            tokens = prompt + tokens if self._body.echoes else tokens
        content: Json = {"text": "".join(each.text for each in tokens)}
        if not wanted:
            return content
        offsets = []
        for each in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(each.text)
        scored = [None if math.isnan(each.logprob) else each for each in tokens]
        content["logprobs"] = {
            "tokens": [self._name(each.id) for each in tokens],
            "token_logprobs": [each and each.logprob for each in scored],
            "top_logprobs": [each and self._top(each) for each in scored],
            "text_offset": offsets,
        }
        return content

    def _top(self, token: Token) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in (token.alternatives | {token.id: token.logprob}).items():
            top.setdefault(self._name(each), logprob)
        return top


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, index: int, delta: Delta, parts: Parts, opens: bool) -> Json:
        message: Json = {"role": "assistant", "content": parts.content} if opens else {"content": parts.content}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            message["content"] = parts.content or None
            message["tool_calls"] = self._calls(index, parts)
        content: Json = {"delta" if self._body.stream else "message": message}
        if self._body.num_alternatives is not None:
            entries = [
                self._entry(each.id, each.logprob)
                | {"top_logprobs": [self._entry(*other) for other in each.alternatives.items()]}
                for each in delta.tokens
            ]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _calls(self, index: int, parts: Parts) -> list[Json]:
        first = self._parsers[index].num_calls - len(parts.tool_calls)
        calls = []
        for number, call in enumerate(parts.tool_calls, first):
            function = call["function"] | {"arguments": as_json(call["function"]["arguments"])}
            calls.append(call | {"function": function} | ({"index": number} if self._body.stream else {}))
        return calls

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.spell(token))}
