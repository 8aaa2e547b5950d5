"""What the bodies of completions and chat share: OpenAI's fields, with the extras of SGLang and vLLM."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specjax.errors import RequestError
from specjax.server.body import Body
from specjax.server.schemas import ChoiceCount, Count, Generation, Json, Label, List, Rid, StructuredOutputs, TopCount


class StreamOptions(Body):
    NOT_BUILT: ClassVar = {"include_obfuscation": False}
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: List[Json] | None = None
    triggers: List[str] | None = None

    def grammars(self) -> list[tuple[str, Any]]:
        if self.type == "json_object":
            return [("json_schema", {"type": "object"})]
        if self.type == "structural_tag":
            return [("structural_tag", self.given("type", "structures", "triggers"))]
        if self.type == "text":
            return []
        if not self.json_schema:
            raise RequestError("response_format.json_schema is required")
        return [("json_schema", self.json_schema.schema_)]


class ChoicesBody(Generation):
    NOT_BUILT: ClassVar = {"best_of": 1, "use_beam_search": False, "length_penalty": 1, "bad_words": []}
    n: ChoiceCount | None = None
    max_tokens: Count | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None
    prompt_logprobs: TopCount | None = None
    rid: Rid | None = None
    request_id: Rid | None = None
    metadata: Label = None
    return_hidden_states: bool | Literal["last"] | None = None
    return_token_ids: bool | None = None
    return_token_sources: bool | None = None
    return_spec_tokens_details: bool | None = None
    # vLLM's older names for the fields of `structured_outputs`
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[List[str], Field(min_length=1)] | None = None
    guided_grammar: str | None = None

    def sampling_params(self) -> dict[str, Any]:
        params = super().sampling_params() | self.given("n") | {"original_logprobs": True}
        tops = [count for count in (self.top_output_logprobs(), self.prompt_logprobs) if count is not None]
        if tops:
            params |= {"return_logprob": True, "top_logprobs_num": max(tops)}
        if self.prompt_logprobs is not None:
            params["logprob_start_len"] = 0
        if self.return_hidden_states:
            params["return_hidden_states"] = "last"
        return params

    def format_grammars(self) -> list[tuple[str, Any]]:
        guided = StructuredOutputs(
            json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice, grammar=self.guided_grammar
        )
        return guided.grammars() + (self.response_format.grammars() if self.response_format else [])

    def top_output_logprobs(self) -> int | None:
        """How many of the likeliest tokens come with each output token's logprob. None: no logprobs come."""
        raise NotImplementedError
