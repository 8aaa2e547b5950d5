"""`/generate`, in SGLang's dialect."""

from typing import Any

from specjax.engine.engine import Engine
from specjax.engine.request import Reply
from specjax.errors import RequestError
from specjax.server.body import Fields
from specjax.server.call import MAX_N, Call, is_batch, prepare, to_json

MAX_RID_LENGTH = 256
NOT_BUILT: dict[str, Any] = {
    "return_logprob": False,
    "top_logprobs_num": 0,
    "token_ids_logprob": [],
    "return_text_in_logprobs": False,
    "return_hidden_states": False,
    "return_routed_experts": False,
    "image_data": [],
    "lora_path": None,
}


class Generate(Call):
    def __init__(self, engine: Engine, body: Fields, incremental: bool) -> None:
        text, ids = body.take("text", str, list), body.take("input_ids", list)
        params, rid = body.take("sampling_params", dict, list, default={}), body.take("rid", str, list)
        self.stream = body.flag("stream")
        body.take("logprob_start_len", int)  # says where logprobs would start, and those are refused
        body.finish(NOT_BUILT)

        prompts = _prompts(text, ids)
        params = params if isinstance(params, list) else [params] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} sampling_params")
        n, *others = {Fields(item, "sampling_params").integer("n", 1, MAX_N, default=1) for item in params}
        if others:
            raise RequestError("n must be the same in all sampling_params")
        self.requests = prepare(engine, prompts, [item | {"n": 1} for item in params], n)
        self._many = n > 1 or is_batch(text or ids)
        if rid is not None:
            self._name(rid)
        self._incremental = incremental
        self._sent = [("", "")] * len(self.requests)

    def whole(self, replies: list[Reply]) -> Any:
        return replies if self._many else replies[0]

    def event(self, index: int, part: Reply) -> str:
        text, ids = to_json(part["text"])[1:-1], ",".join(map(str, part["output_ids"]))
        if not self._incremental:
            # Kept as JSON, because encoding the whole output again at every step would soon be most of the work.
            old_text, old_ids = self._sent[index]
            text, ids = self._sent[index] = old_text + text, f"{old_ids},{ids}" if old_ids and ids else old_ids or ids
        which = f',"index":{index}' if self._many else ""
        return f'{{"text":"{text}","output_ids":[{ids}],"meta_info":{to_json(part["meta_info"])}{which}}}'

    def _name(self, rid: str | list[Any]) -> None:
        given = [rid] if isinstance(rid, str) else rid
        if not all(isinstance(name, str) and 0 < len(name) <= MAX_RID_LENGTH for name in given):
            raise RequestError(f"rid must be a string of 1 to {MAX_RID_LENGTH} characters, or a list of them")
        names = [f"{rid}_{i}" for i in range(len(self.requests))] if isinstance(rid, str) and self._many else given
        if len(names) != len(self.requests):
            raise RequestError(f"rid must have one entry for each of the {len(self.requests)} completions")
        for request, name in zip(self.requests, names, strict=True):
            request.id = name


def _prompts(text: Any, ids: Any) -> list[Any]:
    if (text is None) == (ids is None):
        raise RequestError("give either text or input_ids")
    given = ids if text is None else text
    prompts = given if is_batch(given) else [given]
    if text is None and not all(isinstance(prompt, list) for prompt in prompts):
        raise RequestError("input_ids must be a list of token ids, or a list of such lists")
    if ids is None and not all(isinstance(prompt, str) for prompt in prompts):
        raise RequestError("text must be a string, or a list of one or more strings")
    return prompts
