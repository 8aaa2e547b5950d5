"""`/generate`, in SGLang's dialect."""

from typing import Any

from specjax.engine.engine import Engine
from specjax.engine.request import Reply
from specjax.errors import RequestError
from specjax.server.call import MAX_REQUESTS, Call, is_batch, prepare, to_json
from specjax.server.schemas import GenerateBody, named_urls

_LOGPROB_OPTIONS = (
    "return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "return_text_in_logprobs",
)  # fmt: skip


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
        self.requests, self.stream = prepare(engine, prompts, params, images), bool(body.stream)
        self._many = len(self.requests) > 1 or is_batch(given)
        self._name(body.rid or self.requests[0].id)
        self._incremental = incremental
        self._sent: list[dict[str, str]] = [{} for _ in self.requests]

    def whole(self, replies: list[Reply]) -> Any:
        return replies if self._many else replies[0]

    def event(self, index: int, part: Reply) -> str:
        meta = {key: value for key, value in part["meta_info"].items() if key != "spec_accepted_drafts"}
        which = {"index": index} if self._many else {}
        if self._incremental:
            return to_json({**part, "meta_info": meta, **which})
        # What grows is kept as JSON, because encoding all of it again at every step would soon be most of the work.
        sent = self._sent[index]
        sent["text"] = sent.get("text", "") + to_json(part["text"])[1:-1]
        lists = {key: meta.pop(key) for key in list(meta) if key.endswith("_logprobs")}
        for key, items in {"output_ids": part["output_ids"], **lists}.items():
            sent[key] = ",".join(filter(None, (sent.get(key), to_json(items)[1:-1])))
        logprobs = "".join(f'"{key}":[{sent[key]}],' for key in sent if key.endswith("_logprobs"))
        place = f',"index":{index}' if which else ""
        meta_info = f"{{{logprobs}{to_json(meta)[1:]}"
        return f'{{"text":"{sent["text"]}","output_ids":[{sent["output_ids"]}],"meta_info":{meta_info}{place}}}'

    def _name(self, rid: str | list[str]) -> None:
        if isinstance(rid, str):
            rid = [f"{rid}_{i}" for i in range(len(self.requests))] if self._many else [rid]
        if len(rid) != len(self.requests):
            raise RequestError(f"rid must have one entry for each of the {len(self.requests)} completions")
        for request, name in zip(self.requests, rid, strict=True):
            request.id = name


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
    """Each prompt's sampling parameters, with its logprob options among them."""

    def each(name: str) -> list[Any]:
        value = getattr(body, name)
        if not (is_batch(value) if name == "token_ids_logprob" else isinstance(value, list)):
            return [value] * prompts
        if len(value) != prompts:
            raise RequestError(f"there are {prompts} prompts but {len(value)} {name}")
        return value

    return [
        (sampling.model_dump(exclude_unset=True) if sampling else {}) | dict(zip(_LOGPROB_OPTIONS, rest, strict=True))
        for sampling, *rest in zip(each("sampling_params"), *map(each, _LOGPROB_OPTIONS), strict=True)
    ]
