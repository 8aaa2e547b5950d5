"""The routes."""

import dataclasses
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

from fastapi import Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import specjax
from specjax.config.server import ServerSettings
from specjax.engine import jobs
from specjax.engine.engine import Engine
from specjax.engine.inputs.processor import no_images
from specjax.errors import ConfigError, ContextOverflowError, EngineError, QueueFullError, RequestError
from specjax.server import rollouts, tokenizing
from specjax.server.access_log import source_of
from specjax.server.body import Body, WithImages
from specjax.server.call import Call
from specjax.server.errors import MESSAGES, RESPONSES
from specjax.server.exchange import Exchange
from specjax.server.fetch import Fetcher
from specjax.server.json_text import json_chunks
from specjax.server.metrics import Metrics
from specjax.server.page import page_response
from specjax.server.profiler import Profiler
from specjax.server.prompt import PromptWriter
from specjax.server.protocols.chat import ChatCompletion
from specjax.server.protocols.chat_body import ChatBody
from specjax.server.protocols.completions import Completion
from specjax.server.protocols.completions_body import CompletionBody
from specjax.server.protocols.generate import Generate
from specjax.server.protocols.generate_body import GenerateBody, GenerateSampling
from specjax.server.protocols.messages import Messages
from specjax.server.protocols.messages_body import CountTokensBody, MessagesBody
from specjax.server.protocols.responses import Responses
from specjax.server.protocols.responses_body import ResponsesBody
from specjax.server.protocols.responses_store import ResponseStore
from specjax.server.relay import Pacer, Relay, error_response, json_response
from specjax.server.routes import App
from specjax.server.schemas import List
from specjax.server.served import ServedModel
from specjax.server.uploads import discard_body
from specjax.server.work import run_job, while_connected

log = logging.getLogger(__name__)

_STATUS = {RequestError: 400, ClientDisconnect: 400, QueueFullError: 429, EngineError: 503}


class AbortBody(Body):
    rid: str | None = None
    abort_all: bool | None = None


class ProfileBody(Body):
    """SGLang's benchmark always sends these. They have no effect, and the reply says so."""

    NOT_BUILT: ClassVar = {"profile_by_stage": False}
    output_dir: str | None = None
    activities: List[str] | None = None


def create_app(engine: Engine, settings: ServerSettings) -> App:
    app = App(secured=bool(settings.api_keys), fetch_images=_image_fetcher(engine, settings))
    for kind in (*_STATUS, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _on_error)
    model = ServedModel(engine, settings)
    metrics = app.state.metrics = Metrics(engine, settings.model_name)
    pacer = Pacer()

    def relay(call: Call) -> Response:
        return Relay(engine, pacer, metrics, call)

    _add_generate(app, model, relay)
    _add_completions(app, model, relay)
    _add_responses(app, model, relay)
    _add_messages(app, model, relay)
    _add_tokenizer(app, model)
    _add_probes(app, engine)
    _add_information(app, engine, settings, metrics)
    _add_control(app, engine, Profiler(settings.profile_dir))
    rollouts.add_routes(app, engine, settings)
    if engine.settings.disable_logit_features and engine.generation_config.get("repetition_penalty") not in (None, 1):
        log.warning("The model's default repetition_penalty is not applied, because of --disable-logit-features")
    return app


def _image_fetcher(engine: Engine, settings: ServerSettings) -> Callable[[WithImages], Awaitable[None]]:
    max_images = engine.info()["max_images"]
    if settings.allowed_media_domains and not max_images:
        raise ConfigError(f"allowed_media_domains is set, but {settings.model_path} is served without an image encoder")
    fetcher = Fetcher(settings.allowed_media_domains)

    async def fetch(body: WithImages) -> None:
        if not max_images:
            raise no_images(engine.settings)
        count = len(body.urls())
        if count > max_images:
            raise RequestError(f"the body has {count} images, but the limit is {max_images} (max_images)")
        await body.fetch(fetcher)

    return fetch


def _add_generate(app: App, model: ServedModel, relay: Callable[[Call], Response]) -> None:
    @app.take(GenerateBody, "/generate", respond=relay, streams=True)
    def generate(body: GenerateBody) -> Call:
        """Text, ids and figures, in SGLang's format."""
        return Generate(model.engine, body, model.settings.incremental_streaming_output)

    @app.get("/health_generate")
    async def health_generate(request: Request) -> Response:
        """As /health, after generating a token."""
        await discard_body(request)  # `Relay` takes any further message for a disconnect
        params = GenerateSampling(max_new_tokens=1, temperature=0, sampling_seed=0)
        return relay(Generate(model.engine, GenerateBody(input_ids=[0], sampling_params=params), incremental=False))


def _add_completions(app: App, model: ServedModel, relay: Callable[[Call], Response]) -> None:
    @app.take(CompletionBody, "/v1/completions", respond=relay, streams=True)
    def completions(body: CompletionBody) -> Call:
        return Completion(model, model.with_adapter(body))

    @app.take(ChatBody, "/v1/chat/completions", respond=relay, streams=True)
    def chat_completions(body: ChatBody) -> Call:
        return ChatCompletion(model, model.with_adapter(body))


def _add_responses(app: App, model: ServedModel, relay: Callable[[Call], Response]) -> None:
    store = ResponseStore()

    @app.take(ResponsesBody, RESPONSES, respond=relay, streams=True)
    def responses(body: ResponsesBody) -> Call:
        return Responses(model, model.with_adapter(body), store)

    @app.take(ResponsesBody, f"{RESPONSES}/input_tokens", respond=json_response)
    def count_input_tokens(body: ResponsesBody) -> dict[str, Any]:
        prompt = PromptWriter(model, body.conversation(body.history(store))).token_ids()
        return {"object": "response.input_tokens", "input_tokens": len(prompt)}

    @app.get(RESPONSES + "/{response_id}")
    async def stored_response(response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("stream is not supported: a stored response has no events")
        return Response(store.get(response_id).json, media_type="application/json")

    @app.delete(RESPONSES + "/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _add_messages(app: App, model: ServedModel, relay: Callable[[Call], Response]) -> None:
    @app.take(MessagesBody, MESSAGES, respond=relay, streams=True)
    def messages(body: MessagesBody) -> Call:
        """In Anthropic's format."""
        return Messages(model, model.with_adapter(body))

    @app.take(CountTokensBody, f"{MESSAGES}/count_tokens", respond=json_response)
    def count_tokens(body: CountTokensBody) -> dict[str, Any]:
        return {"input_tokens": len(PromptWriter(model, body.conversation()).token_ids())}


def _add_tokenizer(app: App, model: ServedModel) -> None:
    respond = functools.partial(Response, media_type="application/json")

    @app.take(tokenizing.TokenizeBody, "/tokenize", "/v1/tokenize", respond=respond)
    def tokenize(body: tokenizing.TokenizeBody) -> bytes:
        return b"".join(json_chunks(tokenizing.tokenize(model, body)))

    @app.take(tokenizing.DetokenizeBody, "/detokenize", "/v1/detokenize", respond=respond)
    def detokenize(body: tokenizing.DetokenizeBody) -> bytes:
        """Unless told, SGLang's `text` skips special tokens and vLLM's `prompt` keeps them."""
        return b"".join(json_chunks(tokenizing.detokenize(model, body)))


def _add_probes(app: App, engine: Engine) -> None:
    """`StandIn` answers them until the server is up, and `Gate` refuses all but /live while it shuts down."""

    async def probe(request: Request) -> Response:
        return error_response(request.scope["path"], 503, engine.failure) if engine.failure else Response()

    for name, description in (
        ("live", "200, or 503 once the engine has stopped and the process should be restarted."),
        ("ready", "200 while requests are served. 503 before that, and after."),
        ("health", "200, or 503 once the engine has stopped or the server is shutting down."),
    ):
        app.get(f"/{name}", name=name, description=description, response_class=Response)(probe)
        app.head(f"/{name}", include_in_schema=False)(probe)


def _add_information(app: App, engine: Engine, settings: ServerSettings, metrics: Metrics) -> None:
    started = int(time.time())
    version = specjax.__version__

    @app.get("/", response_class=HTMLResponse)
    async def page() -> Response:
        """A page that shows speculation at work."""
        return page_response()

    @app.get("/version")
    async def get_version() -> Response:
        return json_response({"version": version})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        """The one model, under each of its names, and then its adapters."""
        names = [*settings.model_names, *settings.adapters]
        if "anthropic-version" in request.headers:
            created_at = datetime.fromtimestamp(started, UTC).isoformat()
            about = {"type": "model", "created_at": created_at, "max_input_tokens": engine.max_tokens}
            data = [{"id": name, "display_name": name, **about} for name in names]
            return json_response({"data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]})
        about = {"object": "model", "created": started, "owned_by": "specjax"}
        about |= {"root": settings.model_path, "max_model_len": engine.max_tokens}
        adapters = {name: {"root": path, "parent": settings.model_name} for name, path in settings.adapters.items()}
        data = [{"id": name, **about, **adapters.get(name, {})} for name in names]
        return json_response({"object": "list", "data": data})

    @app.get("/server_info")
    @app.get("/get_server_info")
    async def server_info() -> Response:
        """The resolved settings and live figures."""
        info = dataclasses.asdict(settings) | engine.info() | {"served_model_name": settings.model_name}
        del info["api_key"]
        return json_response(info)

    @app.get("/model_info")
    @app.get("/get_model_info")
    async def model_info() -> Response:
        info = {
            "model_path": settings.model_path,
            "tokenizer_path": settings.tokenizer_path or settings.model_path,
            "is_generation": True,
            "has_chat_template": bool(engine.tokenizer.chat_template),
            "has_image_understanding": bool(engine.info()["max_images"]),
            "weight_version": engine.info()["weight_version"],
        }
        return json_response(info)


def _add_control(app: App, engine: Engine, profiler: Profiler) -> None:
    @app.take(AbortBody, "/abort_request", respond=json_response, lane=jobs.CONTROL)
    def abort_request(body: AbortBody) -> dict[str, Any]:
        """Ends the requests with this `rid` or completion id, or all."""
        if not body.rid and not body.abort_all:
            raise RequestError("give rid or abort_all")
        engine.abort_request(body.rid, abort_all=bool(body.abort_all))
        return {"success": True}

    @app.get("/flush_cache")
    @app.post("/flush_cache")
    @app.post("/reset_prefix_cache")
    async def flush_cache(request: Request, timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        """Empties the prefix cache, if no request is open or none is within `timeout` seconds."""
        await discard_body(request)
        flushed = run_job(lambda: engine.flush_cache(timeout), jobs.ASIDE, request.scope)
        if not await while_connected(flushed, request.receive):
            raise RequestError("the cache was not flushed, because requests are open")
        return json_response({"success": True})

    @app.take(ProfileBody, "/start_profile", respond=json_response, lane=jobs.CONTROL)
    def start_profile(body: ProfileBody) -> dict[str, Any]:
        """Starts JAX's profiler, which writes to the server's --profile-dir."""
        folder = profiler.start()
        unused = list(body.given("output_dir", "activities"))
        for name in unused:
            log.warning("/start_profile: %s has no effect: host and device are traced, to %s", name, folder)
        return {"output_dir": folder, "without_effect": unused}

    @app.post("/stop_profile")
    def stop_profile() -> Response:
        return json_response({"output_dir": profiler.stop()})


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    exchange = Exchange.of(request.scope)
    exchange.error = error
    exchange.error_source = source_of(error)  # now, as Starlette drops the traceback once it has responded
    if isinstance(error, HTTPException):
        response = error_response(path, error.status_code, f"{request.method} {path}: {error.detail}")
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        return error_response(path, 400, "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors()))
    if isinstance(error, ContextOverflowError):
        return error_response(path, 400, str(error), error.limit)
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return error_response(path, status, str(error))
    return error_response(path, 500, "internal error; see the server's log")
