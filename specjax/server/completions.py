"""`/v1/completions` and `/v1/chat/completions`, in OpenAI's dialect with the extras of SGLang and vLLM."""

import time
import uuid
from typing import Any, ClassVar

from specjax.engine import params
from specjax.engine.engine import Engine, Prompt
from specjax.engine.request import Reply
from specjax.errors import RequestError
from specjax.server.body import Fields
from specjax.server.call import MAX_N, Call, is_batch, prepare, to_json
from specjax.server.chat import chat_prompt

_FILTERS = ("temperature", "top_p", "top_k", "min_p")
_SAME_NAME = (*_FILTERS, "stop", "stop_token_ids", "ignore_eos", "no_stop_trim", "skip_special_tokens")
_MOST_TOKENS = 2**31 - 1
NOT_BUILT: dict[str, Any] = params.NOT_BUILT | {
    "min_tokens": 0,
    "best_of": 1,
    "echo": False,
    "suffix": "",
    "logprobs": False,
    "top_logprobs": 0,
    "prompt_logprobs": None,
    "response_format": {"type": "text"},
    "structured_outputs": None,
    "tools": [],
    "tool_choice": "none",
    "functions": [],
    "function_call": "none",
    "parallel_tool_calls": False,
    "reasoning_effort": None,
    "modalities": ["text"],
    "store": False,
    "lora_path": None,
}


class Completion(Call):
    ID_PREFIX: ClassVar = "cmpl"
    WHOLE: ClassVar = "text_completion"
    CHUNK: ClassVar = "text_completion"

    def __init__(self, engine: Engine, body: Fields, model_name: str) -> None:
        body.take("model", str)  # there is one model, and the reply names it
        body.take("user", str)  # a label for the provider's records, of which there are none
        self.stream = body.flag("stream")
        options = Fields(body.take("stream_options", default={}), "stream_options")
        self._final_usage, self._running_usage = options.flag("include_usage"), options.flag("continuous_usage_stats")
        options.finish({"include_obfuscation": False})
        self._with_ids, self._with_figures = body.flag("return_token_ids"), body.flag("return_spec_tokens_details")
        self._n = body.integer("n", 1, MAX_N, default=1)

        asked = {name: body.take(name) for name in _SAME_NAME} | {
            "sampling_seed": body.integer("seed", -(2**63), 2**64 - 1),
            "max_new_tokens": body.integer("max_tokens", 0, _MOST_TOKENS),
        }
        prompts, sampling = self._read(engine, body, {k: v for k, v in asked.items() if v is not None})
        body.finish(NOT_BUILT)
        self.requests = prepare(engine, prompts, [sampling] * len(prompts), self._n)
        self._head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_name}

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        return {**self._head, "object": self.WHOLE, "choices": choices, **self._totals(replies, usage=True)}

    def event(self, index: int, part: Reply) -> str:
        event = {**self._head, "object": self.CHUNK, "choices": [self._choice(index, part)]}
        if self._running_usage:
            event["usage"] = _usage(part["meta_info"]["prompt_tokens"], part["meta_info"]["completion_tokens"])
        return to_json(event)

    def last_event(self, replies: list[Reply]) -> str | None:
        # Only on request: some clients read `choices[0]` of every event.
        totals = self._totals(replies, usage=self._final_usage)
        return to_json({**self._head, "object": self.CHUNK, "choices": [], **totals}) if totals else None

    def _read(self, engine: Engine, body: Fields, asked: dict[str, Any]) -> tuple[list[Prompt], dict[str, Any]]:
        """The prompts, and the sampling parameters with this route's defaults."""
        prompt = body.take("prompt", str, list, required=True)
        return prompt if is_batch(prompt) else [prompt], {"max_new_tokens": 16} | asked

    def _content(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def _choice(self, index: int, part: Reply) -> dict[str, Any]:
        reason = part["meta_info"]["finish_reason"]
        first = part["meta_info"]["completion_tokens"] == len(part["output_ids"])
        choice = {"index": index, **self._content(part["text"], first), "logprobs": None, "finish_reason": None}
        if reason:
            choice |= {"finish_reason": reason["type"], "matched_stop": reason.get("matched")}
        if self._with_ids:
            choice["token_ids"] = part["output_ids"]
            if first:
                choice["prompt_token_ids"] = self.requests[index].prompt
        return choice

    def _totals(self, replies: list[Reply], usage: bool) -> dict[str, Any]:
        metas = [reply["meta_info"] for reply in replies]
        totals: dict[str, Any] = {}
        if usage:
            prompt_tokens = sum(meta["prompt_tokens"] for meta in metas[:: self._n])
            totals["usage"] = _usage(prompt_tokens, sum(meta["completion_tokens"] for meta in metas))
        if self._with_figures:
            figures = [{key: value for key, value in meta.items() if key.startswith("spec_")} for meta in metas]
            totals["sglext"] = {"spec_tokens_details": figures if len(figures) > 1 else figures[0]}
        return totals


class ChatCompletion(Completion):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, engine: Engine, body: Fields, asked: dict[str, Any]) -> tuple[list[Prompt], dict[str, Any]]:
        length = body.integer("max_completion_tokens", 0, _MOST_TOKENS, default=asked.get("max_new_tokens"))
        if length != asked.get("max_new_tokens", length):
            raise RequestError("max_tokens and max_completion_tokens differ; give one of them")
        defaults = {name: engine.generation_config.get(name) for name in _FILTERS}
        return [chat_prompt(engine, body)], defaults | asked | {"max_new_tokens": length}

    def _content(self, text: str, first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self.stream else "message": message}


def _usage(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
