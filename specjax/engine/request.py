"""One request's life on the host. All stops, usage and streaming are decided here."""

import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from specjax.engine import hidden_states
from specjax.engine.hidden_states import HiddenStates
from specjax.engine.inputs.grammar import Grammar
from specjax.engine.logprobs import LogprobLists
from specjax.engine.prediction import Prediction
from specjax.engine.text import TextStream
from specjax.models.vision.images import PreparedImage
from specjax.sampling.logprobs import Logprobs
from specjax.sampling.params import SamplingParams


class Reply(TypedDict):
    """The reply of `/generate`. In a stream, the text and the lists of tokens and logprobs hold only what is new."""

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
    grammar: Grammar | None = None
    prediction: Prediction | None = None
    logprobs: LogprobLists | None = None
    hidden: HiddenStates | None = None
    original_logprobs: bool = False
    packs_logprobs: bool = False  # its parts hold `PackedLogprobs` in place of lists
    images: Mapping[int, PreparedImage] = field(default_factory=dict)  # by the position of their first token
    client: Hashable = None  # who has sent it: clients take turns
    call: Hashable = None  # shared by those that were submitted together: a client's calls take turns too

    output: list[int] = field(default_factory=list)
    finish_reason: dict[str, Any] | None = None
    histogram: list[int] = field(default_factory=list)  # entry i: verify passes that accepted i drafts
    proposed: int = 0  # drafts, in those passes
    num_cached_tokens: int | None = None  # of the prompt, that the prefix cache spared it; known once it is admitted
    arrived: float = field(default_factory=time.perf_counter)
    admitted: float | None = None  # when it first got a slot
    awaits_grammar: bool = False  # another thread is at work on its grammar, so it can take part in no step
    weight_versions: list[tuple[str, int]] = field(default_factory=list)  # each with its first place in the output
    _sent: int = 0  # tokens that have gone out
    _ended: bool = False  # its last part has gone out

    def __post_init__(self) -> None:
        params = self.params
        asks = {
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "repetition_penalty": params.repetition_penalty != 1,
            "logit_bias": params.logit_bias,
            "custom_params": params.custom_params,
            "min_new_tokens": params.min_new_tokens and self.stop_ids,
            "return_logprob": params.return_logprob,
            "return_hidden_states": params.return_hidden_states,
            "prediction": params.prediction is not None,  # only those rounds verify what the host has seen
        }
        self.logits_feature = next((name for name in asks if asks[name]), params.grammar)  # the first that it uses
        self.needs_logits_processing = self.logits_feature is not None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def first_unscored(self) -> int | None:
        """The first position of the prompt whose logprobs or hidden state are still due."""
        due = (own.first_unscored for own in (self.logprobs, self.hidden) if own)
        return min((position for position in due if position is not None), default=None)

    @property
    def wants_scores(self) -> bool:
        """Whether it takes anything of the `Logprobs` that come with its tokens."""
        return bool(self.logprobs or self.hidden)

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache. Prefill must read one, and all whose logits are wanted."""
        if self.first_unscored is not None:
            return self.first_unscored
        if self.needs_logits_processing:
            return self.length - 2  # prefill leaves the last token to the first round
        return self.length - 1

    def span(self, start: int, end: int) -> list[int]:
        """Its tokens at these positions."""
        offset = len(self.prompt)
        return self.prompt[start:end] + self.output[max(start - offset, 0) : max(end - offset, 0)]

    def take(self, run: Sequence[int], logprobs: Logprobs | None = None) -> int:
        """Takes a run up to its first stop, and returns that length."""
        before = len(self.output)
        for token in run:
            if self.finish_reason:
                break
            self.finish_reason = self._append(token)
        taken = len(self.output) - before
        if self.logprobs and logprobs:
            self.logprobs.add_output(run[:taken], logprobs)
        if self.hidden and logprobs:
            self.hidden.add_output(np.asarray(logprobs.hidden)[:taken])
        if self.prediction:
            self.prediction.follow(self.output, taken)
        return taken

    def begin_version(self, weight_version: str) -> None:
        """Its further tokens come from these weights."""
        used = [(version, start) for version, start in self.weight_versions if start < len(self.output)]
        self.weight_versions = [*used, (weight_version, len(self.output))]

    def count_pass(self, *, proposed: int, accepted: int) -> None:
        """Records the drafts of one verify pass."""
        self.proposed += proposed
        self.histogram += [0] * (accepted + 1 - len(self.histogram))
        self.histogram[accepted] += 1

    def end(self, reason: dict[str, Any]) -> None:
        """Ends the request without a further token. Those that it has taken still go out."""
        self.finish_reason = self.finish_reason or reason
        self.reply()

    def reply(self, accepted: int = 0) -> None:
        """Sends a part with the tokens taken since the last, of which the first `accepted` were drafts."""
        if self._ended:
            return
        self._ended = bool(self.finish_reason)
        new = self.output[self._sent :]
        self._sent += len(new)
        meta: dict[str, Any] = {
            "id": self.id,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(self.output),
            "cached_tokens": self.num_cached_tokens or 0,
            "spec_accepted_drafts": min(accepted, len(new)),
        }
        if self.weight_versions:
            meta |= self._versions()
        if self.logprobs:
            meta |= self.logprobs.take(self.packs_logprobs)
        if self.hidden:
            meta |= self.hidden.take(packed=self.packs_logprobs, final=self._ended)
        if self.prediction:
            meta["accepted_prediction_tokens"] = self.prediction.accepted
            meta["rejected_prediction_tokens"] = self.prediction.rejected
        if self.finish_reason:
            meta["e2e_latency"] = time.perf_counter() - self.arrived
            meta |= self._speculation_totals()
        text = self.text.release(final=bool(self.finish_reason)) if self.text else ""
        on_reply = self.on_reply
        if self._ended:  # the callback refers to the request, which should not wait for the cycle collector
            self.on_reply = lambda reply: None
        on_reply(Reply(text=text, output_ids=new, meta_info=meta))

    def _append(self, token: int) -> dict[str, Any] | None:
        """Returns the finish reason, if this token ends the request."""
        self.output.append(token)
        is_stop = token in self.stop_ids
        if self.text and (not is_stop or self.params.no_stop_trim):
            matched = self.text.push(token, may_stop=len(self.output) > self.params.min_new_tokens)
            if matched:
                return {"type": "stop", "matched": matched}
        if is_stop:
            return {"type": "stop", "matched": token}
        if self.length >= self.limit:
            return {"type": "length", "length": len(self.output)}
        return None

    def _versions(self) -> dict[str, Any]:
        """That of its latest token, and if that is not the only one, the span of the output that each has made."""
        first, *later = self.weight_versions
        used = [first, *((version, start) for version, start in later if start < len(self.output))]
        if len(used) == 1:
            return {"weight_version": first[0]}
        ends = [start for _, start in used[1:]] + [len(self.output)]
        spans = [
            {"version": version, "start": start, "end": end} for (version, start), end in zip(used, ends, strict=True)
        ]
        return {"weight_version": used[-1][0], "weight_versions": spans}

    def _speculation_totals(self) -> dict[str, Any]:
        passes = sum(self.histogram)
        if not passes:
            return {}
        correct = sum(drafts * count for drafts, count in enumerate(self.histogram))
        return {
            "spec_verify_ct": passes,
            "spec_num_correct_drafts": correct,
            "spec_num_proposed_drafts": self.proposed,
            "spec_accept_rate": correct / self.proposed if self.proposed else 0.0,
            "spec_accept_length": len(self.output) / passes,
            "spec_correct_drafts_histogram": self.histogram,
        }


def aborted(message: str) -> dict[str, Any]:
    return {"type": "abort", "message": message}


def failed(message: str) -> dict[str, Any]:
    """The finish reason of a request that the engine could not serve."""
    return aborted(message) | {"status_code": 500}


def refused(message: str) -> dict[str, Any]:
    """The finish reason of a request whose own fault showed only as it ran."""
    return aborted(message) | {"status_code": 400}


def grows(key: str) -> bool:
    """Whether this entry of `meta_info` is a list of which each streamed part has only the new items."""
    return key.endswith("_logprobs") or key == hidden_states.KEY


def extend(reply: Reply, part: Reply) -> None:
    """Adds a streamed part to the reply so far."""
    reply["text"] += part["text"]
    reply["output_ids"] += part["output_ids"]
    before = reply["meta_info"]
    reply["meta_info"] = dict(part["meta_info"])
    reply["meta_info"].pop("spec_accepted_drafts", None)
    for key, entries in part["meta_info"].items():
        if not grows(key):
            continue
        if key in before:
            before[key] += entries
            reply["meta_info"][key] = before[key]
        else:
            reply["meta_info"][key] = entries.copy()
