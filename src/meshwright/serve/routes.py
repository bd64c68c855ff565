"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, StreamingResponse
from starlette.exceptions import HTTPException

from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError
from meshwright.serve.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from meshwright.serve.guard import Access, Guard
from meshwright.serve.reading import CLIENT_LEFT, read_object, until_gone
from meshwright.serve.refusal import Refusal
from meshwright.serve.replies import ChatReply, CompletionReply, Reply
from meshwright.serve.worker import RequestHandle, Worker

_PLAYGROUND = Path(__file__).with_name("playground")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


# Adds routes to the app. The semaphore bounds how many requests are tokenised at once.
AddRoutes = Callable[[FastAPI, Deployment, Worker, asyncio.Semaphore], None]


def build_app(
    deployment: Deployment, worker: Worker, name: str, access: Access, more_routes: Sequence[AddRoutes]
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access, metrics=worker.metrics)
    if access.origins:  # Added last, it comes first: a browser's preflight carries no key.
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    tokenising = asyncio.Semaphore(2)  # A long text takes a hundred times its size in memory.
    completions = _Completions(deployment, worker, name, tokenising)
    for add_routes in more_routes:
        add_routes(app, deployment, worker, tokenising)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "meshwright",
        "max_model_len": worker.engine.context,
        "chat": deployment.tokenizer.template_source is not None,
    }

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        routes = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models"
        return Refusal(error.status_code, f"{error.detail}. The API has {routes}.").response()

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await completions.answer(request, CompletionBody, CompletionReply)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await completions.answer(request, ChatBody, ChatReply)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        if wanted != name:
            raise Refusal(404, f"This server has only the model {name!r}.", "model_not_found", "model")
        return card

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def add_page(path: str, file: str) -> None:
        app.get(path)(lambda: FileResponse(_PLAYGROUND / file, headers={"Content-Security-Policy": _POLICY}))

    add_page("/", "index.html")
    add_page("/playground.js", "playground.js")
    add_page("/playground.css", "playground.css")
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
