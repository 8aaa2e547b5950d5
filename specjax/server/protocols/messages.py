"""Anthropic's `/v1/messages`."""

import uuid
from typing import Any

from specjax.engine.request import Reply
from specjax.server import call_ids
from specjax.server.call import named_event
from specjax.server.conversation import arguments_object
from specjax.server.json_text import to_json
from specjax.server.protocols.blocks import Block, BlocksCall, Event, pack_reasoning
from specjax.server.protocols.messages_body import MessagesBody
from specjax.server.served import ServedModel
from specjax.server.turn import prepare_turn


class Messages(BlocksCall):
    def __init__(self, model: ServedModel, body: MessagesBody) -> None:
        params = body.sampling_params()
        turn = prepare_turn(model, body.conversation(), params, detect_reasoning=True, shorten_to_fit=True)
        super().__init__(turn, f"msg_{uuid.uuid4().hex}", bool(body.stream))
        self._model_name = model.name_for(body)
        self._template = model.template
        self._max_tokens = body.max_tokens
        self._shows_thinking = not (body.thinking and body.thinking.is_hidden)
        self._eager_tools = {tool.name for tool in body.tools or () if tool.eager_input_streaming}
        self._content: list[dict[str, Any]] = []
        self._begun = False

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        self._read(replies[0])
        meta = replies[0]["meta_info"]
        return self._message() | {"content": self._content, **self._ending(meta), "usage": self._usage(meta)}

    def events(self, index: int, part: Reply) -> str:
        events: list[Event] = []
        if not self._begun:  # only now is it known how much of the prompt was cached
            self._begun = True
            usage = _input_usage(part["meta_info"]) | {"output_tokens": 0}
            events.append({"type": "message_start", "message": self._message() | {"usage": usage}})
        events += self._read(part)
        return "".join(map(named_event, events or [{"type": "ping"}]))

    def last_events(self, replies: list[Reply]) -> str:
        meta = replies[0]["meta_info"]
        ending = {"type": "message_delta", "delta": self._ending(meta), "usage": self._usage(meta)}
        return named_event(ending) + named_event({"type": "message_stop"})

    def error_events(self, error: dict[str, Any]) -> str:
        return named_event(error)

    def _opened(self, block: Block) -> list[Event]:
        content: dict[str, Any]
        if block.kind == "reasoning":
            content = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "text":
            content = {"type": "text", "text": ""}
        else:
            call_id = call_ids.new_id("toolu", self._template)
            content = {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
        self._content.append(dict(content))
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grown(self, block: Block, text: str) -> list[Event]:
        if block.kind == "text":
            return [_delta(block, type="text_delta", text=text)]
        if block.kind == "reasoning" and self._shows_thinking:
            return [_delta(block, type="thinking_delta", thinking=text)]
        # Unless asked, arguments wait for their end: clients fail at a stream of them that turns out to be no JSON.
        if block.kind == "call" and block.name in self._eager_tools:
            return [_delta(block, type="input_json_delta", partial_json=text)]
        return []

    def _closed(self, block: Block) -> list[Event]:
        content = self._content[block.index]
        events = []
        if block.kind == "text":
            content["text"] = block.text
        elif block.kind == "reasoning":
            content["thinking"] = block.text if self._shows_thinking else ""
            content["signature"] = pack_reasoning("" if self._shows_thinking else block.text)
            events.append(_delta(block, type="signature_delta", signature=content["signature"]))
        else:
            content["input"] = arguments_object(block.text)
            if block.name not in self._eager_tools:
                events.append(_delta(block, type="input_json_delta", partial_json=to_json(content["input"])))
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def _message(self) -> dict[str, Any]:
        return {
            "id": self.requests[0].id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _ending(self, meta: dict[str, Any]) -> dict[str, Any]:
        stop_reason = self._stop_reason(meta)
        matched = meta["finish_reason"]["matched"] if stop_reason == "stop_sequence" else None
        return {"stop_reason": stop_reason, "stop_sequence": matched}

    def _stop_reason(self, meta: dict[str, Any]) -> str:
        reason = meta["finish_reason"]
        if reason["type"] == "length":
            return "max_tokens" if meta["completion_tokens"] >= self._max_tokens else "model_context_window_exceeded"
        if reason["type"] == "abort":
            return "abort"
        if reason["matched"] in self.requests[0].params.stop:
            return "stop_sequence"
        return "tool_use" if self._reader.calls else "end_turn"

    def _usage(self, meta: dict[str, Any]) -> dict[str, Any]:
        details = self._output_details(meta, "thinking_tokens")
        return _input_usage(meta) | {"output_tokens": meta["completion_tokens"], "output_tokens_details": details}


def _input_usage(meta: dict[str, Any]) -> dict[str, Any]:
    """In this protocol the three add up to the prompt."""
    return {
        "input_tokens": meta["prompt_tokens"] - meta["cached_tokens"],
        "cache_read_input_tokens": meta["cached_tokens"],
        "cache_creation_input_tokens": 0,
    }


def _delta(block: Block, **delta: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
