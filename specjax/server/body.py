"""Reads a request's JSON within limits, and sees to it that no field goes unread."""

import json
import math
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException, Request

from specjax.errors import RequestError

MAX_BYTES, MAX_DEPTH = 16 * 2**20, 32
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


class Fields:
    """A JSON object whose fields are taken one by one. `finish` refuses those that nobody took."""

    def __init__(self, values: Any, name: str = "") -> None:
        if not isinstance(values, dict):
            raise RequestError(f"{name or 'the body'} must be an object")
        self._values, self._prefix = dict(values), name and f"{name}."

    def take(self, key: str, *kinds: type, default: Any = None, required: bool = False) -> Any:
        """The value, or `default` if it is absent or null. Without `kinds`, the caller checks its type."""
        value = self._values.pop(key, None)
        if value is None and required:
            raise RequestError(f"{self._prefix}{key} is required")
        if value is not None and kinds and type(value) not in kinds:
            raise RequestError(f"{self._prefix}{key} must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return default if value is None else value

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> Any:
        value = self.take(key, int, default=default)
        if value is not None and not low <= value <= high:
            raise RequestError(f"{self._prefix}{key} must be from {low} to {high}")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.take(key, bool))

    def finish(self, not_built: Mapping[str, Any] | None = None) -> None:
        """`not_built` names features that are missing, each with the value that, like null, switches it off."""
        for key, value in self._values.items():
            if not not_built or key not in not_built:
                raise RequestError(f"unknown field {self._prefix}{key}")
            off = not_built[key]
            # Python has 0 == False, but `logprobs: 0` asks for something and `logprobs: false` does not.
            if value is not None and (value != off or isinstance(value, bool) != isinstance(off, bool)):
                hint = "" if off is None else f", except as {json.dumps(off)}"
                raise RequestError(f"{self._prefix}{key} is not supported{hint}")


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


def parse(body: bytearray) -> Fields:
    try:
        document = json.loads(body)
    except RecursionError:
        raise RequestError(f"the body is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    _check(document, "the body", 0)
    return Fields(document)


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
        raise RequestError(f"the body is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        for key, item in value.items():
            _check(key, "a field's name", depth)
            _check(item, key, depth + 1)
    elif isinstance(value, list):
        for item in value:
            if type(item) is not int:
                _check(item, name, depth + 1)
