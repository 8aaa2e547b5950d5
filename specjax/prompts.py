"""Reads prompts: Spec-Bench, ShareGPT and OpenAI messages, as JSON or parquet in a file or a folder, and plain text."""

import codecs
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from specjax.errors import ConfigError

log = logging.getLogger(__name__)

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant", "bing": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_TURN_KEYS = ("messages", "conversations", "conversation", "turns", "prompt")  # the first that a record has counts
_ANSWER_KEYS = ("completion", "response")  # beside a `prompt`
_JSON = (".json", ".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_HEADER = re.compile(r'"?\w*"?([,;\t]"?\w*"?)+')  # names of several columns
_PARQUET = ".parquet"
_ROWS_AT_ONCE = 1024
_NEWLINE = re.compile(r"\r\n|\r|\n")  # str.splitlines would also split at characters that JSON strings may hold


@dataclass(frozen=True)
class Prompt:
    messages: list[
        dict[str, Any]
    ]  # up to and including the last user turn, or all before the answer; a call's arguments are an object
    category: str
    place: str  # file and line, for error messages
    tools: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI's chat requests have them
    answer: str | None = None  # the text of the turn after `messages`, if it was asked for

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in message for message in self.messages)


class _Line(NamedTuple):
    place: str
    text: str


def read_prompts(path: Path) -> list[Prompt]:
    read = {place: from_record(record, place) for place, record in read_records(path)}
    warn_of_empty([place for place, prompt in read.items() if not prompt])
    prompts = [prompt for prompt in read.values() if prompt]
    if not prompts:
        raise ConfigError(f"{path} holds no prompts")
    return prompts


def warn_of_empty(places: Sequence[str], lacking: str = "user text") -> None:
    if places:
        log.warning("Left out %d conversations with no %s, the first at %s", len(places), lacking, places[0])


def read_records(path: Path, *, tables_as_lines: bool = False) -> Iterator[tuple[str, Any]]:
    """Each record of a file, or of a folder's shards, with its place."""
    for file in _shards(path) if path.is_dir() else [path]:
        if file.suffix.lower() == _PARQUET:
            yield from _parquet_records(file)
        else:
            yield from _text_records(file, tables_as_lines=tables_as_lines)


def _shards(folder: Path) -> list[Path]:
    """In the order of their names. Writers keep their own notes in files whose names start with a dot or `_`."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "_")))
    except OSError as error:
        raise ConfigError(f"cannot read {folder}: {error.strerror}") from error
    shards = [entry for entry in entries if entry.suffix.lower() in (*_JSON, _PARQUET) and not entry.is_dir()]
    others = [entry.name for entry in entries if entry not in shards]
    if not shards:
        raise ConfigError(f"{folder} holds no file that ends in {', '.join(_JSON)} or {_PARQUET}; no subfolder is read")
    if others:
        log.warning(
            "Left out %d entries of %s that are not JSON or parquet, such as %s", len(others), folder, others[0]
        )
    return shards


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError(f"{path} is parquet, which needs pyarrow: pip install 'specjax[train]'") from error
    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE)
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", record
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def _text_records(path: Path, *, tables_as_lines: bool) -> Iterator[tuple[str, Any]]:
    """The file is JSON if its name says so or it starts like JSON records; else it has one prompt a line."""
    text = _read_text(path)
    numbered = enumerate(_NEWLINE.split(text), 1)
    lines = [_Line(f"{path}, line {number}", line.strip()) for number, line in numbered if line.strip()]
    if path.suffix.lower() in _JSON or _starts_like_records(text, lines):
        return _records(path, text, lines)
    is_table = path.suffix.lower() in _TABLES and lines and _HEADER.fullmatch(lines[0].text)
    if is_table and not tables_as_lines:
        raise ConfigError(f"{path} is a table, which is not read: save it as JSON lines or parquet")
    return ((line.place, {"prompt": line.text}) for line in lines)


def _starts_like_records(text: str, lines: list[_Line]) -> bool:
    first = lines[0].text if lines else ""
    is_array = re.match(r'\s*\[\s*\{\s*"', text)
    is_indented_object = re.match(r'\s*\{\s*\n\s*"', text)
    is_one_line_object = re.fullmatch(r'\{\s*".*\}', first)
    return bool(is_array or is_indented_object or is_one_line_object)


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


def _records(path: Path, text: str, lines: list[_Line]) -> Iterator[tuple[str, Any]]:
    """Each with its place."""
    if not text.lstrip().startswith("["):
        for line in lines:
            yield line.place, _from_json(line.text, line.place)
        return
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        number = getattr(error, "lineno", 1)
        raise ConfigError(f"{path}, line {number}: not valid JSON: {getattr(error, 'msg', error)}") from error
    for number, record in enumerate(records, 1):
        yield f"{path}, item {number}", record


def _from_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place}: not valid JSON: {getattr(error, 'msg', error)}") from error


def key_of_turns(record: Any) -> str | None:
    return next((key for key in _TURN_KEYS if isinstance(record, Mapping) and record.get(key) is not None), None)


def from_record(record: Any, place: str, *, with_tools: bool = True, with_answer: bool = False) -> Prompt | None:
    """None for an empty conversation of ShareGPT's.

    Without `with_tools`, only the turns are read, and each is only its role and its text.

    `with_answer` keeps the last turn in which the assistant wrote any text, and all turns before it are the prompt.
    """
    key = key_of_turns(record)
    if key is None:
        raise ConfigError(f"{place}: expected an object with one of {', '.join(_TURN_KEYS)}")
    turns = _turns(record, key, place)
    if with_answer and key == "prompt":
        turns = [*turns, *_completion(record)]
    messages = [_message(turn, place) for turn in turns]
    answer = _pop_answer(messages) if with_answer else None
    if with_answer and answer is None:
        if key == "conversations":
            return None
        raise ConfigError(
            f"{place}: there is no answer: an assistant's turn, or a prompt's {' or '.join(_ANSWER_KEYS)}"
        )
    last_roles = ("user", "tool") if with_answer else ("user",)
    while messages and messages[-1]["role"] not in last_roles:
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        if key == "conversations":  # the ShareGPT dump has many of these
            return None
        raise ConfigError(f"{place}: there is no user turn with any text")

    tools = []
    if with_tools:
        for message, turn in zip(messages, turns, strict=False):
            message.update(_tool_fields(turn, message["role"], place))
        if record.get("system") and messages[0]["role"] != "system":
            messages.insert(0, _message({"role": "system", "content": record["system"]}, place))
        tools = [_tool(tool, place) for tool in _list(record, "tools", place)]
    category = record.get("category")
    category = "" if category is None else str(category).strip()
    return Prompt(messages=messages, category=category or "all", place=place, tools=tools, answer=answer)


def _completion(record: Mapping[str, Any]) -> list[Any]:
    """The turns that follow a `prompt`."""
    answer: Any = next((record[key] for key in _ANSWER_KEYS if record.get(key) is not None), [])
    return answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]


def _pop_answer(messages: list[dict[str, Any]]) -> str | None:
    """Also removes the turns after it."""
    while messages:
        message = messages.pop()
        if message["role"] == "assistant" and message["content"].strip():
            return message["content"]
    return None


def _turns(record: dict[str, Any], key: str, place: str) -> list[Any]:
    turns = record[key]
    if key in ("turns", "prompt"):
        # Later turns follow from answers that the file lacks.
        first = turns[0] if isinstance(turns, list) and turns else turns
        if isinstance(first, str):
            return [{"role": "user", "content": first}]
    if not isinstance(turns, list):
        raise ConfigError(f"{place}: {key} must be a list")
    return turns


def _message(turn: Any, place: str) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise ConfigError(f"{place}: a turn must be an object with a role and content")
    role = str(turn.get("role", turn.get("from"))).lower()
    role = _ROLES.get(role, role)
    if role not in _KNOWN_ROLES:
        raise ConfigError(f"{place}: unknown role {role!r}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if content is None and role == "assistant":  # a turn that only calls a tool
        content = ""
    if not isinstance(content, str):
        raise ConfigError(f"{place}: a turn's content must be text")
    return {"role": role, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _tool_fields(turn: dict[str, Any], role: str, place: str) -> dict[str, Any]:
    if role == "tool":
        return {key: turn[key] for key in ("tool_call_id", "name") if turn.get(key) is not None}
    calls = [_call(call, place) for call in _list(turn, "tool_calls", place)]
    return {"tool_calls": calls} if calls else {}


def _list(holder: dict[str, Any], key: str, place: str) -> list[Any]:
    """Data sets with one type for each column keep such lists as JSON text."""
    items = holder.get(key) or []
    if isinstance(items, str):
        items = _from_json(items, f"{place}, {key}") or []
    if not isinstance(items, list):
        raise ConfigError(f"{place}: {key} must be a list")
    return items


def _function(item: Any, place: str, key: str) -> dict[str, Any]:
    """A tool's or a call's, which stands under "function" or in the item itself."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ConfigError(f"{place}: each of {key} must be a function with a name")
    return function


def _tool(tool: Any, place: str) -> dict[str, Any]:
    function = _function(tool, place, "tools")
    shown = {key: function[key] for key in ("name", "description", "parameters") if function.get(key) is not None}
    return {"type": "function", "function": shown}


def _call(call: Any, place: str) -> dict[str, Any]:
    function = _function(call, place, "tool_calls")
    place = f"{place}, the arguments of {function['name']}"
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _from_json(arguments, place)
    if not isinstance(arguments, dict):
        raise ConfigError(f"{place}: expected a JSON object")
    shown = {} if call.get("id") is None else {"id": call["id"]}
    return shown | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
