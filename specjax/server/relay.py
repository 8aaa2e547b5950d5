"""Carries replies from the engine's thread to HTTP clients, using little of the interpreter that both share."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from specjax.engine.engine import Engine
from specjax.engine.request import Reply, extend
from specjax.errors import EngineError
from specjax.server.call import Call, error_body, to_json
from specjax.server.metrics import Metrics

# Seconds. Writing an event takes a fraction of the first figure, so streams never claim most of the interpreter.
_PAUSE_PER_STREAM, _LONGEST_PAUSE = 0.0004, 0.05
# Cumulative events grow with the output. Past this size they come less often, so their cost a token stays flat.
_LARGE_EVENT, _BYTES_PER_SECOND = 2**14, 2**20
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

    def __init__(self, engine: Engine, pacer: Pacer, metrics: Metrics, call: Call) -> None:
        super().__init__()
        self._engine, self._pacer, self._metrics, self._call = engine, pacer, metrics, call
        self._loop, self._news, self._ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        self._first_tokens: dict[int, float] = {}  # seconds from each request's arrival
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
        if first := index not in self._first_tokens:
            self._first_tokens[index] = time.perf_counter() - self._call.requests[index].arrived
        last = part["meta_info"]["finish_reason"]
        self._parts.append((index, part))
        if last:
            self._loop.call_soon_threadsafe(self._ended.set)
        if last or (first and self._call.stream):
            self._loop.call_soon_threadsafe(self._news.set)
        elif self._call.stream:
            self._pacer.wake(self._loop, self._news)

    async def _updates(self) -> AsyncIterator[dict[int, Reply]]:
        """What each request has added since the last update, until all are finished."""
        unfinished = len(self._replies)
        while unfinished:
            await self._news.wait()
            self._news.clear()
            self._ended.clear()
            update: dict[int, Reply] = {}
            while self._parts:
                index, part = self._parts.popleft()
                meta = part["meta_info"]
                if reason := meta["finish_reason"]:
                    unfinished -= 1
                    if reason["type"] != "abort":
                        self._metrics.observe(self._first_tokens[index], meta["e2e_latency"], meta["completion_tokens"])
                    elif "status_code" in reason or self._engine.failure:  # as opposed to /abort_request
                        yield update
                        raise EngineError(reason["message"])
                self._call.observe(index, part)
                extend(self._replies[index], part)
                if update.setdefault(index, part) is not part:
                    extend(update[index], part)
            yield update

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._updates():
                pass
            if any(request.params.return_logprob for request in self._call.requests):  # these can be millions
                response = json_response(await run_in_threadpool(self._call.whole, self._replies))
            else:
                response = json_response(self._call.whole(self._replies))
        except EngineError as error:
            response = error_response(self._failure_status, str(error))
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in self._updates():
                # A prompt's logprobs can be millions. This pool is not the one in which bodies wait for grammars.
                scored = any(part["meta_info"].get("input_token_logprobs") for part in update.values())
                if events := await run_in_threadpool(self._events, update) if scored else self._events(update):
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
                if len(events) > _LARGE_EVENT * len(update) and not all(map(_is_finished, update.values())):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._ended.wait(), min(len(events) / _BYTES_PER_SECOND, 1))
            last = self._call.last_event(self._replies)
        except EngineError as error:
            last = to_json(error_body(self._failure_status, str(error)))
        events = "".join(f"data: {data}\n\n" for data in (last, "[DONE]") if data)
        await send({"type": "http.response.body", "body": events.encode()})

    def _events(self, update: dict[int, Reply]) -> str:
        return "".join(f"data: {self._call.event(*item)}\n\n" for item in update.items())

    @property
    def _failure_status(self) -> int:
        return 503 if self._engine.failure else 500


def _is_finished(reply: Reply) -> bool:
    return bool(reply["meta_info"]["finish_reason"])
