"""The routes that classify and embed."""

import asyncio
import collections
import dataclasses
import json
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response

from meshwright.errors import InputError, Unreadable
from meshwright.models.media.encoder import Decoded, Values, unit_rows
from meshwright.models.media.jobs import Jobs
from meshwright.models.media.labelling import Labeller, read_labels
from meshwright.serve.admission import Allowance, unless_gone
from meshwright.serve.app import base_app, embeddings_reply
from meshwright.serve.guard import Access
from meshwright.serve.media.batcher import Batcher
from meshwright.serve.media.uploads import MAX_LABELS, ClassifyBody, EmbeddingsBody, MediaBody, Upload, read_inputs
from meshwright.serve.reading import CLIENT_LEFT, read_body
from meshwright.serve.refusal import Refusal

MAX_BODY_BYTES = {"image": 2**25, "clip": 2**27}
MAX_CLIP_S = 600
_REMEMBERED_SENTENCES = 4096


def build_media_app(jobs: Jobs, batcher: Batcher, name: str, max_queue: int, access: Access) -> FastAPI:
    model = jobs.encoder.model
    facts = {"takes": model.medium, "reads_text": model.reads_text, "num_classes": len(model.classes)}
    app = base_app(name, facts, "POST /v1/classify, POST /v1/embeddings", "media", access, batcher.metrics)
    routes = _MediaRoutes(jobs, batcher, name, max_queue)

    @app.post("/v1/classify")
    async def classify(request: Request) -> Response:
        return await routes.answer(request, ClassifyBody, routes.classify)

    @app.post("/v1/embeddings")
    async def embed(request: Request) -> Response:
        return await routes.answer(request, EmbeddingsBody, routes.embed)

    return app


class _MediaRoutes:
    def __init__(self, jobs: Jobs, batcher: Batcher, name: str, max_queue: int) -> None:
        self._jobs = jobs
        self._encoder = jobs.encoder
        self._medium = jobs.encoder.model.medium
        self._batcher = batcher
        self._name = name
        self._bytes = Allowance.of_bodies()
        self._places = Allowance(batcher.sizes[-1] + max_queue, f"The queue of {max_queue} is full.")
        self._decoded = asyncio.Semaphore(2 * batcher.sizes[-1])  # Decoded inputs are much larger than their files.
        self._labels: collections.OrderedDict[str, np.ndarray] = collections.OrderedDict()

    async def answer(self, request: Request, kind: type[MediaBody], work: Callable[..., Awaitable[Any]]) -> Response:
        limit = MAX_BODY_BYTES[self._medium]
        with self._bytes.holding(min(limit, int(request.headers.get("content-length", limit)))):
            inputs, parameters = await read_inputs(request, await read_body(request, limit), kind.takes_text)
            body = kind.parse(parameters)
            if len(inputs) > self._places.size:
                problem = f"This has {len(inputs):,} inputs, and the limit is {self._places.size:,}. Split it."
                raise Refusal(400, problem, param="input")
            with self._places.holding(len(inputs)):
                result = await unless_gone(request, work(inputs, body))
        if result is None:
            return Response(status_code=CLIENT_LEFT)
        return Response(await asyncio.to_thread(json.dumps, result), media_type="application/json")

    def _decode(self, upload: Upload) -> Decoded:
        with tempfile.NamedTemporaryFile(prefix="meshwright-upload-") as file:
            file.write(upload.content)
            file.flush()
            try:
                item = self._encoder.whole_file(Path(file.name), upload.name)
                if getattr(item, "end", 0) > MAX_CLIP_S:
                    raise Refusal(
                        413, f"{upload.name} lasts longer than the limit of {MAX_CLIP_S} seconds.", param="input"
                    )
                return self._encoder.decode(item)
            except Unreadable as error:
                problem = f"{upload.name} cannot be read: {error.reason}. This model takes {self._medium}s."
                raise Refusal(400, problem, "invalid_file", "input") from error

    async def _run(self, given: Upload | str) -> Any:
        if isinstance(given, str):
            return await asyncio.wrap_future(self._batcher.submit(given))
        async with self._decoded:
            return await asyncio.wrap_future(self._batcher.submit(await asyncio.to_thread(self._decode, given)))

    async def _run_all(self, inputs: Sequence[Upload | str]) -> list[Any]:
        """The first failure ends them all."""
        tasks = [asyncio.create_task(self._run(each)) for each in inputs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _label_vectors(self, sentences: Sequence[str]) -> np.ndarray:
        """A client sends the same labels again and again."""
        known = {each: self._labels.pop(each) for each in sentences if each in self._labels}
        self._labels.update(known)
        missing = [each for each in dict.fromkeys(sentences) if each not in known]
        known.update(zip(missing, await self._run_all(missing), strict=True))
        self._labels.update(known)
        while len(self._labels) > _REMEMBERED_SENTENCES:
            self._labels.popitem(last=False)
        return np.stack([known[each] for each in sentences])

    async def classify(self, inputs: list[Upload], body: ClassifyBody) -> dict[str, Any]:
        try:
            labels = read_labels(body.labels)
            if len(labels) > MAX_LABELS:
                raise InputError(f"There are {len(labels):,} labels.", f"Give up to {MAX_LABELS}.")
            if not (labels or self._encoder.model.classes):
                fix = "Send labels, such as cat,dog." if self._encoder.model.reads_text else "Use /v1/embeddings."
                raise InputError("This model has no classes of its own.", fix)
            labeller = await asyncio.to_thread(Labeller, self._encoder, labels, body.template)
        except InputError as error:
            raise Refusal.of(error, "labels") from error
        rows = await self._run_all(inputs)
        if labeller.sentences:
            labeller.texts = await self._label_vectors(labeller.sentences)
        values = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
        predictions = await asyncio.to_thread(labeller.predictions, values, [each.name for each in inputs], body.top)
        if failed := next((each for each in predictions if each.error), None):
            raise Refusal(400, f"{failed.file} cannot be labelled: {failed.error}.", "invalid_file", "input")
        return {"model": self._name, "predictions": [dataclasses.asdict(each) for each in predictions]}

    def _vector(self, result: Values | np.ndarray) -> np.ndarray:
        if isinstance(result, np.ndarray):
            return unit_rows(result[None])[0]
        searched = result[self._encoder.searched][0]
        vector = searched if searched.any() or "audio" not in result else result["audio"][0]
        if not vector.any():
            raise Refusal(400, "An input has no pictures, and its sound is silent.", "invalid_file", "input")
        return vector

    async def embed(self, inputs: list[Upload | str], body: EmbeddingsBody) -> dict[str, Any]:
        sentences = [each for each in inputs if isinstance(each, str)]
        try:
            await asyncio.to_thread(self._jobs.check_embeds, sentences)
        except InputError as error:
            raise Refusal.of(error, "input") from error
        width = self._encoder.widths[self._encoder.searched]
        if body.dimensions not in (None, width):
            raise Refusal(
                400, f"This model's vectors have {width} dimensions, and cannot be shortened.", param="dimensions"
            )
        vectors = map(self._vector, await self._run_all(inputs))
        num_tokens = len(sentences) * self._encoder.model.tokens([""]).shape[1] if sentences else 0
        return embeddings_reply(vectors, body.encoding_format, self._name, num_tokens)
