"""The routes by which a trainer pauses the engine, frees its cache and gives it weights, as SGLang and vLLM name them.

Each affects every client, so each is off until the operator turns it on.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Query, Request, Response

from specjax.config.server import ServerSettings
from specjax.engine import jobs
from specjax.engine.engine import Engine
from specjax.errors import ConfigError, RequestError
from specjax.server.body import Body
from specjax.server.errors import error_body
from specjax.server.relay import json_response
from specjax.server.routes import App
from specjax.server.schemas import List
from specjax.server.uploads import discard_body
from specjax.server.work import run_job, while_connected
from specjax.weights.hub import weight_files

_UPDATE = "/update_weights_from_disk"
_CACHE = "kv_cache"
_VllmMode = Literal["abort", "wait", "keep"]


class UpdateWeightsBody(Body):
    """`torch_empty_cache`, `recapture_cuda_graph` and `token_step` are SGLang's, and have nothing to act on."""

    NOT_BUILT: ClassVar = {"is_async": False, "flush_cache": True}
    model_path: str | None = None
    speculative_draft_model_path: str | None = None
    load_format: Literal["auto", "hf", "safetensors"] | None = None
    weight_version: str | None = None
    abort_all_requests: bool | None = None
    keep_pause: bool | None = None
    torch_empty_cache: bool | None = None
    recapture_cuda_graph: bool | None = None
    token_step: int | None = None


class PauseBody(Body):
    mode: Literal["abort", "wait", "retract", "in_place"] | None = None


class ContinueBody(Body):
    torch_empty_cache: bool | None = None


class MemoryBody(Body):
    """Only the cache is ever freed. The reply names the other tags as without effect."""

    tags: List[Literal["kv_cache", "weights", "cuda_graph"]] | None = None

    @property
    def has_cache(self) -> bool:
        return not self.tags or _CACHE in self.tags

    @property
    def reply(self) -> dict[str, Any]:
        return {"success": True, "without_effect": [tag for tag in self.tags or () if tag != _CACHE]}


def add_routes(app: App, engine: Engine, settings: ServerSettings) -> None:
    _add_update(app, engine, settings)
    _add_sglang_control(app, engine, settings)
    _add_vllm_control(app, engine, settings)


def _add_update(app: App, engine: Engine, settings: ServerSettings) -> None:
    def respond(reply: dict[str, Any]) -> Response:
        return json_response(reply, 200 if reply["success"] else 400)

    @app.take(UpdateWeightsBody, _UPDATE, respond=respond, lane=jobs.ASIDE)
    def update_weights_from_disk(body: UpdateWeightsBody) -> dict[str, Any]:
        """Serves the weights in a folder under --allowed-weights-dirs from now on. If that fails, nothing changes."""
        try:
            version = _update(engine, body, settings)
        except (ConfigError, RequestError) as error:
            # SGLang's clients read the first three, and others the error.
            failure = error_body(_UPDATE, 400, str(error))
            return {"success": False, "message": failure["error"]["message"], "num_paused_requests": 0, **failure}
        stats = engine.stats()
        is_paused = engine.info()["is_paused"]
        return {
            "success": True,
            "message": f"Serving version {version} of the weights.",
            "num_paused_requests": stats.running_requests + stats.waiting_requests if is_paused else 0,
            "weight_version": version,
        }


def _update(engine: Engine, body: UpdateWeightsBody, settings: ServerSettings) -> str:
    if not settings.weights_dirs:
        raise RequestError(f"{_UPDATE} is off: start the server with --allowed-weights-dirs")
    given = body.given("model_path", "speculative_draft_model_path")
    if not given:
        raise RequestError("give model_path, speculative_draft_model_path or both")
    folders = {field: _allowed(field, path, settings.weights_dirs) for field, path in given.items()}
    if body.keep_pause and not engine.info()["is_paused"]:
        raise RequestError("keep_pause needs a paused engine: call /pause_generation first, whose pause is always kept")
    return engine.update_weights(
        folders.get("model_path"),
        folders.get("speculative_draft_model_path"),
        weight_version=body.weight_version,
        abort_all_requests=bool(body.abort_all_requests),
    )


def _allowed(field: str, path: str, roots: list[Path]) -> Path:
    """The error is the same whatever lies at a path that is not allowed."""

    def is_within(place: str | Path) -> bool:
        return any(Path(os.path.realpath(place)).is_relative_to(os.path.realpath(root)) for root in roots)

    if not (path.isprintable() and len(path) < 2**12 and is_within(path)):
        raise RequestError(f"{field} must be a folder within --allowed-weights-dirs")
    folder = Path(os.path.realpath(path))
    if not folder.is_dir():
        return folder  # which the engine refuses
    if not all(map(is_within, folder.glob("*.json"))) or not all(map(is_within, weight_files(str(folder)))):
        raise RequestError(f"{field} has a link or an index that leads out of --allowed-weights-dirs")
    return folder


def _add_sglang_control(app: App, engine: Engine, settings: ServerSettings) -> None:
    @app.take(PauseBody, "/pause_generation", respond=json_response, lane=jobs.ASIDE)
    def pause_generation(body: PauseBody) -> dict[str, Any]:
        """Stops all steps until /continue_generation. `mode` says what becomes of the open requests."""
        _check_pausing(settings)
        engine.pause_generation(body.mode or "abort")
        return {"message": "Generation is paused.", "status": "ok"}

    @app.take(ContinueBody, "/continue_generation", respond=json_response, lane=jobs.ASIDE)
    def continue_generation(_: ContinueBody) -> dict[str, Any]:
        _check_pausing(settings)
        engine.continue_generation()
        return {"message": "Generation goes on.", "status": "ok"}

    @app.take(MemoryBody, "/release_memory_occupation", respond=json_response, lane=jobs.ASIDE)
    def release_memory_occupation(body: MemoryBody) -> dict[str, Any]:
        """Frees the cache, once the open requests have ended or if they are paused."""
        _check_releasing(settings)
        if body.has_cache:
            engine.release_memory_occupation()
        return body.reply

    @app.take(MemoryBody, "/resume_memory_occupation", respond=json_response, lane=jobs.ASIDE)
    def resume_memory_occupation(body: MemoryBody) -> dict[str, Any]:
        _check_releasing(settings)
        if body.has_cache:
            engine.resume_memory_occupation()
        return body.reply


def _add_vllm_control(app: App, engine: Engine, settings: ServerSettings) -> None:
    def pause_as_vllm(mode: _VllmMode) -> None:
        engine.pause_generation("in_place" if mode == "keep" else mode)

    @app.post("/pause")
    async def pause(
        request: Request, mode: _VllmMode = "abort", wait_for_inflight_requests: bool = False, clear_cache: bool = True
    ) -> Response:
        """vLLM's /pause_generation. `keep` is `in_place`, and keeps the prefix cache too."""
        _check_pausing(settings)

        def work() -> None:
            pause_as_vllm("wait" if wait_for_inflight_requests else mode)
            if clear_cache and mode != "keep":
                engine.flush_cache()

        await _aside(work, request)
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume(request: Request) -> Response:
        """vLLM's /continue_generation."""
        _check_pausing(settings)
        await _aside(engine.continue_generation, request)
        return json_response({"status": "resumed"})

    @app.post("/sleep")
    async def sleep(
        request: Request, level: Annotated[int, Query(ge=0, le=2)] = 1, mode: _VllmMode = "abort"
    ) -> Response:
        """Pauses, and from level 1 on frees the cache. The weights stay on the device at every level."""
        _check_releasing(settings)

        def work() -> None:
            pause_as_vllm(mode)
            if level:
                engine.release_memory_occupation()

        await _aside(work, request)
        return json_response({"status": "sleeping", "level": level, "without_effect": ["weights"] if level else []})

    @app.post("/wake_up")
    async def wake_up(
        request: Request, tags: Annotated[list[Literal["kv_cache", "weights", "scheduling"]] | None, Query()] = None
    ) -> Response:
        """Undoes /sleep, unless `tags` names only the weights."""
        _check_releasing(settings)

        def work() -> None:
            if not tags or _CACHE in tags:
                engine.resume_memory_occupation()
            if set(tags or ()) != {"weights"}:
                engine.continue_generation()

        await _aside(work, request)
        return json_response({"status": "sleeping" if _is_sleeping(engine) else "awake"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": engine.info()["is_paused"]})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        """Whether the engine is paused, or its cache is released."""
        return json_response({"is_sleeping": _is_sleeping(engine)})


async def _aside(work: Callable[[], None], request: Request) -> None:
    await discard_body(request)
    await while_connected(run_job(work, jobs.ASIDE, request.scope), request.receive)


def _is_sleeping(engine: Engine) -> bool:
    info = engine.info()
    return bool(info["is_paused"] or info["is_memory_released"])


def _check_pausing(settings: ServerSettings) -> None:
    if not settings.enable_memory_saver and not settings.weights_dirs:
        raise RequestError("pausing is off: start the server with --allowed-weights-dirs or --enable-memory-saver")


def _check_releasing(settings: ServerSettings) -> None:
    if not settings.enable_memory_saver:
        raise RequestError("releasing memory is off: start the server with --enable-memory-saver")
