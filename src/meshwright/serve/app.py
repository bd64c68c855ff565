"""What every server's application has: its guards, its errors, its page, and the routes that describe it."""

import base64
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from meshwright.serve.guard import Access, Guard
from meshwright.serve.metrics import Metrics
from meshwright.serve.refusal import Refusal

_PLAYGROUND = Path(__file__).with_name("playground")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data: blob:; "
    "media-src blob:; frame-ancestors 'none'"
)


def base_app(
    name: str,
    facts: Mapping[str, Any],
    routes: str,
    page: str,
    access: Access,
    metrics: Metrics,
    adapters: Mapping[str, Mapping[str, Any]] | None = None,
) -> FastAPI:
    """`facts` go on the model's card, `routes` names the API's in words, and `page` is the stem of its page's files."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, access=access, metrics=metrics)
    if access.origins:  # Added last, it comes first: a browser's preflight carries no key.
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    cards = {
        each: {"id": each, "object": "model", "created": int(time.time()), "owned_by": "meshwright", **own}
        for each, own in {name: facts, **(adapters or {})}.items()
    }

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, f"{error.detail}. The API has {routes} and GET /v1/models.").response()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(cards.values())}

    @app.get("/v1/models/{wanted:path}")
    async def model(wanted: str) -> dict[str, Any]:
        if wanted not in cards:
            raise Refusal(404, f"This server has only {', '.join(map(repr, cards))}.", "model_not_found", "model")
        return cards[wanted]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def measures() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    def add_page(path: str, file: str) -> None:
        app.get(path)(lambda: FileResponse(_PLAYGROUND / file, headers={"Content-Security-Policy": _POLICY}))

    add_page("/", f"{page}.html")
    add_page("/playground.js", f"{page}.js")
    add_page("/shared.js", "shared.js")
    add_page("/tokens.js", "tokens.js")
    add_page("/playground.css", "playground.css")
    return app


def embeddings_reply(vectors: Iterable[np.ndarray], encoding: str, model: str, num_tokens: int) -> dict[str, Any]:
    def written(vector: np.ndarray) -> Any:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()

    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": written(each)} for index, each in enumerate(vectors)
        ],
        "model": model,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }
