"""Carries replies from the engine's thread to HTTP clients, using little of the interpreter that both share."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specjax.engine.engine import Engine, extend
from specjax.engine.request import Reply
from specjax.errors import EngineError
from specjax.server.call import Call, error_body, to_json

# Seconds. Writing an event takes a fraction of the first figure, so streams never claim most of the interpreter.
_PAUSE_PER_STREAM, _LONGEST_PAUSE = 0.0004, 0.05
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def json_response(content: object, status: int = 200) -> Response:
    return Response(to_json(content), status, media_type="application/json")


def error_response(status: int, message: str) -> Response:
    return json_response(error_body(status, message), status)


class Pacer:
    """Wakes all streams that have news together, after a pause in which the engine finishes its step."""

    def __init__(self) -> None:
        self.streams = 0
        self._due: deque[asyncio.Event] = deque()
        self._ringing = False

    def wake(self, loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
        """Runs on the engine's thread."""
        self._due.append(news)
        if not self._ringing:
            self._ringing = True
            pause = min((self.streams - 1) * _PAUSE_PER_STREAM, _LONGEST_PAUSE)
            loop.call_soon_threadsafe(loop.call_later, pause, self._ring)

    def _ring(self) -> None:
        self._ringing = False  # before reading, so that whatever is added after the reading rings again
        while self._due:
            self._due.popleft().set()


class Relay(Response):
    """The response to a call. Sending it starts the requests, and however it ends, none is left running."""

    def __init__(self, engine: Engine, pacer: Pacer, call: Call) -> None:
        super().__init__()
        self._engine, self._pacer, self._call = engine, pacer, call
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Event()
        self._parts: deque[tuple[int, Reply]] = deque()
        self._replies = [Reply(text="", output_ids=[], meta_info={}) for _ in call.requests]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._engine.submit(self._call.requests, self._on_reply)
        answer = asyncio.create_task(self._stream(send) if self._call.stream else self._whole(scope, receive, send))
        # The body has been read, so the only message left to receive is that the client has gone.
        gone = asyncio.ensure_future(receive())
        self._pacer.streams += self._call.stream
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            self._pacer.streams -= self._call.stream
            answer.cancel()
            gone.cancel()
            self._engine.abort(self._call.requests)

    def _on_reply(self, index: int, part: Reply) -> None:
        """Runs on the engine's thread. A stream's first and last tokens do not wait for the pacer."""
        self._parts.append((index, part))
        meta = part["meta_info"]
        if meta["finish_reason"] or (self._call.stream and meta["completion_tokens"] == len(part["output_ids"])):
            self._loop.call_soon_threadsafe(self._news.set)
        elif self._call.stream:
            self._pacer.wake(self._loop, self._news)

    async def _updates(self) -> AsyncIterator[dict[int, Reply]]:
        """What each request has added since the last update, until all are finished."""
        unfinished = len(self._replies)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            update: dict[int, Reply] = {}
            while self._parts:
                index, part = self._parts.popleft()
                if reason := part["meta_info"]["finish_reason"]:
                    unfinished -= 1
                    if reason["type"] == "abort":
                        yield update
                        raise EngineError(reason["message"])
                extend(self._replies[index], part)
                if update.setdefault(index, part) is not part:
                    extend(update[index], part)
            yield update

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._updates():
                pass
            response = json_response(self._call.whole(self._replies))
        except EngineError as error:
            response = error_response(self._failure_status, str(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in self._updates():
                if events := "".join(f"data: {self._call.event(*item)}\n\n" for item in update.items()):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            last = self._call.last_event(self._replies)
        except EngineError as error:
            last = to_json(error_body(self._failure_status, str(error)))
        events = "".join(f"data: {data}\n\n" for data in (last, "[DONE]") if data)
        await send({"type": "http.response.body", "body": events.encode()})

    @property
    def _failure_status(self) -> int:
        return 503 if self._engine.failure else 500
