"""Reads files of prompts: Spec-Bench, ShareGPT and OpenAI messages as JSON lines or a JSON array, and plain text."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specjax.errors import ConfigError

log = logging.getLogger(__name__)

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_NEWLINE = re.compile(r"\r\n|\r|\n")  # str.splitlines would also split at characters that JSON strings may hold


@dataclass(frozen=True)
class Prompt:
    messages: list[dict[str, str]]  # up to and including the last user turn
    category: str
    place: str  # file and line, for error messages


def read_prompts(path: Path) -> list[Prompt]:
    """The file is JSON if its name says so or it starts like JSON records; else it has one prompt a line."""
    text, suffix = _read_text(path), path.suffix.lower()
    lines = [(f"{path}, line {n}", line.strip()) for n, line in enumerate(_NEWLINE.split(text), 1) if line.strip()]
    if suffix in (".json", ".jsonl", ".ndjson") or _starts_like_records(text, lines):
        read = {place: _from_record(record, place) for place, record in _records(path, text, lines)}
        prompts = [prompt for prompt in read.values() if prompt]
        if empty := [place for place, prompt in read.items() if not prompt]:
            log.warning("Left out %d conversations with no user text, the first at %s", len(empty), empty[0])
    else:
        prompts = [Prompt([{"role": "user", "content": line}], "all", place) for place, line in lines]
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def _starts_like_records(text: str, lines: list[tuple[str, str]]) -> bool:
    first = lines[0][1] if lines else ""
    return bool(re.match(r'\s*\[\s*\{\s*"', text) or re.fullmatch(r'\{\s*".*\}', first))


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not {encoding.upper()} text; save the file as UTF-8") from error
    if "\0" in text:
        raise ConfigError(f"{path} is not text, or is UTF-16 with no byte order mark; save it as UTF-8")
    # Files joined with `cat` carry a byte order mark in the middle, too.
    return re.sub(r"(?m)^\ufeff", "", text)


def _records(path: Path, text: str, lines: list[tuple[str, str]]) -> Iterator[tuple[str, Any]]:
    if not text.lstrip().startswith("["):
        for place, line in lines:
            try:
                yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{place}: not valid JSON: {getattr(error, 'msg', error)}") from error
        return
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        number = getattr(error, "lineno", 1)
        raise ConfigError(f"{path}, line {number}: not valid JSON: {getattr(error, 'msg', error)}") from error
    yield from ((f"{path}, item {n}", record) for n, record in enumerate(records, 1))


def _from_record(record: Any, place: str) -> Prompt | None:
    keys = ("messages", "conversations", "conversation", "turns", "prompt")
    key = next((key for key in keys if isinstance(record, dict) and record.get(key) is not None), None)
    if key is None:
        raise ConfigError(f"{place}: expected an object with one of {', '.join(keys)}")
    turns = [record[key]] if isinstance(record[key], str) and key in ("turns", "prompt") else record[key]
    if not isinstance(turns, list):
        raise ConfigError(f"{place}: {key} must be a list")
    if key in ("turns", "prompt") and turns and isinstance(turns[0], str):
        turns = [{"role": "user", "content": turns[0]}]  # later turns follow from answers that the file lacks
    messages = [_message(turn, place) for turn in turns]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        if key == "conversations":  # the ShareGPT dump has many of these
            return None
        raise ConfigError(f"{place}: there is no user turn with any text")
    category = record.get("category")
    return Prompt(messages, ("" if category is None else str(category).strip()) or "all", place)


def _message(turn: Any, place: str) -> dict[str, str]:
    if not isinstance(turn, dict):
        raise ConfigError(f"{place}: a turn must be an object with a role and content")
    role = str(turn.get("role", turn.get("from"))).lower()
    role, content = _ROLES.get(role, role), turn.get("content", turn.get("value"))
    if role not in _KNOWN_ROLES:
        raise ConfigError(f"{place}: unknown role {role!r}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if content is None and role == "assistant":  # a turn that only calls a tool
        content = ""
    if not isinstance(content, str):
        raise ConfigError(f"{place}: a turn's content must be text")
    return {"role": role, "content": content}
