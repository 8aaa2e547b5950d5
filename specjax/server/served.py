"""What every route needs to know of the model."""

from typing import TypeVar

from specjax.config.server import ServerSettings
from specjax.engine.engine import Engine
from specjax.errors import ConfigError, RequestError
from specjax.server.parsers.detect import tool_format_for
from specjax.server.parsers.formats import ToolFormat
from specjax.server.schemas import Generation
from specjax.server.tokens import Vocabulary

ABody = TypeVar("ABody", bound=Generation)


class ServedModel:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.vocabulary = Vocabulary(engine.tokenizer)
        self._adapters = settings.adapters
        for name in set(self._adapters) & set(settings.model_names):
            raise ConfigError(f"{name} names both the model and an adapter")

    def with_adapter(self, body: ABody) -> ABody:
        """With the `lora_path` that its `model` stands for: vLLM takes an adapter's name, and SGLang MODEL:ADAPTER."""
        if not self._adapters or body.model in (None, *self.settings.model_names):
            return body
        prefixes = ["", *(f"{name}:" for name in self.settings.model_names)]
        named = {prefix + adapter: adapter for prefix in prefixes for adapter in self._adapters}.get(body.model or "")
        if named is None:  # a misspelt adapter must not get the base model's answer
            known = ", ".join([*self.settings.model_names, *self._adapters])
            raise RequestError(f"model {body.model!r} is not served; {known} are")
        if body.lora_path not in (None, named):
            raise RequestError("model and lora_path name different adapters")
        return body.model_copy(update={"lora_path": named})

    def name_for(self, body: Generation) -> str:
        """What the reply calls its model."""
        return body.lora_path or self.settings.model_name

    @property
    def template(self) -> str:
        """The chat template's source, to see what it can do. A tokenizer may have one for each use."""
        template = self.engine.tokenizer.chat_template or ""
        return "".join(template.values()) if isinstance(template, dict) else template

    @property
    def tool_format(self) -> ToolFormat | None:
        return tool_format_for(self.template, self.settings.tool_call_parser, self.settings.reasoning_parser)
