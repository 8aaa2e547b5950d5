"""The body of `/generate`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specjax.server.body import WithImages
from specjax.server.schemas import MAY_BE_IDS, ChoiceCount, Json, List, Rid, Sampling


class GenerateSampling(Sampling):
    NOT_BUILT: ClassVar = {"stop_regex": []}
    n: ChoiceCount | None = None
    max_new_tokens: int | None = Field(default=128, description="Null: as many as fit")
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    stop_after: str | None = None
    stop_after_opener: str | None = None
    prediction: str | List[int] | None = None
    json_schema: str | Json | None = None
    structural_tag: str | Json | None = None


class GenerateBody(WithImages):
    NOT_BUILT: ClassVar = {"return_routed_experts": False}
    text: str | List[str] | None = None
    input_ids: Annotated[List[int] | List[List[int]] | None, MAY_BE_IDS] = None
    image_data: str | List[str | List[str] | None] | None = Field(
        default=None, description="A URL for each of the prompt's image placeholders, or such an entry for each prompt"
    )
    sampling_params: GenerateSampling | List[GenerateSampling] | None = None
    stream: bool | None = None
    rid: Rid | List[Rid] | None = None
    return_logprob: bool | List[bool] | None = None
    logprob_start_len: int | List[int] | None = None
    top_logprobs_num: int | List[int] | None = None
    token_ids_logprob: List[int] | List[List[int]] | None = None
    return_text_in_logprobs: bool | None = None
    return_hidden_states: bool | Literal["last"] | List[bool | Literal["last"]] | None = None
    priority: int | List[int] | None = None
    cache_salt: str | List[str] | None = None
    lora_path: str | List[str | None] | None = None
    prediction: Annotated[str | List[int] | List[str | List[int]] | None, MAY_BE_IDS] = None

    def urls(self) -> dict[str, str]:
        return named_urls(self.image_data, "image_data")


def named_urls(entry: Any, name: str) -> dict[str, str]:
    if isinstance(entry, list):
        return {key: url for i, item in enumerate(entry) for key, url in named_urls(item, f"{name}[{i}]").items()}
    return {} if entry is None else {name: entry}
