"""Reads what a request gives, as a form, as JSON, or as one file that is the whole body. No URL is ever fetched."""

import asyncio
import binascii
import codecs
import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from fastapi import Request
from pydantic import Field
from starlette.datastructures import UploadFile

from meshwright.serve.admission import Parameters, parsed_form
from meshwright.serve.reading import parse_object
from meshwright.serve.refusal import Refusal

MAX_INPUTS = 2048
MAX_LABELS = 256
_FILE_KEYS = ("image", "video", "audio", "file")
_FORMS = 'Give a data: URL, {"text": "..."} or {"image": "BASE64"}; or send the file itself, alone or in a form.'


class Upload(NamedTuple):
    name: str
    content: bytes


class MediaBody(Parameters):
    files = ("input",)
    takes_text: ClassVar[bool]


class ClassifyBody(MediaBody):
    takes_text = False

    top: Annotated[int, Field(ge=1)] = 3
    labels: Annotated[str, Field(max_length=2**16)] | Annotated[list[str], Field(max_length=MAX_LABELS)] | None = None
    template: Annotated[str, Field(max_length=1000)] | None = None


class EmbeddingsBody(MediaBody):
    takes_text = True

    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


async def read_inputs(request: Request, body: bytearray, takes_text: bool) -> tuple[list[Upload | str], dict[str, Any]]:
    """The files and sentences in order, and the other parameters."""
    kind = request.headers.get("content-type", "").lower()
    parameters = {key: _one_or_all(request.query_params.getlist(key)) for key in request.query_params}
    inputs: list[Upload | str]
    if kind.startswith("multipart/form-data"):
        inputs = await _of_form(request, body, takes_text, parameters)
    elif "json" in kind or body[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        inputs = await asyncio.to_thread(_of_json, body, takes_text, parameters)
    else:
        inputs = [Upload("input 0", bytes(body))] if body else []
    if not inputs:
        raise Refusal(400, f"The request has no input. {_FORMS}", param="input")
    return inputs, parameters


def _one_or_all(values: list[Any]) -> Any:
    return values if len(values) > 1 else values[0]


def _of_json(body: bytearray, takes_text: bool, parameters: dict[str, Any]) -> list[Upload | str]:
    parameters.update(parse_object(body))
    given = parameters.pop("input", None)
    listed = given if isinstance(given, list) else [] if given is None else [given]
    if len(listed) > MAX_INPUTS:
        raise Refusal(
            400, f"This has {len(listed):,} inputs, and the limit is {MAX_INPUTS:,}. Split it.", param="input"
        )
    return [_input(each, f"input {index}", takes_text) for index, each in enumerate(listed)]


async def _of_form(
    request: Request, body: bytearray, takes_text: bool, parameters: dict[str, Any]
) -> list[Upload | str]:
    inputs: list[Upload | str] = []
    async with parsed_form(request, body, MAX_INPUTS) as form:
        for key, value in form.multi_items():
            if isinstance(value, UploadFile):
                inputs.append(Upload((value.filename or f"input {len(inputs)}")[:255], await value.read()))
            elif key == "input":
                inputs.append(_input(value, f"input {len(inputs)}", takes_text))
            elif key in _FILE_KEYS:
                raise Refusal(400, f"{key} is text, not a file. With curl, write: -F {key}=@PATH", param=key)
            else:
                parameters[key] = _one_or_all(form.getlist(key))
    return inputs


def _input(given: Any, name: str, takes_text: bool) -> Upload | str:
    """Where text is taken, a bare string is text unless it is a URL, or base64 that is far longer than any word."""
    if isinstance(given, dict):
        key, value = next(((key, value) for key, value in given.items() if key != "type"), ("", None))
        value = value.get("url") if isinstance(value, dict) else value
        if len(given.keys() - {"type"}) == 1 and isinstance(value, str):
            if key.removesuffix("_url") in _FILE_KEYS:
                return _decoded(value, name)
            if key == "text" and takes_text:
                return value
    if not isinstance(given, str):
        raise Refusal(400, f"{name} is not of a known form, and token ids are not taken. {_FORMS}", param="input")
    is_url = re.match(r"\s*data:\S*,", given[:256]) or re.fullmatch(r"\s*\w{2,8}://\S+\s*", given[:4096])
    is_base64 = re.match(r"[A-Za-z0-9+/\r\n]{400}", given)
    return given if takes_text and not (is_url or is_base64) else _decoded(given.strip(), name)


def _decoded(text: str, name: str) -> Upload:
    if re.match(r"\s*\w{2,8}://", text):
        raise Refusal(400, f"{name} is a URL, and this server fetches none. {_FORMS}", "url_not_fetched", "input")
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return Upload(name, binascii.a2b_base64(encoded.replace("\n", "").replace("\r", ""), strict_mode=True))
    except ValueError as error:
        raise Refusal(400, f"{name} is not a file in base64. {_FORMS}", param="input") from error
