"""OpenAI's Responses API, without its stored state: items go in as a chat, and a reply comes out as items."""

import itertools
import uuid
from typing import Any

from pydantic import Field

from meshwright.engine.prompts import Prepared
from meshwright.engine.request import Delta
from meshwright.errors import InputError
from meshwright.serve.bodies import Conversing, Count, Objects
from meshwright.serve.refusal import Refusal
from meshwright.serve.replies import Json, Reply, event
from meshwright.text.messages import Message
from meshwright.text.replies.formats import as_json
from meshwright.text.replies.tools import Call

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # By the type of their item.


class ResponsesBody(Conversing):
    prompt_key = "input"

    input: str | Objects = Field(description="Give a text, or a list of items")
    instructions: str = ""
    max_output_tokens: Count | None = None
    text: Json = {}
    top_logprobs: int = Field(0, ge=0, le=0, description="Use /v1/chat/completions for log-probabilities")
    n: int = Field(1, ge=1, le=1, description="A response has one reply")

    @property
    def prompts(self) -> list[Any]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in items:
            _add_item(messages, item)
        return [messages]

    @property
    def num_alternatives(self) -> int | None:
        return None

    def _formats(self) -> dict[str, Any]:
        return super()._formats() | {"text.format": self.text.get("format")}

    def _most_tokens(self, context: int) -> int:
        return next(each for each in (self.max_output_tokens, self.max_tokens, context) if each is not None)


def _text_of(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    if not (
        isinstance(parts, list) and all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in parts)
    ):
        raise InputError("An item of the input has content that is not text.", "Send only text.")
    return "".join(each["text"] for each in parts)


def _add_item(messages: list[Message], item: Json) -> None:
    """A reply's reasoning, text and calls are items of their own, and become one message."""
    kind = item.get("type", "message")
    last = messages[-1] if messages else {}

    def reply(is_open: bool) -> Message:
        if not (last.get("role") == "assistant" and is_open):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    if kind == "message" and item.get("role") == "assistant":
        reply(not last.get("content"))["content"] = _text_of(item.get("content"))
    elif kind == "message" and item.get("role") in ("system", "developer") and last.get("role") == "system":
        last["content"] += "\n\n" + _text_of(item.get("content"))  # Most templates have a place for only one.
    elif kind == "message":
        messages.append({"role": item.get("role"), "content": _text_of(item.get("content"))})
    elif kind == "reasoning":
        reply(False)["reasoning_content"] = _text_of(item.get("content") or item.get("summary") or "")
    elif kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        reply(True).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": _text_of(item.get("output"))})
    else:
        fix = "Send message, reasoning, function_call and function_call_output items, each in full."
        raise InputError(f"The input has an item of the type {str(kind)[:80]!r}.", fix)


class ResponsesReply(Reply):
    """A whole reply is made as a stream is, and its events are dropped."""

    id_prefix = "resp_"
    _body: ResponsesBody

    def __init__(self, body: ResponsesBody, prompts: list[Prepared], model: str) -> None:
        super().__init__(body, prompts, model)
        self._output: list[Json] = []  # The finished items.
        self._item: Json | None = None
        self._texts: list[str] = []  # Of that item.
        self._status = "in_progress"
        self._numbers = itertools.count()
        self._events: list[str] = []

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._body.stream:
            data = {"type": kind, "sequence_number": next(self._numbers), **fields}
            self._events.append(f"event: {kind}\n{event(data)}")

    def _emitted(self) -> str:
        events, self._events = self._events, []
        return "".join(events)

    def _emit_in_item(self, kind: str, item: Json, **fields: Any) -> None:
        self._emit(f"response.{kind}", item_id=item["id"], output_index=len(self._output), **fields)

    def _begin(self, kind: str, prefix: str, **fields: Any) -> Json:
        self._end_text("completed")
        item = {"id": f"{prefix}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        return item

    def _end(self, item: Json) -> None:
        self._emit("response.output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _write(self, kind: str, text: str) -> None:
        if not (self._item and self._item["type"] == kind):
            if kind == "message":
                self._item = self._begin(kind, "msg", role="assistant", content=[])
            else:
                self._item = self._begin(kind, "rs", summary=[], content=[])
            self._emit_in_item("content_part.added", self._item, content_index=0, part=_part(kind, ""))
        self._texts.append(text)
        self._emit_in_item(f"{_PART_TYPES[kind]}.delta", self._item, content_index=0, delta=text, logprobs=[])

    def _end_text(self, status: str) -> None:
        if item := self._item:
            part = _part(item["type"], "".join(self._texts))
            self._emit_in_item(f"{part['type']}.done", item, content_index=0, text=part["text"], logprobs=[])
            self._emit_in_item("content_part.done", item, content_index=0, part=part)
            self._end(item | {"status": status, "content": [part]})
            self._item = None
            self._texts = []

    def _call(self, call: Call) -> None:
        name = call["function"]["name"]
        arguments = as_json(call["function"]["arguments"])
        item = self._begin("function_call", "fc", call_id=call["id"], name=name, arguments="")
        self._emit_in_item("function_call_arguments.delta", item, delta=arguments)
        self._emit_in_item("function_call_arguments.done", item, name=name, arguments=arguments)
        self._end(item | {"status": "completed", "arguments": arguments})

    def add(self, index: int, delta: Delta) -> None:
        parts = self._read(index, delta)
        for kind, text in (("reasoning", parts.reasoning), ("message", parts.content)):
            if text:
                self._write(kind, text)
        for call in parts.tool_calls:
            self._call(call)
        if delta.finish_reason:
            if not (self._item or self._output):
                self._write("message", "")
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            self._end_text(self._status)

    def whole(self) -> Json:
        body = self._body
        repeated = {"tools", "tool_choice", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        return {
            "id": self._heading["id"],
            "object": "response",
            "created_at": self._heading["created"],
            "model": self._heading["model"],
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": None if self._status == "in_progress" else self._response_usage(),
            "instructions": body.instructions or None,
            "text": {"format": {"type": "text"}} | body.text,
            "store": False,
            **body.model_dump(include=repeated),
        }

    def _response_usage(self) -> Json:
        usage = self._usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }

    def opening(self) -> str:
        for kind in ("response.created", "response.in_progress"):
            self._emit(kind, response=self.whole())
        return self._emitted()

    def events(self, index: int, delta: Delta) -> str:
        self.add(index, delta)
        return self._emitted()

    def closing(self) -> str:
        self._emit(f"response.{self._status}", response=self.whole())
        return self._emitted()

    def failure(self, refusal: Refusal) -> str:
        error = refusal.body["error"]
        self._emit("error", code=error["code"], message=error["message"], param=error["param"], error=error)
        return self._emitted()


def _part(kind: str, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text} | ({"annotations": []} if kind == "message" else {})
