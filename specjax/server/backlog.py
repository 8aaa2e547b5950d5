"""What the engine has made for a call and its client has yet to be sent: merged, so that it takes little memory."""

from specjax import limits
from specjax.engine.logprobs import entries_per_token
from specjax.engine.request import Reply, Request, extend, grows
from specjax.errors import RequestError
from specjax.sampling.params import SamplingParams
from specjax.server.call import Call

Update = dict[int, Reply]  # what each request has added, by its index in the call

_FEWER = "ask for fewer tokens, choices, or logprobs for each token; a hidden state's values count as logprobs"


class Backlog:
    """Refuses a call whose reply is sure to be too large. An output's length is seldom known, so `add` checks again."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.replies = [Reply(text="", output_ids=[], meta_info={}) for _ in call.requests]  # a stream's lack logprobs
        self.size = 0  # the tokens and logprobs that wait
        self._update: Update = {}
        self._output_entries = 0
        self._check_prompts()
        if call.is_cumulative or not call.stream:
            self._check_outputs(sum(_least_output(own.params) * _token_entries(own) for own in call.requests))

    def add(self, index: int, part: Reply) -> None:
        request = self._call.requests[index]
        entries = len(part["output_ids"]) * _token_entries(request)
        self._check_outputs(self._output_entries + entries)
        self._output_entries += entries
        self.size += len(part["output_ids"]) + entries
        if not self.replies[index]["meta_info"]:
            self.size += self._echoed_tokens(request) + _prompt_entries(request)
        self._call.observe(index, part)
        if not self._call.stream:
            extend(self.replies[index], part)
            return
        figures = {key: value for key, value in part["meta_info"].items() if not grows(key)}
        extend(self.replies[index], Reply(text=part["text"], output_ids=part["output_ids"], meta_info=figures))
        if index in self._update:
            extend(self._update[index], part)
        else:
            self._update[index] = part

    def take(self) -> Update:
        """For a stream: what has been added since the last time."""
        update = self._update
        self._update = {}
        self.size = 0
        if not self._call.is_cumulative:
            self._output_entries = 0
        return update

    def _echoed_tokens(self, request: Request) -> int:
        return len(request.prompt) if self._call.echoes_prompts else 0

    def _check_prompts(self) -> None:
        echoed = sum(map(self._echoed_tokens, self._call.requests))
        if echoed > limits.MAX_ECHOED_TOKENS:
            raise RequestError(f"the choices would echo {echoed} tokens, but the limit is {limits.MAX_ECHOED_TOKENS}")
        entries = sum(map(_prompt_entries, self._call.requests))
        most = limits.MAX_STREAMED_ENTRIES if self._call.stream else limits.MAX_PROMPT_ENTRIES
        if entries > most:
            where = " in a stream" if self._call.stream else ""
            raise RequestError(f"the prompts would have {entries} logprobs, but the limit{where} is {most}: {_FEWER}")

    def _check_outputs(self, entries: int) -> None:
        most = limits.MAX_STREAMED_ENTRIES if self._call.stream else limits.MAX_OUTPUT_ENTRIES
        if entries <= most:
            return
        if self._call.is_cumulative:
            raise RequestError(f"each event repeats all logprobs, and they would exceed the limit of {most}: {_FEWER}")
        if self._call.stream:
            raise RequestError(f"the stream is read too slowly: at most {most} logprobs may wait to be sent")
        raise RequestError(f"the outputs would exceed the limit of {most} logprobs: stream them, or {_FEWER}")


def _prompt_entries(request: Request) -> int:
    start = request.params.logprob_start_len
    scored = 0 if start < 0 else max(len(request.prompt) - start, 0)
    return scored * entries_per_token(request.params) + len(request.prompt) * _hidden_values(request)


def _token_entries(request: Request) -> int:
    return entries_per_token(request.params) + _hidden_values(request)


def _hidden_values(request: Request) -> int:
    """Each counts as a logprob."""
    return request.hidden.values_per_token if request.hidden else 0


def _least_output(params: SamplingParams) -> int:
    may_stop = not params.ignore_eos or params.stop or params.stop_token_ids or params.grammar
    return params.min_new_tokens if may_stop else params.max_new_tokens or 0
