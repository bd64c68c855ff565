"""The routes of a language model."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError
from meshwright.serve.app import base_app
from meshwright.serve.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from meshwright.serve.guard import Access
from meshwright.serve.reading import CLIENT_LEFT, read_object, until_gone
from meshwright.serve.refusal import Refusal
from meshwright.serve.replies import ChatReply, CompletionReply, Reply
from meshwright.serve.worker import RequestHandle, Worker

# Adds routes to the app. The semaphore bounds how many requests are tokenised at once.
AddRoutes = Callable[[FastAPI, Deployment, Worker, asyncio.Semaphore], None]


def build_app(
    deployment: Deployment, worker: Worker, name: str, access: Access, more_routes: Sequence[AddRoutes]
) -> FastAPI:
    facts = {"max_model_len": worker.engine.context, "chat": deployment.tokenizer.template_source is not None}
    app = base_app(name, facts, "POST /v1/completions, POST /v1/chat/completions", "language", access, worker.metrics)
    tokenising = asyncio.Semaphore(2)  # A long text takes a hundred times its size in memory.
    completions = _Completions(deployment, worker, name, tokenising)
    for add_routes in more_routes:
        add_routes(app, deployment, worker, tokenising)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await completions.answer(request, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await completions.answer(request, ChatBody, ChatReply)

    return app


class _Completions:
    def __init__(self, deployment: Deployment, worker: Worker, name: str, tokenising: asyncio.Semaphore) -> None:
        self._deployment = deployment
        self._worker = worker
        self._name = name
        self._tokenising = tokenising
        self._context = worker.engine.context
        self._watchers: set[asyncio.Task[None]] = set()

    async def answer(self, request: Request, body_type: type[Body], reply_type: type[Reply]) -> Response:
        body = body_type.parse(await read_object(request, self._context))
        count = len(body.prompts) * body.n
        most = min(MAX_CHOICES, self._worker.capacity)
        if count > most:
            raise Refusal(400, f"This asks for {count:,} completions, and the limit is {most}. Split it.", param="n")
        self._worker.check_room(count)
        try:
            async with self._tokenising:
                prompts = await asyncio.to_thread(self._encode, body)
        except InputError as error:
            raise Refusal.of(error, body.prompt_key) from error
        try:
            requests = body.requests(prompts, self._context)
        except InputError as error:
            raise Refusal.of(error) from error
        handle = self._worker.submit(requests)
        reply = reply_type(body, requests, self._name, self._deployment.tokenizer)
        watcher = asyncio.create_task(_cancel_on_leaving(request, handle))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            events = _events(handle, reply, bool(body.stream_options.include_usage))
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for index, delta in handle.deltas():
            reply.add(index, delta)
        if handle.cancelled:
            return Response(status_code=CLIENT_LEFT)
        return Response(await asyncio.to_thread(lambda: json.dumps(reply.whole())), media_type="application/json")

    def _encode(self, body: Body) -> list[list[int]]:
        return [self._deployment.encode(each, self._context, body.variables) for each in body.prompts]


async def _cancel_on_leaving(request: Request, handle: RequestHandle) -> None:
    try:
        await until_gone(request)
    finally:
        handle.cancel()


async def _events(handle: RequestHandle, reply: Reply, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for index, delta in handle.deltas():
            yield f"data: {json.dumps(reply.chunk(index, delta))}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
        return
    if with_usage and not handle.cancelled:
        yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    yield "data: [DONE]\n\n"
