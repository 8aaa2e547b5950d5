"""Turns a prompt and its parameters into requests, on the caller's thread."""

import functools
import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from specjax.config.settings import Settings
from specjax.engine import jobs
from specjax.engine.hidden_states import HiddenStates
from specjax.engine.inputs.encode import encode
from specjax.engine.inputs.grammar import Grammars
from specjax.engine.logprobs import LogprobLists
from specjax.engine.prediction import Prediction
from specjax.engine.request import Request
from specjax.engine.runner.plan import Plan
from specjax.engine.text import TextStream
from specjax.errors import ContextOverflowError, RequestError
from specjax.limits import MAX_BARRED
from specjax.models.config import ModelConfig
from specjax.models.decoder import adapter_id
from specjax.models.vision.images import ImageReader, ImageToken, PreparedImage, Source, take_pictures
from specjax.sampling.params import SamplingParams, token_ids

Prompt = str | Sequence[int]
Params = SamplingParams | Mapping[str, Any] | None


def read_params(given: Params) -> SamplingParams:
    return given if isinstance(given, SamplingParams) else SamplingParams.from_dict({} if given is None else given)


def no_images(settings: Settings) -> RequestError:
    cause = "max_images is 0" if settings.max_images == 0 else "the model has no image encoder"
    return RequestError(f"images are not supported, as {cause}")


class _StoppableReader(ImageReader):
    def read(self, source: Any, name: str) -> PreparedImage:
        jobs.checkpoint()
        return super().read(source, name)


class InputProcessor:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        *,
        tokenizer: Any,
        config: ModelConfig,
        end_ids: list[int],
        grammars: Grammars,
    ) -> None:
        self._settings = settings
        self._plan = plan
        self._tokenizer = tokenizer
        self._vocab_size = config.vocab_size
        self._end_ids = end_ids
        self._grammars = grammars
        self._seeds = random.Random(settings.random_seed)
        self._spell = functools.cache(lambda token: tokenizer.backend_tokenizer.decode([token], False))
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special_tokens = {token_id: token.content for token_id, token in added.items() if token.special}
        self.max_tokens = min(plan.pool.context_length, plan.pool.pages * plan.pool.page_size)
        self.reader: ImageReader | None = None
        if config.vision:
            self.reader = _StoppableReader(config.vision, plan.pool.images, plan.encoders[-1], self.max_tokens)

    def image_reader(self) -> ImageReader:
        if not self.reader:
            raise no_images(self._settings)
        return self.reader

    def requests(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        rid: str | None,
        choices: Iterable[int],
        images: Sequence[Source] | None = None,
    ) -> list[Request]:
        ids = encode(self._tokenizer, prompt, limit=self.max_tokens) if isinstance(prompt, str) else prompt
        if isinstance(ids, list | tuple) and len(ids) > self.max_tokens:
            self._limit(len(ids), params)  # before every id is looked at
        plain = token_ids(ids, "the prompt", self._vocab_size)
        ids, prepared = self._with_images(ids if isinstance(ids, list | tuple) else plain, plain, images)
        plain = list(map(int, ids)) if prepared else ids
        if not ids:
            raise RequestError("the prompt is empty")
        limit = self._limit(len(ids), params)
        stop_ids = self._stop_ids(params)
        self._check(params, len(ids))
        original = params.original_logprobs
        shared: dict[str, Any] = {
            "id": rid or uuid.uuid4().hex,
            "seed": self._seeds.getrandbits(64) if params.sampling_seed is None else int(params.sampling_seed),
            "original_logprobs": self._settings.return_original_logprob if original is None else original,
            "images": prepared,
        }
        requests = [
            Request(
                prompt=ids,
                params=params,
                limit=limit,
                stop_ids=stop_ids,
                text=self._text_stream(plain, params),
                choice=choice,
                logprobs=LogprobLists(params, plain, self._spell) if params.return_logprob else None,
                hidden=self._hidden_states(params, len(ids)),
                **shared,
            )
            for choice in choices
        ]
        if requests[0].needs_logits_processing and not self._plan.processing:
            raise RequestError(f"{requests[0].logits_feature} is refused, as the engine has disable_logit_features set")
        if params.prediction is not None:
            prediction = self._prediction(params.prediction)
            for request in requests:
                request.prediction = prediction.copy()
        if params.grammar:
            grammar = self._grammars.compile(params)
            for request in requests:
                request.grammar = grammar if request is requests[0] else grammar.copy()
        return requests

    def _hidden_states(self, params: SamplingParams, length: int) -> HiddenStates | None:
        if not params.return_hidden_states:
            return None
        if not self._plan.hidden_width:
            raise RequestError("return_hidden_states needs an engine that has enable_return_hidden_states set")
        only_last = params.return_hidden_states == "last"
        return HiddenStates(prompt_length=length, width=self._plan.hidden_width, only_last=only_last)

    def _prediction(self, given: str | Sequence[int]) -> Prediction:
        if self._plan.rejection:
            raise RequestError("prediction is refused, as the engine has speculative_use_rejection_sampling set")
        jobs.expect_work(len(given))
        ids = encode(self._tokenizer, given, special_tokens=False) if isinstance(given, str) else given
        return Prediction(token_ids(ids, "prediction", self._vocab_size))

    def _text_stream(self, prompt: list[int], params: SamplingParams) -> TextStream:
        skip = params.skip_special_tokens
        return TextStream(
            functools.partial(self._tokenizer.backend_tokenizer.decode, skip_special_tokens=skip),
            prompt,
            params.stop,
            keep_stop=params.no_stop_trim,
            stop_after=params.stop_after,
            stop_after_opener=params.stop_after_opener,
            skipped=self._special_tokens if skip else None,
        )

    def _with_images(
        self, given: Sequence[int], plain: list[int], images: Sequence[Source] | None
    ) -> tuple[list[int], dict[int, PreparedImage]]:
        """The prompt's ids and its images, whether those came with its tokens, from `chat_prompt`, or beside them."""
        if images is not None and not isinstance(images, list | tuple):
            raise RequestError(f"images must be a list, got {type(images).__name__}")
        if not (self.reader or images or ImageToken in map(type, given)):
            return plain, {}
        reader = self.image_reader()
        ids = [own if isinstance(own, ImageToken) else token for own, token in zip(given, plain, strict=True)]
        ids, prepared = take_pictures(reader.expand(ids, images) if images else ids, reader.vision)
        reader.check_count(len(prepared))
        if any(len(image.pixels) > reader.max_tokens for image in prepared.values()):
            raise RequestError(f"an image from another engine exceeds {reader.max_tokens} tokens (max_image_tokens)")
        return ids, prepared

    def _limit(self, length: int, params: SamplingParams) -> int:
        wanted = params.max_new_tokens
        least = max(params.min_new_tokens, 1) if wanted is None else wanted
        if length + least > self.max_tokens:
            setting = "context_length" if self.max_tokens == self._plan.pool.context_length else "max_total_tokens"
            message = f"{length} prompt tokens and {least} new ones exceed the limit of {self.max_tokens} ({setting})"
            raise ContextOverflowError(message, self.max_tokens)
        return self.max_tokens if wanted is None else length + wanted

    def _stop_ids(self, params: SamplingParams) -> dict[int, None]:
        given = token_ids(params.stop_token_ids, "stop_token_ids", self._vocab_size)
        stop_ids = dict.fromkeys([*([] if params.ignore_eos else self._end_ids), *given])
        if params.min_new_tokens and len(stop_ids) > MAX_BARRED:
            raise RequestError(f"min_new_tokens goes with at most {MAX_BARRED} stop_token_ids and end tokens")
        return stop_ids

    def _check(self, params: SamplingParams, length: int) -> None:
        adapter_id(self._plan.adapter_names, params.lora_path)
        token_ids(list(params.logit_bias), "logit_bias", self._vocab_size)
        token_ids(params.token_ids_logprob, "token_ids_logprob", self._vocab_size)
        if params.return_logprob and params.logprob_start_len > length:
            raise RequestError(f"logprob_start_len {params.logprob_start_len} is past the prompt's {length} tokens")
        for name in params.custom_params:
            if name not in self._plan.processor_names:
                raise RequestError(f"custom_params names {name!r}, which is none of the engine's logits_processors")
