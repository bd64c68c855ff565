"""The routes of a language model."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from meshwright.engine.deployment import Deployment
from meshwright.engine.embedding import embedding_request
from meshwright.engine.prompts import Prepared
from meshwright.errors import InputError
from meshwright.serve.admission import unless_gone
from meshwright.serve.app import base_app, embeddings_reply
from meshwright.serve.bodies import (
    MAX_CHOICES,
    MAX_EMBEDDED,
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    StrictBody,
    TextEmbeddingsBody,
)
from meshwright.serve.guard import Access
from meshwright.serve.reading import CLIENT_LEFT, read_object, until_gone
from meshwright.serve.refusal import Refusal
from meshwright.serve.replies import ChatReply, CompletionReply, Json, Reply
from meshwright.serve.responses import ResponsesBody, ResponsesReply
from meshwright.serve.worker import RequestHandle, Worker

T = TypeVar("T")
# Adds routes to the app. The semaphore bounds how many requests are tokenised at once.
AddRoutes = Callable[[FastAPI, Deployment, Worker, asyncio.Semaphore], None]

_ROUTES = "POST /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings, /tokenize, /detokenize"


def build_app(
    deployment: Deployment, worker: Worker, name: str, access: Access, more_routes: Sequence[AddRoutes]
) -> FastAPI:
    def facts(adapter: str | None) -> Json:
        takes_chats = deployment.encoder(adapter).tokenizer.template_source is not None
        return {"max_model_len": worker.engine.context, "chat": takes_chats}

    adapters = {each: facts(each) | {"parent": name} for each in deployment.adapters}
    app = base_app(name, facts(None), _ROUTES, "language", access, worker.metrics, adapters)
    tokenising = asyncio.Semaphore(2)  # A long text takes a hundred times its size in memory.
    routes = _LanguageRoutes(deployment, worker, name, tokenising)
    for add_routes in more_routes:
        add_routes(app, deployment, worker, tokenising)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await routes.generate(request, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await routes.generate(request, ChatBody, ChatReply)

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await routes.generate(request, ResponsesBody, ResponsesReply)

    app.post("/v1/embeddings")(routes.embed)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    return app


@contextlib.contextmanager
def _refusing(param: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal.of(error, param) from error


async def _json(make: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: json.dumps(make())), media_type="application/json")


class _LanguageRoutes:
    def __init__(self, deployment: Deployment, worker: Worker, name: str, tokenising: asyncio.Semaphore) -> None:
        self._deployment = deployment
        self._worker = worker
        self._name = name
        self._tokenising = tokenising
        self._context = worker.engine.context
        self._watchers: set[asyncio.Task[None]] = set()

    def _adapter(self, body: StrictBody) -> str | None:
        """Without adapters any name will do. With them, a mistyped one would silently get the base model."""
        adapters = self._deployment.adapters
        if adapters and body.model not in ("", self._name, *adapters):
            names = ", ".join([self._name, *adapters])
            raise Refusal(
                404, f"There is no model {body.model[:80]!r}. Choose from: {names}.", "model_not_found", "model"
            )
        return body.model if body.model in adapters else None

    async def _tokenised(self, work: Callable[[], T], param: str) -> T:
        with _refusing(param):
            async with self._tokenising:
                return await asyncio.to_thread(work)

    async def _prepared(self, body: Body, context: int) -> list[Prepared]:
        adapter = self._adapter(body)

        def prepare() -> list[Prepared]:
            options = body.reply_options(adapter)
            return [self._deployment.prepare(each, options, context) for each in body.prompts]

        return await self._tokenised(prepare, body.prompt_key)

    async def generate(self, request: Request, body_type: type[Body], reply_type: Callable[..., Reply]) -> Response:
        body = body_type.parse(await read_object(request, self._context))
        with _refusing(body.prompt_key):
            count = len(body.prompts) * body.n
        most = min(MAX_CHOICES, self._worker.capacity)
        if count > most:
            raise Refusal(400, f"This asks for {count:,} completions, and the limit is {most}. Split it.", param="n")
        self._worker.check_room(count)
        prompts = await self._prepared(body, self._context)
        with _refusing():
            choices = body.requests(self._context)
            requests = [prompt.request(choice) for prompt in prompts for choice in choices]
        handle = self._worker.submit(requests)
        reply = reply_type(body, prompts, self._adapter(body) or self._name)
        watcher = asyncio.create_task(_cancel_on_leaving(request, handle))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            events = _events(handle, reply)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for index, delta in handle.deltas():
            reply.add(index, delta)
        return Response(status_code=CLIENT_LEFT) if handle.cancelled else await _json(reply.whole)

    async def embed(self, request: Request) -> Response:
        body = TextEmbeddingsBody.parse(await read_object(request, self._context))
        adapter = self._adapter(body)
        width = self._deployment.config.hidden_size
        if len(body.texts) > MAX_EMBEDDED:
            problem = f"This has {len(body.texts):,} inputs, and the limit is {MAX_EMBEDDED:,}. Split it."
            raise Refusal(400, problem, param="input")
        if (body.dimensions or 0) > width:
            raise Refusal(400, f"This model's vectors have only {width} dimensions.", param="dimensions")
        at_once = min(len(body.texts), self._worker.engine.max_running)
        self._worker.check_room(at_once)

        def prepare() -> list[Any]:
            return [
                embedding_request(self._deployment, each, body.pooling, adapter, self._context) for each in body.texts
            ]

        requests = await self._tokenised(prepare, "input")
        self._worker.check_room(at_once)
        vectors = await unless_gone(request, self._embeddings(requests, at_once))
        if vectors is None:
            return Response(status_code=CLIENT_LEFT)
        rows = np.array(vectors)[:, : body.dimensions]
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
        num_tokens = sum(len(each.prompt) for each in requests)
        return await _json(lambda: embeddings_reply(rows, body.encoding_format, adapter or self._name, num_tokens))

    async def _embeddings(self, requests: list[Any], at_once: int) -> list[Any]:
        """A batch at a time, so that a large request holds few places in the queue."""
        vectors: list[Any] = [None] * len(requests)
        for start in range(0, len(requests), at_once):
            handle = self._worker.admit(requests[start : start + at_once])
            try:
                async for index, delta in handle.deltas():
                    vectors[start + index] = delta.embedding
            finally:
                handle.cancel()
        return vectors

    async def tokenize(self, request: Request) -> Response:
        """Takes the body of a completion or of a chat. Its prompt may be longer than the context, to be measured."""
        given = await read_object(request, self._context)
        body = (ChatBody if "messages" in given else CompletionBody).parse(given)
        if len(body.prompts) > 1:
            raise Refusal(400, "This route takes one prompt.", param="prompt")
        (prepared,) = await self._prepared(body, context=2**31)
        return await _json(lambda: {"count": len(prepared.ids), "max_model_len": self._context, "tokens": prepared.ids})

    async def detokenize(self, request: Request) -> Response:
        body = DetokenizeBody.parse(await read_object(request, self._context))
        encoder = self._deployment.encoder(self._adapter(body))
        if problem := encoder.outside(body.tokens):
            raise Refusal(400, f"The list {problem[0]} {problem[1]}", param="tokens")
        text = await self._tokenised(lambda: encoder.tokenizer.decode(body.tokens), "tokens")
        return await _json(lambda: {"prompt": text})


async def _cancel_on_leaving(request: Request, handle: RequestHandle) -> None:
    try:
        await until_gone(request)
    finally:
        handle.cancel()


async def _events(handle: RequestHandle, reply: Reply) -> AsyncIterator[str]:
    if opening := reply.opening():
        yield opening
    try:
        async for index, delta in handle.deltas():
            if events := reply.events(index, delta):
                yield events
    except Refusal as refusal:
        yield reply.failure(refusal)
        return
    if not handle.cancelled:
        yield reply.closing()
