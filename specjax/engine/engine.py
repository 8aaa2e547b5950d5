"""The engine as Python programs and the server use it."""

import dataclasses
import functools
import logging
import queue
import random
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from specjax import loading
from specjax.engine import startup
from specjax.engine.core import Core
from specjax.engine.encode import encode, encode_chat
from specjax.engine.params import SamplingParams, token_ids
from specjax.engine.request import Reply, Request
from specjax.engine.text import TextStream
from specjax.engine.worker import Worker
from specjax.errors import EngineError, RequestError
from specjax.settings import Settings

log = logging.getLogger(__name__)

Prompt = str | Sequence[int]
Params = SamplingParams | Mapping[str, Any] | None


class Engine:
    """Loads a model, compiles every step, and then serves requests from any thread.

    The keywords are the server's flags (see `Settings`). `drafter` is a `Drafter` of your own, or a function
    from the loaded target to one.
    """

    def __init__(
        self, model_path: str, *, drafter: loading.OwnDrafter | None = None, progress: bool = False, **settings: Any
    ) -> None:
        self.settings = Settings.from_dict({"model_path": model_path, **settings})
        loading.prepare_jax()
        self._vocab_size = loading.target_config(self.settings).vocab_size
        self.tokenizer = loading.load_tokenizer(self.settings)
        self.generation_config = loading.generation_config(self.settings)
        ends = {*self.generation_config["eos_token_id"], self.tokenizer.eos_token_id}
        self._end_ids = sorted(ends - {None})
        self._seeds = random.Random(self.settings.random_seed)

        self.pair, runner = startup.lead(self.settings, drafter, progress)
        self._plan, self._worker = runner.plan, Worker(Core(runner))
        self._close = weakref.finalize(self, self._worker.close)

    @property
    def max_tokens(self) -> int:
        """The most tokens in one request, prompt and output together."""
        pool = self._plan.pool
        return min(pool.context_length, pool.pages * pool.page_size)

    @property
    def failure(self) -> str | None:
        """Why the engine no longer serves; None while it does."""
        return self._worker.failure

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | None = None,
        sampling_params: Params | Sequence[Params] = None,
        *,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> Any:
        """The `Reply` to a prompt (text or ids), or a list of replies to a list of prompts, run as one batch."""
        if (prompt is None) == (input_ids is None):
            raise RequestError("give either prompt or input_ids")
        given: Any = input_ids if prompt is None else prompt
        given = given.tolist() if hasattr(given, "tolist") else given
        many = isinstance(given, list | tuple) and all(hasattr(item, "__len__") for item in given[:1])
        prompts = given if many else [given]
        params: Any = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        replies = [Reply(text="", output_ids=[], meta_info={}) for _ in prompts]
        for index, part in self._run([self.prepare(*both) for both in zip(prompts, params, strict=True)]):
            extend(replies[index], part)
        return replies if many else replies[0]

    def stream(self, prompt: Prompt, sampling_params: Params = None) -> Iterator[Reply]:
        """Yields what each step adds. Closing the iterator aborts the request."""
        parts = self._run([self.prepare(prompt, sampling_params)])
        return (part for _, part in parts)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[int]:
        """The ids of a conversation in the model's chat template, ready for the assistant's turn."""
        return encode_chat(self.tokenizer, messages, **template_options)

    def prepare(
        self, prompt: Prompt, sampling_params: Params = None, *, request_id: str | None = None, choice: int = 0
    ) -> Request:
        """Tokenises and checks a request for `submit`. Choices of one seed draw independent noise."""
        params = sampling_params
        if not isinstance(params, SamplingParams):
            params = SamplingParams.from_dict({} if params is None else params)
        ids = encode(self.tokenizer, prompt) if isinstance(prompt, str) else prompt
        ids = token_ids(ids, "the prompt", self._vocab_size)
        if not ids:
            raise RequestError("the prompt is empty")
        wanted = params.max_new_tokens
        limit = self.max_tokens if wanted is None else len(ids) + wanted
        if max(limit, len(ids) + (wanted is None)) > self.max_tokens:
            setting = "context_length" if self.max_tokens == self._plan.pool.context_length else "max_total_tokens"
            raise RequestError(
                f"{len(ids)} prompt tokens and {1 if wanted is None else wanted} new ones "
                f"exceed the limit of {self.max_tokens} ({setting})"
            )
        stop_ids = token_ids(params.stop_token_ids, "stop_token_ids", self._vocab_size)
        decode = functools.partial(
            self.tokenizer.backend_tokenizer.decode, skip_special_tokens=params.skip_special_tokens
        )
        return Request(
            id=request_id or uuid.uuid4().hex,
            prompt=ids,
            params=params,
            limit=limit,
            seed=self._seeds.getrandbits(64) if params.sampling_seed is None else int(params.sampling_seed),
            stop_ids=dict.fromkeys([*([] if params.ignore_eos else self._end_ids), *stop_ids]).keys(),
            text=TextStream(decode, ids, params.stop, params.no_stop_trim),
            choice=choice,
        )

    def submit(self, requests: Sequence[Request], on_reply: Callable[[int, Reply], None]) -> None:
        """Starts prepared requests. `on_reply(index, part)` runs on the engine's thread: it must be quick.

        Each request's last part has a `finish_reason`, of type `abort` if it was aborted or failed.
        """

        def deliver(index: int, part: Reply) -> None:
            try:
                on_reply(index, part)
            except Exception:  # one caller's fault must not stop the engine
                log.exception("Aborting request %s, whose callback failed", requests[index].id)
                self.abort([requests[index]])

        for index, request in enumerate(requests):
            request.on_reply = functools.partial(deliver, index)
        self._worker.add(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """Ends those of the requests that are unfinished, and frees their pages."""
        self._worker.abort([request for request in requests if not request.finish_reason])

    def info(self) -> dict[str, Any]:
        """The resolved settings, and under `internal_states` the live figures."""
        core, plan = self._worker.core, self._plan
        pinned = plan.decodes[0].shape if self.settings.pinned else None
        live = {
            "avg_spec_accept_length": core.tokens / max(core.passes, 1),
            "running_requests": core.ranks.running,
            "waiting_requests": core.ranks.waiting,
            "free_pages": sum(len(scheduler.free_pages) for scheduler in core.ranks.schedulers),
            "total_pages": plan.pool.pages * plan.ranks,
            "preemptions": sum(scheduler.preemptions for scheduler in core.ranks.schedulers),
            "rounds": {f"batch {p.batch}: {p}": count for p, count in dict(core.rounds).items()},
        }
        return dataclasses.asdict(self.settings) | {
            "tokenizer_path": self.settings.tokenizer_path or self.settings.model_path,
            "dtype": self.pair.target.stack.dtype.name,
            "kernel_path": plan.kernels,
            "context_length": plan.pool.context_length,
            "max_total_tokens": plan.pool.pages * plan.pool.page_size,
            "max_running_requests": plan.pool.slots,
            "chunked_prefill_size": plan.chunk,
            "page_size": plan.pool.page_size,
            "speculative_algorithm": self.pair.drafter.name,
            "speculative_num_steps": pinned and pinned.steps,
            "speculative_eagle_topk": pinned and pinned.topk,
            "speculative_num_draft_tokens": pinned and pinned.nodes,
            "internal_states": [live],
        }

    def close(self) -> None:
        """Aborts what is unfinished, stops the engine's thread and frees the caches."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, requests: list[Request]) -> Iterator[tuple[int, Reply]]:
        parts: queue.SimpleQueue[tuple[int, Reply]] = queue.SimpleQueue()
        self.submit(requests, lambda index, part: parts.put((index, part)))
        try:
            for _ in requests:
                reason = None
                while not reason:
                    index, part = parts.get()
                    reason = part["meta_info"]["finish_reason"]
                    if reason and reason["type"] == "abort":
                        raise EngineError(reason["message"])
                    yield index, part
        finally:
            self.abort(requests)


def extend(reply: Reply, part: Reply) -> None:
    """Adds a streamed part to the reply so far."""
    reply["text"] += part["text"]
    reply["output_ids"] += part["output_ids"]
    reply["meta_info"] = part["meta_info"]
