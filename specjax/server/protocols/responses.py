"""`/v1/responses`."""

import itertools
import time
import uuid
from typing import Any

from specjax.engine.request import Reply
from specjax.server import call_ids
from specjax.server.call import named_event
from specjax.server.conversation import Message, ToolCall, arguments_object
from specjax.server.json_text import to_json
from specjax.server.protocols.blocks import Block, BlocksCall, Event, pack_reasoning
from specjax.server.protocols.responses_body import ReasoningOptions, ResponsesBody
from specjax.server.protocols.responses_store import ResponseStore, StoredResponse
from specjax.server.protocols.responses_tools import ShownTool, custom_input
from specjax.server.served import ServedModel
from specjax.server.turn import prepare_turn

_STATUS = {"stop": "completed", "length": "incomplete", "abort": "cancelled"}  # by the engine's finish reason
_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


class _TextEvents:
    """The events of one kind of part. Each item that has text holds it in one part."""

    def __init__(self, *, part_type: str, part_event: str, text_event: str, index_name: str) -> None:
        self._part_type = part_type
        self._part_event = part_event
        self._text_event = text_event
        self._place = {index_name: 0}
        self._logprobs: dict[str, Any] = {"logprobs": []} if part_type == "output_text" else {}

    def part(self, text: str) -> dict[str, Any]:
        if self._part_type == "output_text":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        return {"type": self._part_type, "text": text}

    def added(self) -> list[Event]:
        return [{"type": f"response.{self._part_event}.added", **self._place, "part": self.part("")}]

    def delta(self, text: str) -> list[Event]:
        return [{"type": f"response.{self._text_event}.delta", **self._place, "delta": text, **self._logprobs}]

    def done(self, text: str) -> list[Event]:
        return [
            {"type": f"response.{self._text_event}.done", **self._place, "text": text, **self._logprobs},
            {"type": f"response.{self._part_event}.done", **self._place, "part": self.part(text)},
        ]


_OUTPUT_TEXT = _TextEvents(
    part_type="output_text", part_event="content_part", text_event="output_text", index_name="content_index"
)
_REASONING_TEXT = _TextEvents(
    part_type="reasoning_text", part_event="content_part", text_event="reasoning_text", index_name="content_index"
)
_SUMMARY_TEXT = _TextEvents(
    part_type="summary_text",
    part_event="reasoning_summary_part",
    text_event="reasoning_summary_text",
    index_name="summary_index",
)


class Responses(BlocksCall):
    def __init__(self, model: ServedModel, body: ResponsesBody, store: ResponseStore) -> None:
        self._history = body.history(store)
        conversation = body.conversation(self._history)
        turn = prepare_turn(model, conversation, body.sampling_params(), detect_reasoning=True, shorten_to_fit=True)
        super().__init__(turn, f"resp_{uuid.uuid4().hex}", bool(body.stream))
        self._store = None if body.store is False else store
        self._template = model.template
        self._tools = body.all_tools(self._history)
        reasoning = body.reasoning or ReasoningOptions()
        # A client that asks for a summary shows only that, so the reasoning then streams as its own summary.
        self._summarises = bool(reasoning.summary or reasoning.generate_summary)
        self._packs_reasoning = "reasoning.encrypted_content" in (body.include or ())
        self._unfinished = self._new_response(model, body)
        self._items: list[dict[str, Any]] = []
        self._messages: dict[str, Message] = {}  # the finished items, as history
        self._sequence_numbers = itertools.count()

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        self._read(replies[0])
        return self._finish(replies[0]["meta_info"])

    def first_events(self) -> str:
        return self._numbered(
            [{"type": kind, "response": self._unfinished} for kind in ("response.created", "response.in_progress")]
        )

    def events(self, index: int, part: Reply) -> str:
        return self._numbered(self._read(part))

    def last_events(self, replies: list[Reply]) -> str:
        response = self._finish(replies[0]["meta_info"])
        kind = "response.completed" if response["status"] == "completed" else "response.incomplete"
        return self._numbered([{"type": kind, "response": response}])

    def error_events(self, error: dict[str, Any]) -> str:
        """Some clients look only at the first of these, and some only at the second."""
        cause = error["error"]
        code = "server_error" if cause["type"] == "server_error" else "invalid_prompt"
        failure = {"code": code, "message": cause["message"]}
        response = self._unfinished | {"status": "failed", "error": failure, "output": self._items}
        failed = {"type": "response.failed", "response": response}
        return self._numbered([{"type": "error", **failure, "param": None, **error}, failed])

    def _opened(self, block: Block) -> list[Event]:
        item: dict[str, Any]
        if block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        else:
            item = _empty_call(self._tools[block.name]) | {"call_id": call_ids.new_id("call", self._template)}
        item |= {"id": f"{_ID_PREFIXES[item['type']]}_{uuid.uuid4().hex}", "status": "in_progress"}
        self._items.append(item)
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind == "call":
            return [added]
        return [added, *self._in_item(block, self._text_events(block).added())]

    def _grown(self, block: Block, text: str) -> list[Event]:
        if block.kind != "call":
            return self._in_item(block, self._text_events(block).delta(text))
        call_type = self._tools[block.name].call_type
        if call_type == "function_call":
            return self._in_item(block, [{"type": "response.function_call_arguments.delta", "delta": text}])
        if call_type == "custom_tool_call":  # its input is known only at the end, and this keeps the stream alive
            return self._in_item(block, [{"type": "response.custom_tool_call_input.delta", "delta": ""}])
        return []

    def _closed(self, block: Block) -> list[Event]:
        text = block.text
        item = self._items[block.index] | {"status": "incomplete" if block.is_cut else "completed"}
        if item["type"] == "function_call":
            item["arguments"] = text
            events = [{"type": "response.function_call_arguments.done", "name": item["name"], "arguments": text}]
        elif item["type"] == "custom_tool_call":
            item["input"] = custom_input(text)
            events = [
                {"type": "response.custom_tool_call_input.delta", "delta": item["input"]},
                {"type": "response.custom_tool_call_input.done", "input": item["input"]},
            ]
        elif item["type"] == "tool_search_call":
            item["arguments"] = arguments_object(text)
            events = []
        else:
            item |= self._text_fields(block)
            events = self._text_events(block).done(text)
        self._items[block.index] = item
        self._messages[item["id"]] = _as_message(block, item)
        done = {"type": "response.output_item.done", "output_index": block.index, "item": item}
        return [*self._in_item(block, events), done]

    def _text_fields(self, block: Block) -> dict[str, Any]:
        if block.kind == "text":
            return {"content": [_OUTPUT_TEXT.part(block.text)]}
        fields: dict[str, Any] = {"content": [_REASONING_TEXT.part(block.text)]}
        if self._summarises:
            fields["summary"] = [_SUMMARY_TEXT.part(block.text)]
        if self._packs_reasoning:
            fields["encrypted_content"] = pack_reasoning(block.text)
        return fields

    def _text_events(self, block: Block) -> _TextEvents:
        if block.kind == "text":
            return _OUTPUT_TEXT
        return _SUMMARY_TEXT if self._summarises else _REASONING_TEXT

    def _in_item(self, block: Block, events: list[Event]) -> list[Event]:
        place = {"item_id": self._items[block.index]["id"], "output_index": block.index}
        return [event | place for event in events]

    def _numbered(self, events: list[Event]) -> str:
        return "".join(named_event(event | {"sequence_number": next(self._sequence_numbers)}) for event in events)

    def _new_response(self, model: ServedModel, body: ResponsesBody) -> dict[str, Any]:
        """A response repeats the options of its request."""
        params = self.requests[0].params
        defaults: dict[str, Any] = {
            "instructions": None,
            "previous_response_id": None,
            "max_output_tokens": None,
            "store": True,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "text": {"format": {"type": "text"}},
            "reasoning": {"effort": None, "summary": None},
            "metadata": {},
        }
        return {
            "id": self.requests[0].id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name_for(body),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            **defaults,
            **body.model_dump(include=set(defaults), by_alias=True, exclude_none=True),
        }

    def _finish(self, meta: dict[str, Any]) -> dict[str, Any]:
        status = _STATUS[meta["finish_reason"]["type"]]
        usage = {
            "input_tokens": meta["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": meta["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": meta["completion_tokens"],
            "output_tokens_details": self._output_details(meta, "reasoning_tokens"),
            "total_tokens": meta["prompt_tokens"] + meta["completion_tokens"],
        }
        response = self._unfinished | {"status": status, "output": self._items, "usage": usage}
        if status == "completed":
            response["completed_at"] = int(time.time())
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._store:
            stored = StoredResponse(json=to_json(response), history=self._history, output=self._messages)
            self._store.add(self.requests[0].id, stored)
        return response


def _empty_call(tool: ShownTool) -> dict[str, Any]:
    if tool.call_type == "tool_search_call":
        return {"type": tool.call_type, "execution": "client", "arguments": {}}
    item = {"type": tool.call_type, "name": tool.name}
    if tool.namespace:
        item["namespace"] = tool.namespace
    return item | ({"input": ""} if tool.call_type == "custom_tool_call" else {"arguments": ""})


def _as_message(block: Block, item: dict[str, Any]) -> Message:
    if block.kind == "reasoning":
        return Message(role="assistant", source=item["id"], reasoning=block.text)
    if block.kind == "text":
        return Message(role="assistant", source=item["id"], content=[block.text])
    call = ToolCall(id=item["call_id"], name=block.name, arguments=block.text)
    return Message(role="assistant", source=item["id"], calls=[call])
