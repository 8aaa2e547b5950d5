"""One request's life on the host. All stops, usage and streaming are decided here."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from specjax.engine.params import SamplingParams
from specjax.engine.text import TextStream
from specjax.step.state import FAILED


class Reply(TypedDict):
    """The reply of `/generate`. In a stream, `text` and `output_ids` hold only what is new."""

    text: str
    output_ids: list[int]
    meta_info: dict[str, Any]


@dataclass(eq=False)
class Request:
    id: str
    prompt: list[int]
    params: SamplingParams
    limit: int  # the most tokens, prompt and output together
    seed: int
    stop_ids: Collection[int] = ()
    text: TextStream | None = None
    on_reply: Callable[[Reply], None] = lambda reply: None
    choice: int = 0  # among the completions of one prompt and seed

    output: list[int] = field(default_factory=list)
    finish_reason: dict[str, Any] | None = None
    histogram: list[int] = field(default_factory=list)  # entry i: verify passes that accepted i drafts
    proposed: int = 0
    arrived: float = field(default_factory=time.perf_counter)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def commit(self, run: Sequence[int], drafts: int | None = None) -> None:
        """Takes a run up to its first stop, and replies. `drafts` is how many a verify pass was offered."""
        before = len(self.output)
        for token in run:
            self.finish_reason = self._append(token)
            if self.finish_reason:
                break
        if drafts is not None and (new := len(self.output) - before):
            self.proposed += drafts
            self.histogram += [0] * (new - len(self.histogram))
            self.histogram[new - 1] += 1
        self._reply(self.output[before:])

    def end(self, reason: dict[str, Any]) -> None:
        """Ends the request without a further token."""
        if not self.finish_reason:
            self.finish_reason = reason
            self._reply([])

    def _append(self, token: int) -> dict[str, Any] | None:
        if token == FAILED:
            return {"type": "abort", "message": "the model's logits hold NaN"}
        self.output.append(token)
        is_stop = token in self.stop_ids
        if self.text and (not is_stop or self.params.no_stop_trim) and (matched := self.text.push(token)):
            return {"type": "stop", "matched": matched}
        if is_stop:
            return {"type": "stop", "matched": token}
        return {"type": "length", "length": len(self.output)} if self.length >= self.limit else None

    def _reply(self, ids: list[int]) -> None:
        meta: dict[str, Any] = {
            "id": self.id,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(self.output),
            "cached_tokens": 0,
        }
        if self.finish_reason:
            meta["e2e_latency"] = time.perf_counter() - self.arrived
        if self.finish_reason and (passes := sum(self.histogram)):
            correct = sum(drafts * count for drafts, count in enumerate(self.histogram))
            meta |= {
                "spec_verify_ct": passes,
                "spec_num_correct_drafts": correct,
                "spec_num_proposed_drafts": self.proposed,
                "spec_accept_rate": correct / self.proposed if self.proposed else 0.0,
                "spec_accept_length": len(self.output) / passes,
                "spec_correct_drafts_histogram": self.histogram,
            }
        text = self.text.release(final=bool(self.finish_reason)) if self.text else ""
        self.on_reply(Reply(text=text, output_ids=ids, meta_info=meta))
