"""What the replies of completions and chat share: a list of choices, and their usage."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from specjax.engine.request import Reply, Request
from specjax.server.call import DONE, Call, data_event, prediction_counts
from specjax.server.json_text import to_json
from specjax.server.protocols.choices_body import ChoicesBody, StreamOptions
from specjax.server.served import ServedModel


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first
    top: list[tuple[int, float]]  # the likeliest ids with their logprobs, best first


class ChoicesCall(Call):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: ServedModel, body: ChoicesBody, requests: list[Request]) -> None:
        self.requests = requests
        self.stream = bool(body.stream)
        self.echoes_prompts = bool(body.return_token_ids)
        self._vocabulary = model.vocabulary
        self._body = body
        self._stream_options = body.stream_options or StreamOptions()
        call_id = body.rid or body.request_id or f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        for request in requests:
            request.id = call_id
        self._head = {"id": call_id, "created": int(time.time()), "model": model.name_for(body)}
        self._begun: set[int] = set()
        self._was_drafted: list[list[bool]] = [[] for _ in requests]  # for each token that is not yet sent

    @abstractmethod
    def _choice_fields(self, index: int, part: Reply, first: bool) -> dict[str, Any]:
        """A choice's text and logprobs."""

    def _completion_details(self, metas: dict[int, dict[str, Any]]) -> dict[str, int]:
        """`usage.completion_tokens_details`, from the `meta_info` of some choices by their indices."""
        return prediction_counts(metas.values())

    def observe(self, index: int, part: Reply) -> None:
        if self._body.return_token_sources:
            accepted = part["meta_info"].get("spec_accepted_drafts", 0)
            self._was_drafted[index] += [i < accepted for i in range(len(part["output_ids"]))]

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        totals = self._totals(replies, usage=True) | _metadata([reply["meta_info"] for reply in replies])
        return {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, **totals}

    def events(self, index: int, part: Reply) -> str:
        event = {**self._head, "object": self.CHUNK_OBJECT, "choices": [self._choice(index, part)]}
        if part["meta_info"]["finish_reason"]:
            event |= _metadata([part["meta_info"]])
        if self._stream_options.continuous_usage_stats:
            event["usage"] = self._usage({index: part["meta_info"]}, n=1)
        return data_event(to_json(event))

    def last_events(self, replies: list[Reply]) -> str:
        totals = self._totals(replies, usage=bool(self._stream_options.include_usage))
        if not totals:  # they come only on request, as some clients read `choices[0]` of every event
            return DONE
        return data_event(to_json({**self._head, "object": self.CHUNK_OBJECT, "choices": [], **totals})) + DONE

    def _choice(self, index: int, part: Reply) -> dict[str, Any]:
        first = index not in self._begun
        self._begun.add(index)
        choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
        reason = part["meta_info"]["finish_reason"]
        if reason:
            choice |= {"finish_reason": reason["type"], "matched_stop": reason.get("matched")}
        choice |= self._choice_fields(index, part, first)
        if self._body.prompt_logprobs is not None and first:
            scored = scored_tokens(part, "input", self._body.prompt_logprobs)
            choice["prompt_logprobs"] = map(self._ranked, scored)
        if "hidden_states" in part["meta_info"]:
            choice["hidden_states"] = part["meta_info"]["hidden_states"]
        if self._body.return_token_ids:
            choice["token_ids"] = part["output_ids"]
            if first:
                choice["prompt_token_ids"] = self.requests[index].prompt
        if self._body.return_token_sources:
            sources = zip(part["output_ids"], self._was_drafted[index], strict=True)
            choice["token_sources"] = (self._vocabulary.describe(token, draft=draft) for token, draft in sources)
            self._was_drafted[index] = []
        return choice

    def _ranked(self, scored: ScoredToken) -> dict[str, Any] | None:
        """A prompt token and the likeliest ones by their ids, as vLLM lists them. Only the likeliest have a rank."""
        if scored.logprob is None:
            return None
        ranks = {token: rank for rank, (token, _) in enumerate(scored.top, start=1)}
        logprobs = {scored.token: scored.logprob} | dict(scored.top)
        return {
            str(token): {"logprob": logprob, "rank": ranks.get(token), "decoded_token": self._vocabulary.text_of(token)}
            for token, logprob in logprobs.items()
        }

    def _totals(self, replies: list[Reply], usage: bool) -> dict[str, Any]:
        metas = [reply["meta_info"] for reply in replies]
        totals: dict[str, Any] = {}
        if usage:
            totals["usage"] = self._usage(dict(enumerate(metas)), n=self._body.n or 1)
        if self._body.return_spec_tokens_details:
            figures = [{key: value for key, value in meta.items() if key.startswith("spec_")} for meta in metas]
            totals["sglext"] = {"spec_tokens_details": figures if len(figures) > 1 else figures[0]}
        return totals

    def _usage(self, metas: dict[int, dict[str, Any]], n: int) -> dict[str, Any]:
        """A prompt counts once, however many completions it has."""
        one_a_prompt = list(metas.values())[::n]
        prompt = sum(meta["prompt_tokens"] for meta in one_a_prompt)
        completion = sum(meta["completion_tokens"] for meta in metas.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(meta["cached_tokens"] for meta in one_a_prompt)},
        }
        details = self._completion_details(metas)
        if details:
            usage["completion_tokens_details"] = details
        return usage


def _metadata(metas: list[dict[str, Any]]) -> dict[str, Any]:
    """As in SGLang, the weights' version is that of the first choice."""
    version = metas[0].get("weight_version")
    return {} if version is None else {"metadata": {"weight_version": version}}


def scored_tokens(part: Reply, side: str, top: int) -> Iterator[ScoredToken]:
    """The tokens of the "input" or "output" side, each with at most `top` of the likeliest.

    There may be millions, so they, and what a reply makes of them, come only as its JSON is written.
    """
    chosen = part["meta_info"].get(f"{side}_token_logprobs", [])
    likeliest = part["meta_info"].get(f"{side}_top_logprobs") if top else None
    for (logprob, token, _), others in zip(chosen, likeliest or [None] * len(chosen), strict=True):
        yield ScoredToken(token, logprob, [(other, value) for value, other, _ in (others or [])[:top]])
