"""The settings that only the server has."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from specjax.config.fields import Form, setting
from specjax.config.parser_names import (
    HARMONY_REASONING_PARSERS,
    HARMONY_TOOL_PARSERS,
    REASONING_PARSERS,
    TOOL_PARSERS,
)
from specjax.config.settings import Settings
from specjax.errors import ConfigError

_KEY_VARIABLES = ("SPECJAX_API_KEY", "VLLM_API_KEY")
_HOST = re.compile(r"(?P<name>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://" + _HOST.pattern)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}  # which browsers leave out
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    host: str = setting("127.0.0.1", "the address to listen on (default: 127.0.0.1)")
    port: int = setting(30000, "the port to listen on; 0 picks a free one (default: 30000)", low=0, high=65535)
    served_model_name: str | tuple[str, ...] | None = setting(
        None, "the model's names in the routes; replies carry the first (default: its path)", form=Form.SEVERAL
    )
    incremental_streaming_output: bool = setting(False, "stream only the new text and ids from /generate")
    reasoning_parser: str | None = setting(
        None, "return reasoning apart from a chat reply's content", choices=REASONING_PARSERS
    )
    tool_call_parser: str = setting(
        "auto", "how the model writes tool calls; auto reads it from the chat template", choices=("auto", *TOOL_PARSERS)
    )
    default_chat_template_kwargs: str | None = setting(
        None, "variables for the chat template, unless a request sets them", form=Form.JSON
    )
    api_key: str | tuple[str, ...] | None = setting(
        None, f"the keys, one of which clients must send (default: ${_KEY_VARIABLES[0]}, or none)",
        form=Form.SEVERAL, secret=True,
    )  # fmt: skip
    allowed_media_domains: str | None = setting(
        None, "the only hosts that images are fetched from, each as HOST or HOST:PORT (default: none)", form=Form.COMMAS
    )
    allowed_origins: str | None = setting(
        None, "the sites whose pages may call the server, each as SCHEME://HOST[:PORT], or * (default: none)",
        form=Form.COMMAS,
    )  # fmt: skip
    allowed_weights_dirs: str | tuple[str, ...] | None = setting(
        None, "the folders within which /update_weights_from_disk may read (default: none)", form=Form.SEVERAL
    )
    enable_memory_saver: bool = setting(
        False, "let clients pause the engine and release its cache's memory", "--enable-sleep-mode"
    )
    listen_when_ready: bool = setting(False, "keep the port closed until requests are served, for probes over TCP")
    drain_timeout: float = setting(30.0, "seconds that open requests get after SIGTERM (default: 30)", low=0)
    profile_dir: str | None = setting(None, "where /start_profile writes (default: a new temporary folder)")

    log_level: str = setting("info", "the least that is logged (default: info)", choices=_LOG_LEVELS)
    log_level_http: str | None = setting(
        None, "the same for the lines on requests (default: --log-level)", "--uvicorn-log-level", choices=_LOG_LEVELS
    )
    log_format: str = setting(
        "text", "how each line of the log is written (default: text)", "--log-requests-format", choices=("text", "json")
    )
    disable_access_log: bool = setting(
        False, "log only the requests that are refused or fail", "--disable-uvicorn-access-log"
    )
    log_requests: bool = setting(False, "also log each completion, by default with its prompt and output")
    log_requests_level: int = setting(
        2, "what that holds: 0 figures, 1 also sampling options, 2 also texts, 3 uncut (default: 2)", low=0, high=3
    )
    max_log_len: int = setting(2048, "characters of a logged prompt or output (default: 2048)", low=0)
    otlp_traces_endpoint: str | None = setting(None, "an OpenTelemetry collector to send spans to (default: none)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_key is None:
            self._resolve("api_key", _key_from_the_environment())
        self._check_keys()
        self._check_parsers()
        allowed_hosts(self.allowed_media_domains)
        _origins(self.allowed_origins)
        self._check_traces_url()
        self._check_weights_dirs()

    @property
    def model_names(self) -> list[str]:
        return [name for name in _as_list(self.served_model_name) if name] or [self.model_path]

    @property
    def model_name(self) -> str:
        return self.model_names[0]

    @property
    def api_keys(self) -> list[str]:
        """Empty if the server is open to all."""
        return _as_list(self.api_key)

    @property
    def template_defaults(self) -> dict[str, Any]:
        """The chat template's variables, under those of a request."""
        return json.loads(self.default_chat_template_kwargs or "{}")

    @property
    def origins(self) -> list[str]:
        """As browsers spell them."""
        return _origins(self.allowed_origins)

    @property
    def weights_dirs(self) -> list[Path]:
        return [Path(folder).expanduser() for folder in _as_list(self.allowed_weights_dirs)]

    @property
    def traces_url(self) -> str | None:
        """SGLang gives the collector as HOST:PORT."""
        endpoint = self.otlp_traces_endpoint
        return endpoint if endpoint is None or "://" in endpoint else f"http://{endpoint}"

    def _check_traces_url(self) -> None:
        if self.traces_url is None:
            return
        try:
            url = urlsplit(self.traces_url)
            is_sound = url.scheme in ("http", "https", "grpc") and url.hostname and url.port != 0
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ConfigError("otlp_traces_endpoint must be HOST:PORT, or a URL that starts with http, https or grpc")
        if url.username or url.password or url.query:  # /server_info shows the settings
            raise ConfigError("otlp_traces_endpoint cannot hold a user or a query: set OTEL_EXPORTER_OTLP_HEADERS")

    def _check_weights_dirs(self) -> None:
        for given, folder in zip(_as_list(self.allowed_weights_dirs), self.weights_dirs, strict=True):
            if not given or not folder.is_dir():  # an empty name is most likely an unset shell variable
                raise ConfigError(f"allowed_weights_dirs must list folders that exist, but has {given!r}")
        if self.weights_dirs and self.nnodes > 1:
            raise ConfigError("allowed_weights_dirs needs a single host: weights cannot be updated with nnodes above 1")

    def _check_keys(self) -> None:
        for key in self.api_keys:
            # An empty key is most likely an unset shell variable, and must not leave the server open.
            if not key or key != key.strip() or not key.isprintable():
                raise ConfigError("api_key must be printable text, not empty and with no space at its ends")

    def _check_parsers(self) -> None:
        if self.reasoning_parser is None or self.tool_call_parser == "auto":
            return
        harmony_reasoning = self.reasoning_parser in HARMONY_REASONING_PARSERS
        harmony_tools = self.tool_call_parser in HARMONY_TOOL_PARSERS
        if harmony_reasoning != harmony_tools:
            raise ConfigError("reasoning_parser and tool_call_parser must both be gpt-oss's, or neither")


def allowed_hosts(listed: str | None) -> set[tuple[str, int | None]]:
    """Each host of a list such as `a.example,b.example:8080`, with its port if it has one."""
    if listed is None:
        return set()
    return {_host_and_port(entry) for entry in re.split(r"\s*[,\s]\s*", listed.strip())}


def _host_and_port(entry: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(entry.lower())
    port = int(match["port"]) if match and match["port"] else None
    if not match or (port is not None and not 0 < port < 2**16):
        raise ConfigError(f"allowed_media_domains must list exact hosts, as HOST or HOST:PORT, but has {entry!r}")
    return match["name"].strip("[]"), port


def _origins(listed: str | None) -> list[str]:
    """From a list with commas or spaces, or from vLLM's JSON."""
    if listed is None:
        return []
    if not listed.lstrip().startswith("["):
        return [_origin(entry) for entry in re.split(r"\s*[,\s]\s*", listed.strip())]
    try:
        return [_origin(str(entry)) for entry in json.loads(listed)]
    except json.JSONDecodeError as error:
        raise ConfigError(f"allowed_origins is not valid JSON: {error}") from None


def _origin(entry: str) -> str:
    origin = entry.lower().removesuffix("/")
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise ConfigError(f"allowed_origins must list exact origins, as SCHEME://HOST[:PORT], or *, but has {entry!r}")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _key_from_the_environment() -> str | None:
    for variable in _KEY_VARIABLES:
        if os.environ.get(variable):
            return os.environ[variable]
    return None


def _as_list(value: str | tuple[str, ...] | None) -> list[str]:
    if value is None:
        return []
    return [value] if isinstance(value, str) else list(value)
