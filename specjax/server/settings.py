"""The settings that only the server has."""

from dataclasses import dataclass

from specjax.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    host: str = setting("127.0.0.1", "the address to listen on (default: 127.0.0.1)")
    port: int = setting(30000, "the port to listen on; 0 picks a free one (default: 30000)", low=0, high=65535)
    served_model_name: str | None = setting(None, "the model's name in the OpenAI routes (default: its path)")
    incremental_streaming_output: bool = setting(False, "stream only the new text and ids from /generate")

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model_path
