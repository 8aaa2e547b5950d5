"""Runs the app on uvicorn, from a socket that is already open."""

import asyncio
import json
import socket

import uvicorn

from specjax.engine.engine import Engine
from specjax.server.app import create_app
from specjax.server.settings import ServerSettings


class Listener(uvicorn.Server):
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        # uvicorn's 5 s of keep-alive equal that of httpx, so a connection could close just as it is reused.
        options = {"log_level": "warning", "lifespan": "off", "timeout_keep_alive": 75, "timeout_graceful_shutdown": 5}
        super().__init__(uvicorn.Config(create_app(engine, settings), **options))  # type: ignore[arg-type]
        self._engine, self._settings = engine, settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for sock in sockets or ():
            print(self._greeting(*sock.getsockname()[:2]), flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn waits for open requests, and closing the engine ends them with an error.
        await asyncio.to_thread(self._engine.close)
        await super().shutdown(sockets)

    def _greeting(self, host: str, port: int) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        route, request = "/v1/completions", {"prompt": "The capital of France is", "max_tokens": 16}
        if self._engine.tokenizer.chat_template:
            messages = [{"role": "user", "content": "Write a Python function that reverses a string."}]
            route, request = "/v1/chat/completions", {"messages": messages, "return_spec_tokens_details": True}
            if self._engine.max_tokens >= 256:  # otherwise the default, whatever fits, is short enough
                request["max_tokens"] = 64
        target = f"'{url}{route}'" if ":" in host else url + route
        return (
            f"Serving {self._settings.model_name} at {url}. Try:\n\n"
            f"curl {target} -H 'Content-Type: application/json' -d '{json.dumps(request | {'temperature': 0})}'\n"
        )
