"""OpenAI's routes that generate and edit images."""

import asyncio
import base64
import contextlib
import io
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from PIL import Image

from meshwright.data.images.decoding import in_rgb
from meshwright.errors import InputError
from meshwright.models.imagen.drawing import Drawing, write_png
from meshwright.models.imagen.editing import Edit, NamedFile
from meshwright.models.imagen.inference import Cascade, ImageOrder
from meshwright.models.imagen.opened import sampling_settings
from meshwright.models.imagen.sampling import Method
from meshwright.serve.admission import Allowance, unless_gone
from meshwright.serve.app import base_app
from meshwright.serve.guard import Access
from meshwright.serve.images.bodies import MAX_IMAGES, GenerationBody, read_edit
from meshwright.serve.images.painter import Glimpse, Painter, Painting
from meshwright.serve.reading import CLIENT_LEFT, parse_object, read_body
from meshwright.serve.refusal import Refusal

MAX_BODY_BYTES = 2**25
MAX_EDITED_PIXELS = 2**24  # Of all the images in one reply.
_MAX_JSON_BYTES = 2**20
_HELD_PIXELS = 2**27
_LONGEST_WEBP = 16_383


def build_image_app(cascade: Cascade, painter: Painter, name: str, max_queue: int, access: Access) -> FastAPI:
    first = cascade.chain[0]
    side = cascade.chain[-1].architecture.image_size
    usual = Method.of(cascade.sampling(first), first.description.stage)
    facts = {
        "size": f"{side}x{side}",
        "prompt": "text" if first.reads_text else "class" if first.takes_prompt else "none",
        "classes": list(first.classes.names) if first.classes else [],
        "defaults": {"sampler": usual.sampler, "steps": usual.steps, "guidance": usual.guidance},
    }
    listed = "POST /v1/images/generations, POST /v1/images/edits"
    app = base_app(name, facts, listed, "images", access, painter.metrics)
    routes = _ImageRoutes(cascade, painter, name, max_queue)

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        body = GenerationBody.parse(parse_object(await read_body(request, _MAX_JSON_BYTES)))
        return await routes.answer(request, body, None, "image_generation")

    @app.post("/v1/images/edits")
    async def edit(request: Request) -> Response:
        with routes.bodies.holding(min(MAX_BODY_BYTES, int(request.headers.get("content-length", MAX_BODY_BYTES)))):
            body, image, mask = await read_edit(request, await read_body(request, MAX_BODY_BYTES))
            given = await routes.decoded(image, mask, body.strength)
            del image, mask  # The files are no longer counted, and the request may wait for long.
        return await routes.answer(request, body, given, "image_edit")

    return app


class _ImageRoutes:
    def __init__(self, cascade: Cascade, painter: Painter, name: str, max_queue: int) -> None:
        self._cascade = cascade
        self._painter = painter
        self._name = name
        self.bodies = Allowance.of_bodies()
        self._places = Allowance(MAX_IMAGES + max_queue, f"The queue of {max_queue} is full.")
        self._pixels = Allowance(_HELD_PIXELS, "Too many large images are waiting.")
        self._decoding = asyncio.Semaphore(2)

    async def decoded(self, image: NamedFile, mask: NamedFile | None, strength: float | None) -> Edit | None:
        try:
            async with self._decoding:
                return await asyncio.to_thread(Edit.of, image, mask, strength, masks_itself=strength is None)
        except InputError as error:
            raise Refusal.of(error, "mask" if error.problem.startswith("The mask") else "image") from error

    def _order(self, body: GenerationBody, edit: Edit | None) -> tuple[Cascade, ImageOrder]:
        given = body.model_dump(include={"steps", "guidance", "sampler"})
        try:
            cascade = self._cascade.sampling_with(sampling_settings(negative=body.negative_prompt, **given))
            if cascade.needs_prompt and not body.prompt.strip():
                raise Refusal(400, "This model needs a prompt.", param="prompt")
            # OpenAI's clients insist on sending a prompt.
            order = cascade.order([body.prompt if cascade.takes_prompt else ""], body.n, body.seed, edit)
        except InputError as error:
            raise Refusal.of(error) from error
        width, height = order.size
        if body.size.lower() not in ("auto", f"{width}x{height}"):
            raise Refusal(400, f"The size would be {width}x{height}, and cannot be {body.size}.", param="size")
        if body.output_format != "png" and max(order.size) > _LONGEST_WEBP:
            raise Refusal(400, f"Only png can be over {_LONGEST_WEBP:,} pixels a side.", param="output_format")
        if edit and body.n * width * height > MAX_EDITED_PIXELS:
            problem = f"The reply would be past the limit of {MAX_EDITED_PIXELS:,} pixels. Send a smaller image."
            raise Refusal(413, problem, param="image")
        return cascade, order

    async def answer(self, request: Request, body: GenerationBody, edit: Edit | None, kind: str) -> Response:
        """`kind` begins the names of a stream's events."""
        cascade, order = await asyncio.to_thread(self._order, body, edit)
        painting = Painting(cascade, order, body.partial_images * body.stream, body.progress and body.stream)
        reply = _ImageReply(body, order, kind, self._name)
        with contextlib.ExitStack() as held:
            held.enter_context(self._places.holding(body.n))
            held.enter_context(self._pixels.holding(edit.image.width * edit.image.height if edit else 0))
            held.enter_context(self._painter.working_on(painting))
            if body.stream:
                return _EventStream(reply.events(painting), held.pop_all())
            outcome = await unless_gone(request, painting.updates.get())
        if isinstance(outcome, Refusal):
            raise outcome
        if outcome is None:
            return Response(status_code=CLIENT_LEFT)
        return Response(await asyncio.to_thread(reply.whole, outcome), media_type="application/json")


class _EventStream(StreamingResponse):
    """Gives up what is `held` when it ends, even if the client left before the first event."""

    def __init__(self, events: AsyncIterator[str], held: contextlib.ExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._held = held

    async def __call__(self, *arguments: Any) -> None:
        with self._held:
            await super().__call__(*arguments)


class _ImageReply:
    def __init__(self, body: GenerationBody, order: ImageOrder, kind: str, model: str) -> None:
        self._body = body
        self._order = order
        self._kind = kind
        self._shared = {
            "model": model,
            "size": "{}x{}".format(*order.size),
            "output_format": body.output_format,
            "background": "opaque",
        }

    def _encoded(self, drawing: Drawing) -> str:
        file = io.BytesIO()
        body = self._body
        if body.output_format == "png":
            write_png(drawing, file)
        else:
            quality = body.output_compression
            image = Image.fromarray(drawing.pixels)
            image = in_rgb(image) if body.output_format == "jpeg" else image
            image.save(file, body.output_format, quality=quality, lossless=quality == 100)
        return base64.b64encode(file.getvalue()).decode()

    def whole(self, drawings: list[Drawing]) -> str:
        def item(drawing: Drawing) -> dict[str, Any]:
            encoded = self._encoded(drawing)
            if self._body.response_format == "url":
                return {
                    "url": f"data:image/{self._body.output_format};base64,{encoded}",
                    "seed": drawing.settings["seed"],
                }
            return {"b64_json": encoded, "seed": drawing.settings["seed"]}

        return json.dumps({"created": int(time.time()), "data": list(map(item, drawings)), **self._shared})

    def _event(self, name: str, **values: Any) -> str:
        kind = f"{self._kind}.{name}"
        event = {"type": kind, "created_at": int(time.time()), "quality": "auto", **self._shared, **values}
        return f"event: {kind}\ndata: {json.dumps(event)}\n\n"

    def _of_glimpse(self, glimpse: Glimpse) -> str:
        def encoded(pixels: np.ndarray) -> str:
            return self._encoded(Drawing("", pixels, {}))

        if glimpse.partial_index is None:
            return self._event("progress", progress=glimpse.share_done, previews=list(map(encoded, glimpse.images)))
        edit = self._order.edit
        resized = np.asarray(Image.fromarray(glimpse.images[-1]).resize((self._order.side,) * 2))
        pixels = edit.finished(resized) if edit else resized
        return self._event("partial_image", partial_image_index=glimpse.partial_index, b64_json=encoded(pixels))

    async def events(self, painting: Painting) -> AsyncIterator[str]:
        while isinstance(update := await painting.updates.get(), Glimpse):
            yield await asyncio.to_thread(self._of_glimpse, update)
        if isinstance(update, Refusal):
            yield f"data: {json.dumps(update.body)}\n\n"
            return
        for drawing in update:
            encoded = await asyncio.to_thread(self._encoded, drawing)
            yield self._event("completed", b64_json=encoded, seed=drawing.settings["seed"])
