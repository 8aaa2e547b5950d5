"""`/generate`, in SGLang's dialect."""

from typing import Any

from specjax.engine.engine import Engine
from specjax.engine.request import Reply, grows
from specjax.errors import RequestError
from specjax.limits import MAX_REQUESTS
from specjax.server.call import Call, data_event, is_batch, prepare
from specjax.server.json_text import to_json
from specjax.server.protocols.generate_body import GenerateBody, GenerateSampling, named_urls

# The fields of the body that are sampling parameters to the engine.
_BESIDE_SAMPLING_PARAMS = (
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "return_text_in_logprobs",
    "return_hidden_states",
    "priority",
    "cache_salt",
    "lora_path",
    "prediction",
)


class Generate(Call):
    def __init__(self, engine: Engine, body: GenerateBody, incremental: bool) -> None:
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("give either text or input_ids")
        given: Any = body.input_ids if body.text is None else body.text
        prompts = given if is_batch(given) else [given]
        if body.text == [] or len(prompts) > MAX_REQUESTS:
            raise RequestError(f"text or input_ids must hold from 1 to {MAX_REQUESTS} prompts")
        params = _params(body, len(prompts))
        if len({item.get("n") or 1 for item in params}) > 1:
            raise RequestError("n must be the same in all sampling_params")
        images = _images(body, len(prompts)) if is_batch(given) else [_read(body, body.urls())]
        self.requests = prepare(engine, prompts, params, images)
        self.stream = bool(body.stream)
        self._many = len(self.requests) > 1 or is_batch(given)
        self._name_requests(body.rid or self.requests[0].id)
        self._incremental = incremental
        self.is_cumulative = self.stream and not incremental
        self._so_far = [_CumulativeReply() for _ in self.requests]

    def whole(self, replies: list[Reply]) -> Any:
        return replies if self._many else replies[0]

    def events(self, index: int, part: Reply) -> str:
        meta = {key: value for key, value in part["meta_info"].items() if key != "spec_accepted_drafts"}
        part = Reply(text=part["text"], output_ids=part["output_ids"], meta_info=meta)
        place = {"index": index} if self._many else {}
        if self._incremental:
            return data_event(to_json({**part, **place}))
        return data_event(self._so_far[index].json_with(part, place))

    def _name_requests(self, rid: str | list[str]) -> None:
        if isinstance(rid, str):
            rid = [f"{rid}_{i}" for i in range(len(self.requests))] if self._many else [rid]
        if len(rid) != len(self.requests):
            raise RequestError(f"rid must have one entry for each of the {len(self.requests)} completions")
        for request, name in zip(self.requests, rid, strict=True):
            request.id = name


class _CumulativeReply:
    """Keeps what grows as JSON, because encoding all of it again at every step would soon be most of the work."""

    def __init__(self) -> None:
        self._text = ""
        self._output_ids = ""
        self._logprobs: dict[str, str] = {}

    def json_with(self, part: Reply, place: dict[str, int]) -> str:
        """Adds a part, and returns the reply so far."""
        self._text += _inside(part["text"])
        self._output_ids = _listed(self._output_ids, _inside(part["output_ids"]))
        figures = {}
        for key, value in part["meta_info"].items():
            if grows(key):
                self._logprobs[key] = _listed(self._logprobs.get(key, ""), _inside(value))
            else:
                figures[key] = value
        meta = _listed(*(f'"{key}":[{items}]' for key, items in self._logprobs.items()), _inside(figures))
        reply = f'"text":"{self._text}","output_ids":[{self._output_ids}],"meta_info":{{{meta}}}'
        return f"{{{_listed(reply, _inside(place))}}}"


def _inside(value: Any) -> str:
    """Its JSON, without the quotes or brackets around it."""
    return to_json(value)[1:-1]


def _listed(*items: str) -> str:
    return ",".join(filter(None, items))


def _read(body: GenerateBody, urls: dict[str, str]) -> list[bytes]:
    return [body.image(url, name) for name, url in urls.items()]


def _images(body: GenerateBody, prompts: int) -> list[list[bytes]]:
    """Those of each prompt of a batch."""
    if not body.urls():
        return []
    if not isinstance(body.image_data, list) or len(body.image_data) != prompts:
        raise RequestError(f"image_data must have one entry for each of the {prompts} prompts")
    return [_read(body, named_urls(entry, f"image_data[{i}]")) for i, entry in enumerate(body.image_data)]


def _params(body: GenerateBody, prompts: int) -> list[dict[str, Any]]:
    """Each prompt's sampling parameters."""
    given = _for_each_prompt(body, "sampling_params", prompts)
    params = [_as_given(sampling) for sampling in given]
    for name in _BESIDE_SAMPLING_PARAMS:
        for own, value in zip(params, _for_each_prompt(body, name, prompts), strict=True):
            if value is None:
                continue
            if own.get(name) not in (None, value):
                raise RequestError(f"{name} differs from that in sampling_params; give one of them")
            own[name] = value
    are_alike = not any(_has_one_each(body, name) for name in ("sampling_params", *_BESIDE_SAMPLING_PARAMS))
    return params[:1] * prompts if are_alike else params  # one mapping is checked once


def _as_given(sampling: GenerateSampling | None) -> dict[str, Any]:
    """Unlike `model_dump`, this copies no list or schema."""
    return {name: getattr(sampling, name) for name in sampling.model_fields_set} if sampling else {}


def _has_one_each(body: GenerateBody, name: str) -> bool:
    value = getattr(body, name)
    return is_batch(value) if name in ("token_ids_logprob", "prediction") else isinstance(value, list)


def _for_each_prompt(body: GenerateBody, name: str, prompts: int) -> list[Any]:
    """A field has one value for all prompts, or a list with one for each."""
    value = getattr(body, name)
    if not _has_one_each(body, name):
        return [value] * prompts
    if len(value) != prompts:
        raise RequestError(f"there are {prompts} prompts but {len(value)} {name}")
    return value
