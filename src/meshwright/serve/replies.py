"""The bodies of replies, whole or streamed, as OpenAI defines them."""

import abc
import dataclasses
import math
import time
import uuid
from collections import defaultdict
from typing import Any

from meshwright.engine.detokenizer import spell_out
from meshwright.engine.request import Delta, Request, Token
from meshwright.serve.bodies import Body
from meshwright.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Reply(abc.ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: Body, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        self._body = body
        self._requests = requests
        self._tokenizer = tokenizer
        self._heading = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._pieces: dict[int, list[Delta]] = defaultdict(list)
        self._num_reused: dict[int, int] = {}
        self._num_generated = 0

    def _count(self, index: int, delta: Delta) -> None:
        self._num_reused.setdefault(index, delta.num_reused)
        self._num_generated += len(delta.tokens)

    def add(self, index: int, delta: Delta) -> None:
        """For the `whole` reply."""
        self._count(index, delta)
        self._pieces[index].append(delta)

    def chunk(self, index: int, delta: Delta) -> Json:
        """For a stream, which keeps no delta."""
        opens = index not in self._num_reused
        self._count(index, delta)
        return self._heading | {"object": self.chunk_object, "choices": [self._choice(index, delta, opens)]}

    def usage_chunk(self) -> Json:
        return self._heading | {"object": self.chunk_object, "choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._choice(index, Delta.joined(self._pieces[index]), True) for index in range(len(self._requests))]
        return self._heading | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        firsts = range(0, len(self._requests), self._body.n)
        prompt = sum(len(self._requests[index].prompt) for index in firsts)
        completion = self._num_generated
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_reused[index] for index in firsts)},
        }

    def _choice(self, index: int, delta: Delta, opens: bool) -> Json:
        content = self._content(index, delta, opens)
        return {"index": index, "logprobs": None, "finish_reason": delta.finish_reason} | content

    @abc.abstractmethod
    def _content(self, index: int, delta: Delta, opens: bool) -> Json: ...

    def _name(self, token: int) -> str:
        """OpenAI's name for a token: its text, or its bytes if they are not whole characters."""
        spelling = self._tokenizer.spell(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: Body, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._offsets: dict[int, int] = {}

    def _prompt(self, index: int, scores: list[Token]) -> list[Token]:
        ids = self._requests[index].prompt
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

    def _content(self, index: int, delta: Delta, opens: bool) -> Json:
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


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, index: int, delta: Delta, opens: bool) -> Json:
        message = {"role": "assistant", "content": delta.text} if opens else {"content": delta.text}
        content: Json = {"delta" if self._body.stream else "message": message}
        if self._body.num_alternatives is not None:
            entries = [
                self._entry(each.id, each.logprob)
                | {"top_logprobs": [self._entry(*other) for other in each.alternatives.items()]}
                for each in delta.tokens
            ]
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._tokenizer.spell(token))}
