"""The requests of OpenAI's image routes, with our own parameters for sampling. No URL is ever fetched."""

import asyncio
import binascii
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import Field
from starlette.datastructures import UploadFile

from meshwright.config.diffusion import Guidance, Sampler
from meshwright.models.imagen.editing import NamedFile
from meshwright.models.imagen.text import MAX_CHARACTERS
from meshwright.serve.admission import Parameters, parsed_form
from meshwright.serve.reading import parse_object
from meshwright.serve.refusal import Refusal

MAX_IMAGES = 16
MAX_STEPS = 1000
_MOST_PARTS = 64
_FILE_KEYS = {"image": "image", "image[]": "image", "images": "image", "mask": "mask"}
PromptText = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class GenerationBody(Parameters):
    prompt: PromptText = ""
    n: Annotated[int, Field(ge=1, le=MAX_IMAGES)] = 1
    size: Annotated[str, Field(max_length=20)] = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    stream: bool = False
    partial_images: Annotated[int, Field(ge=0, le=3)] = 0
    background: Literal["auto", "opaque"] = "auto"
    # Clients send these by habit, and they change nothing.
    quality: str = ""
    style: str = ""
    moderation: str = ""
    safety_identifier: str = ""
    # Not in OpenAI's API.
    seed: Annotated[int, Field(ge=0, le=2**32 - MAX_IMAGES)] | None = None
    steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] | None = None
    guidance: Guidance | None = None
    sampler: Sampler | None = None
    negative_prompt: PromptText | None = None
    progress: bool = False


class EditBody(GenerationBody):
    files = ("image", "mask")

    input_fidelity: str = ""
    strength: Annotated[float, Field(gt=0, le=1)] | None = None


async def read_edit(request: Request, body: bytearray) -> tuple[EditBody, NamedFile, NamedFile | None]:
    """The parameters, the image and any mask: from a form, or from JSON with data: URLs."""
    parameters: dict[str, Any] = {}
    files: dict[str, list[NamedFile]] = {"image": [], "mask": []}
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        async with parsed_form(request, body, _MOST_PARTS) as form:
            for key, value in form.multi_items():
                if key not in _FILE_KEYS:
                    parameters[key] = value
                elif isinstance(value, UploadFile):
                    files[_FILE_KEYS[key]].append(NamedFile((value.filename or "")[:255], await value.read()))
                elif value:
                    files[_FILE_KEYS[key]].append(_from_data_url(value, key))
    else:
        parameters = await asyncio.to_thread(parse_object, body)
        for key in _FILE_KEYS:
            given = parameters.pop(key, None)
            listed = given if isinstance(given, list) else [given] if given else []
            files[_FILE_KEYS[key]] += [_from_data_url(each, key) for each in listed[:2]]
    if len(files["image"]) != 1 or len(files["mask"]) > 1:
        raise Refusal(400, "An edit takes one image, and at most one mask. With curl: -F image=@PATH", param="image")
    return EditBody.parse(parameters), files["image"][0], next(iter(files["mask"]), None)


def _from_data_url(given: Any, key: str) -> NamedFile:
    url = given.get("image_url") if isinstance(given, dict) else given
    if not (isinstance(url, str) and url.startswith("data:")):
        problem = f"{key} should be an uploaded file or a data: URL. This server fetches none, and keeps no files."
        raise Refusal(400, problem, "url_not_fetched", key)
    try:
        return NamedFile("in the request", binascii.a2b_base64(url.partition(",")[2], strict_mode=True))
    except ValueError as error:
        raise Refusal(400, f"{key} is not a file in base64.", param=key) from error
