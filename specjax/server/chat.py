"""Turns a chat request's conversation into a prompt."""

import inspect
from typing import Any

from specjax.engine.engine import Engine
from specjax.errors import RequestError
from specjax.server.body import Fields

# Templates silently drop roles that they do not know, and few know OpenAI's newer name for "system".
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# What comes along when a client sends one of our replies, or OpenAI's, back as history.
_NOT_BUILT: dict[str, Any] = {"tool_calls": [], "annotations": []} | dict.fromkeys(
    ("tool_call_id", "function_call", "refusal", "audio")
)


def chat_prompt(engine: Engine, body: Fields) -> list[int]:
    messages = body.take("messages", list, required=True)
    if not messages:
        raise RequestError("messages is empty")
    variables = body.take("chat_template_kwargs", dict, default={})
    # transformers takes the template's variables and its own options, `chat_template` among them, as one set.
    own = inspect.signature(engine.tokenizer.apply_chat_template).parameters
    reserved = {*own, *engine.tokenizer.special_tokens_map, "self", "messages", "conversations"}
    if refused := sorted(reserved & set(variables)):
        raise RequestError(f"chat_template_kwargs may not set {refused[0]}")
    return engine.chat_prompt([_message(item, f"messages[{i}]") for i, item in enumerate(messages)], **variables)


def _message(item: Any, name: str) -> dict[str, str]:
    fields = Fields(item, name)
    role, content = fields.take("role", str, required=True), fields.take("content", str, list)
    extras = {key: value for key in ("name", "reasoning_content") if (value := fields.take(key, str)) is not None}
    fields.finish(_NOT_BUILT)
    if role not in _ROLES:
        raise RequestError(f"{name}.role {role!r} is not supported; choose from {', '.join(_ROLES)}")
    if content is None:
        raise RequestError(f"{name}.content is required")
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{name}.content[{i}]") for i, part in enumerate(content))
    return {"role": _ROLES[role], "content": content, **extras}


def _text(part: Any, name: str) -> str:
    fields = Fields(part, name)
    if (kind := fields.take("type", str, required=True)) != "text":
        raise RequestError(f"{name}.type {kind!r} is not supported, only 'text'")
    text: str = fields.take("text", str, required=True)
    fields.finish()
    return text
