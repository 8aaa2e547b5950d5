"""The engine as Python programs and the server use it."""

import contextlib
import dataclasses
import functools
import logging
import queue
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import jax
from jax.sharding import Mesh

from specjax import loading
from specjax.config.settings import Settings
from specjax.drafters.graft import drafted_shape
from specjax.drafters.own import OwnDrafter
from specjax.engine.control import Control
from specjax.engine.inputs.encode import encode_chat, encode_chat_with_images, has_images
from specjax.engine.inputs.grammar import Grammars
from specjax.engine.inputs.logits_processors import check_processors
from specjax.engine.inputs.processor import InputProcessor, Params, Prompt, read_params
from specjax.engine.loop import EngineLoop
from specjax.engine.request import Reply, Request, extend
from specjax.engine.runner import memory, startup
from specjax.engine.runner.served_pair import UNCHANGEABLE, ServedPair
from specjax.engine.runner.updates import NewDrafter, NewTarget
from specjax.engine.stats import Stats
from specjax.engine.worker import Worker
from specjax.errors import ConfigError, EngineError, RequestError
from specjax.layers.packed import weight_format
from specjax.models.vision.images import Source
from specjax.sampling.metadata import Processor
from specjax.sampling.own_rule import Rule, check_rule
from specjax.step.state import Pair
from specjax.weights.arrays import Arrays
from specjax.weights.sharding import as_served

log = logging.getLogger(__name__)


class Engine:
    """Loads a model, compiles every step, and then serves requests from any thread.

    The keywords are the server's flags (see `Settings`). `drafter` is a `Drafter` of your own, or a function
    from the loaded target to one. `logits_processors` are JAX functions, which a request picks by name.
    `target_weights` and `draft_weights` map tensors' names to arrays, which stand in for a checkpoint's files.
    `accept` is an acceptance rule to use in place of ours.
    """

    def __init__(
        self,
        model_path: str,
        *,
        drafter: OwnDrafter | None = None,
        logits_processors: Mapping[str, Processor] | None = None,
        target_weights: Arrays | None = None,
        draft_weights: Arrays | None = None,
        mesh: Mesh | None = None,
        accept: Rule | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> None:
        if mesh is not None:
            mesh = as_served(mesh, dp=settings.get("dp_size"), cp=settings.get("cp_size"), tp=settings.get("tp_size"))
            settings |= {f"{axis}_size": size for axis, size in mesh.shape.items()}
        self.settings = loading.with_its_target(Settings.from_dict({"model_path": model_path, **settings}))
        if mesh is not None and (mesh.is_multi_process or self.settings.nnodes > 1 or self.settings.distributed):
            raise ConfigError("mesh needs a single host: with nnodes or distributed, set dp_size, cp_size and tp_size")
        loading.prepare_jax()
        config = loading.target_config(self.settings)
        processors = check_processors(logits_processors or {}, self.settings, config)
        if accept is not None:
            if self.settings.nnodes > 1 or self.settings.distributed:
                raise ConfigError("accept runs on one host only: the others could lack it")
            check_rule(accept, vocab=config.vocab_size, rejection=self.settings.speculative_use_rejection_sampling)
        self.tokenizer = loading.load_tokenizer(self.settings)
        self.generation_config = loading.generation_config(self.settings)
        ends = sorted({*self.generation_config["eos_token_id"], self.tokenizer.eos_token_id} - {None})
        grammars = Grammars(self.tokenizer, config.vocab_size, ends)

        meanwhile = ThreadPoolExecutor(1)
        if ends and not self.settings.disable_logit_features:
            meanwhile.submit(grammars.index_vocabulary)  # if it fails, requests with a grammar are told why
        in_memory = loading.InMemory(target_weights, draft_weights)
        load = functools.partial(
            loading.load_all,
            self.settings,
            drafter,
            progress=progress,
            in_memory=in_memory,
            may_quantise_draft=accept is None,
        )
        with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
            loaded, runner = startup.lead(self.settings, load, progress=progress, processors=processors, accept=accept)
        meanwhile.shutdown()  # not in a `with`, which would have Ctrl-C wait for it too
        self._served = ServedPair(loaded.pair, shared=drafter is not None)
        if not runner.plan.caching and not self.settings.disable_radix_cache:
            log.warning("The prefix cache is off, as the drafter has state and does not set state_in_pages")
        self._plan = runner.plan
        self._inputs = InputProcessor(
            self.settings, self._plan, tokenizer=self.tokenizer, config=config, end_ids=ends, grammars=grammars
        )
        self._worker = Worker(EngineLoop(runner), self.settings)
        self._control = Control(self._worker, loaded, self._served)
        runner.device.on_lost(self._worker.fail)
        self._close = weakref.finalize(self, self._worker.close)

    @property
    def pair(self) -> Pair:
        """The target and its drafter, to read. If anything but `update_weights` changes them, requests are refused."""
        self._served.shared = True
        return self._served.pair

    @pair.setter
    def pair(self, _: Pair) -> None:
        raise EngineError(f"engine.pair cannot be set, as {UNCHANGEABLE}")

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """To use `pair` under, with `jax.set_mesh`. It is empty on the default device."""
        return self._worker.loop.runner.device.mesh

    @property
    def max_tokens(self) -> int:
        """The most tokens in one request, prompt and output together."""
        return self._inputs.max_tokens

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
        images: Sequence[Source] | Sequence[Sequence[Source]] | None = None,
    ) -> Any:
        """The `Reply` to a prompt (text or ids), or a list of replies to a list of prompts, run as one batch.

        With `n` above 1 it is always a list, in which each prompt's choices follow one another.
        `images` has an image for each of the prompt's placeholders, or such a list for each prompt.
        """
        if (prompt is None) == (input_ids is None):
            raise RequestError("give either prompt or input_ids")
        given: Any = input_ids if prompt is None else prompt
        given = given.tolist() if hasattr(given, "tolist") else given
        many = isinstance(given, list | tuple) and all(hasattr(item, "__len__") for item in given[:1])
        prompts = given if many else [given]
        params: Any = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        lists: Any = images if many and images is not None else [images] * len(prompts)
        if not isinstance(lists, list | tuple) or len(lists) != len(prompts):
            raise RequestError(f"images must hold a list for each of the {len(prompts)} prompts")
        requests = []
        for own_prompt, own_params, own_images in zip(prompts, params, lists, strict=True):
            requests += self.prepare_all(own_prompt, own_params, images=own_images)
        replies = [Reply(text="", output_ids=[], meta_info={}) for _ in requests]
        for index, part in self._run(requests):
            extend(replies[index], part)
        return replies if many or len(replies) > 1 else replies[0]

    def stream(
        self, prompt: Prompt, sampling_params: Params = None, *, images: Sequence[Source] | None = None
    ) -> Iterator[Reply]:
        """Yields what each step adds. Closing the iterator aborts the request."""
        params = read_params(sampling_params)
        if params.n > 1:
            raise RequestError("stream yields one choice: for n above 1, use generate or prepare_all")
        parts = self._run([self.prepare(prompt, params, images=images)])
        return (part for _, part in parts)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[int]:
        """The ids of a conversation in the model's chat template, ready for the assistant's turn.

        A message's content may be a list of parts. The tokens of `{"type": "image", "image": ...}` carry that image.
        """
        if has_images(messages) or self._inputs.reader:
            return encode_chat_with_images(self.tokenizer, messages, self._inputs.image_reader(), **template_options)
        return encode_chat(self.tokenizer, messages, self.max_tokens, **template_options)

    def prepare(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        rid: str | None = None,
        choice: int = 0,
        images: Sequence[Source] | None = None,
    ) -> Request:
        """Tokenises and checks a request for `submit`. Choices of one seed draw independent noise."""
        return self._inputs.requests(prompt, read_params(sampling_params), rid=rid, choices=[choice], images=images)[0]

    def prepare_all(
        self,
        prompt: Prompt,
        sampling_params: Params = None,
        *,
        rid: str | None = None,
        images: Sequence[Source] | None = None,
    ) -> list[Request]:
        """`prepare` for each of the `n` choices, which share their id."""
        params = read_params(sampling_params)
        return self._inputs.requests(prompt, params, rid=rid, choices=range(params.n), images=images)

    def submit(self, requests: Sequence[Request], on_reply: Callable[[int, Reply], None]) -> None:
        """Starts prepared requests. `on_reply(index, part)` runs on the engine's thread: it must be quick.

        Each request's last part has a `finish_reason`, of type `abort` if it was aborted or failed.
        If the queue has no room for them all, it starts none and raises `QueueFullError`.
        """
        self._served.check_unchanged()
        self._worker.add(requests, on_reply, limited=True)

    def abort(self, requests: Sequence[Request]) -> None:
        """Ends those of the requests that are unfinished, and frees their pages."""
        self._worker.abort(requests)

    def abort_request(self, rid: str | None = None, *, abort_all: bool = False) -> None:
        """Ends the open requests that have this id, or this id and a number such as `_0`, or all."""
        named = re.compile(rf"{re.escape(rid)}(_\d+)?" if rid else "(?!)").fullmatch
        self.abort([request for request in self._worker.open_requests() if abort_all or named(request.id)])

    def flush_cache(self, timeout: float = 0.0) -> bool:
        """Empties the prefix cache. Returns False instead if requests are still open after `timeout` seconds."""
        return self._worker.flush(timeout)

    def update_weights(
        self,
        target: NewTarget | None = None,
        drafter: NewDrafter | None = None,
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> str:
        """Replaces the weights, flushes the prefix cache, and returns the version that replies carry from now on.

        Each is a folder, a mapping from some or all tensors' names to arrays, or a module like that in `pair`.
        A `ConfigError` leaves all as it was. Open requests first end on the old weights, and later ones wait for the
        new. But while generation is paused, the update is made at once, and the open requests go on with it.
        """
        return self._control.update(target, drafter, version=weight_version, abort_all=abort_all_requests)

    def pause_generation(self, mode: str = "abort") -> None:
        """Returns once no step runs. Until `continue_generation`, new requests wait.

        The `mode` says what becomes of open ones: they `abort`, the call may `wait` for their end, they `retract`
        to the queue to be read again, or they stay `in_place` with their cache.
        """
        self._control.pause(mode)

    def continue_generation(self) -> None:
        self._control.go_on()

    def release_memory_occupation(self) -> None:
        """Frees the caches, once the open requests have ended or are paused. Requests then wait for their return."""
        self._control.release()

    def resume_memory_occupation(self) -> None:
        self._control.resume()

    def stats(self) -> Stats:
        """The counters and gauges of `/metrics`."""
        return self._worker.loop.meter.stats()

    def info(self) -> dict[str, Any]:
        """The resolved settings, and under `internal_states` the live figures."""
        loop = self._worker.loop
        plan = self._plan
        stats = vars(self.stats())
        pinned = drafted_shape(plan.decodes[0].shape) if self.settings.pinned else None
        shown = ("running_requests", "waiting_requests", "free_pages", "cached_pages", "total_pages", "preemptions")
        live = {
            "avg_spec_accept_length": loop.totals.tokens / max(loop.totals.passes, 1),
            **{name: stats[name] for name in shown},
            "rounds": {f"batch {p.batch}: {p}": count for p, count in dict(loop.totals.by_program).items()},
        }
        return dataclasses.asdict(self.settings) | {
            "tokenizer_path": self.settings.tokenizer_path or self.settings.model_path,
            "dtype": self._served.pair.target.stack.dtype.name,
            "weight_format": weight_format(self._served.pair.target),
            "draft_weight_format": weight_format(self._served.pair.drafter),
            "weight_bytes": memory.weight_bytes(self._served.pair),
            "weight_version": self._worker.gate.weight_version,
            "is_paused": self._worker.gate.is_paused,
            "is_memory_released": self._worker.gate.is_released,
            "possibly_lossy": plan.accept is not None,
            "kernel_path": plan.kernels,
            "context_length": plan.pool.context_length,
            "max_total_tokens": plan.pool.pages * plan.pool.page_size,
            "max_running_requests": plan.pool.slots,
            "chunked_prefill_size": plan.chunk,
            "page_size": plan.pool.page_size,
            "max_images": plan.pool.images,
            "max_image_tokens": max(plan.encoders, default=None),
            "disable_radix_cache": not plan.caching,
            "speculative_algorithm": self._served.pair.drafter.name,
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
        self._served.check_unchanged()
        self._worker.add(requests, lambda index, part: parts.put((index, part)), limited=False)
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
