"""The routes."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specjax.engine.engine import Engine
from specjax.errors import EngineError, RequestError
from specjax.server import body
from specjax.server.call import Call
from specjax.server.completions import ChatCompletion, Completion
from specjax.server.generate import Generate
from specjax.server.relay import Pacer, Relay, error_response, json_response
from specjax.server.settings import ServerSettings

log = logging.getLogger(__name__)

_STATUS = {RequestError: 400, ClientDisconnect: 400, EngineError: 503}


def create_app(engine: Engine, settings: ServerSettings) -> FastAPI:
    # FastAPI's documentation pages would load scripts from other hosts.
    app = FastAPI(title="specjax", docs_url=None, redoc_url=None, openapi_url=None)
    for kind in (*_STATUS, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    _add_generation(app, engine, settings)
    _add_information(app, engine, settings)
    if engine.generation_config.get("repetition_penalty") not in (None, 1):
        log.warning("The model's default repetition_penalty is not applied: penalties are not supported")
    return app


def _add_generation(app: FastAPI, engine: Engine, settings: ServerSettings) -> None:
    pacer = Pacer()

    async def answer(request: Request, read: Callable[[Engine, body.Fields, Any], Call], option: Any) -> Response:
        data = await body.receive(request)
        # A large prompt takes seconds to template and tokenise, and the other streams must go on meanwhile.
        return Relay(engine, pacer, await asyncio.to_thread(lambda: read(engine, body.parse(data), option)))

    @app.post("/generate")
    async def generate(request: Request) -> Response:
        return await answer(request, Generate, settings.incremental_streaming_output)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, Completion, settings.model_name)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatCompletion, settings.model_name)

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        await body.receive(request)  # `Relay` takes any further message for a disconnect
        probe = {"input_ids": [0], "sampling_params": {"max_new_tokens": 1, "temperature": 0, "sampling_seed": 0}}
        return Relay(engine, pacer, Generate(engine, body.Fields(probe), incremental=False))


def _add_information(app: FastAPI, engine: Engine, settings: ServerSettings) -> None:
    started = int(time.time())

    @app.get("/health")
    async def health() -> Response:
        return error_response(503, engine.failure) if engine.failure else Response()

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": settings.model_name, "object": "model", "created": started, "owned_by": "specjax"}
        model |= {"root": settings.model_path, "max_model_len": engine.max_tokens}
        return json_response({"object": "list", "data": [model]})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        return json_response(dataclasses.asdict(settings) | engine.info() | {"served_model_name": settings.model_name})

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> Response:
        paths = {"model_path": settings.model_path, "tokenizer_path": settings.tokenizer_path or settings.model_path}
        return json_response({**paths, "is_generation": True})


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        response.headers.update(error.headers or {})
        return response
    status = _STATUS.get(type(error))
    return error_response(status, str(error)) if status else error_response(500, "internal error; see the server's log")
