"""The routes of mesh-transformer-jax's two servers, for the clients that were written against them."""

import asyncio
import functools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from meshwright.engine import request as engine
from meshwright.engine.deployment import Deployment
from meshwright.errors import InputError
from meshwright.serve.reading import CLIENT_LEFT, read_object, until_gone
from meshwright.serve.refusal import Refusal
from meshwright.serve.worker import Worker

RESULT_LIFETIME_S = 600.0
MAX_RESULTS = 1024
MAX_LENGTH = 8192
_COMPLETION_TOKENS = 256
_MOST_WAITING = 100
_FULL = "queue full, try again later"

Body = TypeVar("Body", bound=BaseModel)


class _Complete(BaseModel):
    """Numbers may come as strings."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    context: str
    temp: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(ge=0)] = 0.9

    def sampling(self, top_k: int = 0) -> engine.Sampling:
        return engine.Sampling(self.temp, top_k, min(max(self.top_p, 1e-9), 1), filter_first=True)


class _Predict(_Complete):
    top_k: Annotated[int, Field(ge=0)] = 50
    length: Annotated[int, Field(ge=0, le=MAX_LENGTH)] = _COMPLETION_TOKENS


class _Collect(BaseModel):
    qid: int


def add_mtj_routes(app: FastAPI, deployment: Deployment, worker: Worker, tokenising: asyncio.Semaphore) -> None:
    routes = _Routes(deployment, worker, tokenising)

    def add(path: str, answer: Callable[[Request], Awaitable[Any]]) -> None:
        async def route(request: Request) -> Response:
            try:
                return JSONResponse(await answer(request))
            except Refusal as refusal:
                return JSONResponse({"error": refusal.body["error"]["message"]}, refusal.status)

        app.post(path)(route)

    add("/complete", routes.complete)
    add("/model/predict", routes.predict)
    add("/model/get_prediction", routes.get_prediction)


class _Routes:
    def __init__(self, deployment: Deployment, worker: Worker, tokenising: asyncio.Semaphore) -> None:
        self._deployment = deployment
        self._worker = worker
        self._tokenising = tokenising
        self._context = worker.engine.context
        self._results: dict[int, asyncio.Task[dict[str, Any]]] = {}

    async def _parse(self, request: Request, kind: type[Body], status: int) -> Body:
        given = await read_object(request, self._context)
        try:
            return kind.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            raise Refusal(status, f"{first['loc'][0]}: {first['msg']}.") from error

    async def _prompt(self, text: str) -> list[int]:
        """A long prompt keeps its end."""
        tokenizer = self._deployment.tokenizer
        try:
            async with self._tokenising:
                ids = await asyncio.to_thread(tokenizer.encode_end, text, self._context)
            return self._deployment.encode(ids or "")
        except InputError as error:
            raise Refusal.of(error) from error

    def _is_full(self, most_waiting: int) -> bool:
        return self._worker.num_open >= min(self._worker.capacity, self._worker.engine.max_running + most_waiting)

    def _start(self, prompt: list[int], length: int, sampling: engine.Sampling) -> asyncio.Task[str]:
        """Takes its place in the queue at once. When the context is full, it goes on from the end of the text."""
        tokenizer = self._deployment.tokenizer
        tokens = list(prompt)
        context = self._context

        def submit() -> Any:
            left = len(prompt) + length - len(tokens)
            kept = tokens if len(tokens) < context else tokens[-max(context - left, context // 2) :]
            return self._worker.admit([engine.Request(kept, left, sampling, ignore_stop_tokens=True)])

        handles = [submit()]

        async def finish() -> str:
            while True:
                async for _, delta in handles[-1].deltas():
                    tokens.extend(token.id for token in delta.tokens)
                if len(tokens) == len(prompt) + length:
                    return tokenizer.decode(tokens[len(prompt) :], after=[tokenizer.eos])
                handles.append(submit())

        task = asyncio.create_task(finish())
        task.add_done_callback(lambda _: handles[-1].cancel())
        return task

    async def complete(self, request: Request) -> dict[str, str]:
        body = await self._parse(request, _Complete, 400)
        prompt = await self._prompt(body.context)
        if self._is_full(_MOST_WAITING + 1):
            return {"error": _FULL}  # With status 200, as the original's clients expect.
        task = self._start(prompt, _COMPLETION_TOKENS, body.sampling())
        try:
            return {"completion": await _unless_gone(request, task)}
        finally:
            task.cancel()

    async def predict(self, request: Request) -> dict[str, int]:
        body = await self._parse(request, _Predict, 422)
        prompt = await self._prompt(body.context)
        if self._is_full(self._worker.max_queue) or len(self._results) >= MAX_RESULTS:
            raise Refusal(429, _FULL)
        started = time.monotonic()
        completion = self._start(prompt, body.length, body.sampling(body.top_k))

        async def result() -> dict[str, Any]:
            return {"context": body.context, "completion": await completion, "time": time.monotonic() - started}

        while (qid := 1 + secrets.randbelow(2**31 - 1)) in self._results:  # Counted ids would let others collect it.
            pass
        self._results[qid] = asyncio.create_task(result())
        self._results[qid].add_done_callback(functools.partial(self._expire_later, qid))
        return {"qid": qid}

    def _expire_later(self, qid: int, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would report a failure that nobody collects.
        asyncio.get_running_loop().call_later(RESULT_LIFETIME_S, self._results.pop, qid, None)

    async def get_prediction(self, request: Request) -> dict[str, Any]:
        qid = (await self._parse(request, _Collect, 422)).qid
        if qid not in self._results:
            raise Refusal(
                404, f"QID not found. A result is kept until collected, or for {RESULT_LIFETIME_S:g} seconds."
            )
        result = await _unless_gone(request, self._results[qid])
        self._results.pop(qid, None)
        return result


async def _unless_gone(request: Request, task: asyncio.Task[Any]) -> Any:
    """The task's result. It goes on if the client leaves."""
    leaving = asyncio.create_task(until_gone(request))
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
    if not task.done():
        raise Refusal(CLIENT_LEFT, "The client left.")
    return task.result()
