"""Reads a request's JSON within limits, and sees to it that no field goes unread."""

import json
import math
from typing import Any, ClassVar, TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from specjax.errors import RequestError
from specjax.server.fetch import Fetcher, image_bytes

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 64


class Body(BaseModel):
    """A JSON object with exact types. A field that it does not have is refused, unless it is null."""

    model_config = ConfigDict(strict=True, extra="forbid")
    # Features of other servers that are missing, each with the value that, like null, switches it off.
    NOT_BUILT: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_others(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in values.items():
            if key not in fields and value is not None and value != cls.NOT_BUILT.get(key):
                hint = f", except as {json.dumps(cls.NOT_BUILT[key])}" if key in cls.NOT_BUILT else ""
                raise PydanticCustomError("unsupported", "{why}", {"key": key, "why": f"is not supported{hint}"})
        return {key: value for key, value in values.items() if key in fields}

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these fields that are not null."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}


class WithImages(Body):
    """A body that may name images."""

    _fetched: dict[str, bytes] = PrivateAttr(default_factory=dict)  # by URL

    def urls(self) -> dict[str, str]:
        """Of its images, by the names of their fields."""
        return {}

    async def fetch(self, fetcher: Fetcher) -> None:
        self._fetched = await fetcher.fetch(self.urls())

    def image(self, url: str, name: str) -> bytes:
        return image_bytes(url, name, self._fetched)


B = TypeVar("B", bound=Body)


async def receive(request: Request) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MAX_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                break
    if max(declared, len(body)) > MAX_BYTES:
        raise HTTPException(413, f"the body exceeds the limit of {MAX_BYTES} bytes")
    return body


def parse(body: bytes | bytearray, schema: type[B]) -> B:
    document = read_json(body, "the body")
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise RequestError(_explain(error.errors(include_url=False), document)) from None


def read_json(text: str | bytes | bytearray, name: str) -> Any:
    try:
        document = json.loads(text)
    except RecursionError:
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise RequestError(f"{name} is not valid JSON: {error}") from None
    _check(document, name, 0)
    return document


def _check(value: Any, name: str, depth: int) -> None:
    """Refuses what Python's parser lets through: NaN, infinities, half characters and deep nesting."""
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{name} must be finite, got {value}")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{name} is not valid Unicode: it holds a lone surrogate") from None
    if isinstance(value, list | dict) and depth >= MAX_DEPTH:
        raise RequestError(f"{name} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            _check(key, "a field's name", depth)
            _check(item, key, depth + 1)
    elif isinstance(value, list):
        for item in value:
            if type(item) is not int:
                _check(item, name, depth + 1)


def _explain(errors: list[ErrorDetails], document: Any) -> str:
    """Each member of a union reports an error. The one that got furthest is the one that the sender meant."""
    paths = [_path(error, document) for error in errors]
    path, error = max(zip(paths, errors, strict=True), key=lambda both: _progress(both[0]))
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:] or "the body"
    if error["type"] in ("missing", "unsupported"):
        return f"{name} {'is required' if error['type'] == 'missing' else error['msg']}"
    wants = (
        "an object" if other["type"] in ("model_type", "dict_type") else other["msg"].removeprefix("Input should be ")
        for other, place in zip(errors, paths, strict=True)
        if place == path
    )
    wanted = " or ".join(dict.fromkeys(wants))
    return f"{name}: {wanted}" if wanted[0].isupper() else f"{name} must be {wanted}"


def _progress(path: list[str | int]) -> tuple[int, list[int]]:
    return len(path), [step for step in path if isinstance(step, int)]


def _path(error: ErrorDetails, value: Any) -> list[str | int]:
    """The steps to the field at fault, without the names of union members that pydantic puts between them."""
    path = []
    for step in error["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            container: Any = value
            path.append(step)
            value = container[step]
    if error["type"] in ("missing", "unsupported"):
        path.append(error["ctx"]["key"] if error["type"] == "unsupported" else error["loc"][-1])
    return path
