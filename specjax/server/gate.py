"""Decides which requests get in, and counts those that are open."""

import hashlib
import hmac

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specjax.server.page import page_response
from specjax.server.relay import error_response

PUBLIC = ("/health", "/health_generate", "/metrics")
_WHILE_DRAINING = ("/metrics", "/abort_request")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.open = 0
        self.draining = False
        self._app, self._digest = app, _digest(api_key.encode()) if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope["path"], Headers(scope=scope)):
            return await refusal(scope, receive, send)
        self.open += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open -= 1

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if self._digest and path not in PUBLIC:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if (
                not hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._digest)
                or scheme.lower() != "bearer"
            ):
                # A browser cannot send the key when it opens the page, so the page is what asks for it.
                message = "send the server's API key as 'Authorization: Bearer KEY'"
                response = page_response(401) if path == "/" else error_response(401, message)
                response.headers["www-authenticate"] = "Bearer"
                return response
        # Any site could otherwise make its visitors' browsers abort requests or start work on a server of theirs.
        if headers.get("sec-fetch-site") == "cross-site" and path != "/":
            return error_response(403, "requests from the pages of other sites are refused")
        if self.draining and path not in _WHILE_DRAINING:
            response = error_response(503, "the server is shutting down")
            response.headers["connection"] = "close"
            return response
        return None


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()
