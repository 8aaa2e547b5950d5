"""What the bodies of several routes share. Null is the same as leaving a field out. `SamplingParams` checks ranges."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, WrapValidator

from specjax.errors import RequestError
from specjax.limits import MAX_CHOICES, MAX_LOGPROBS, MAX_RID_LENGTH
from specjax.sampling.params import GRAMMARS
from specjax.server.body import Body

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # or a million wrong items would make a million errors
Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Rid = Annotated[str, Field(min_length=1, max_length=MAX_RID_LENGTH)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Label = Annotated[Any, Field(description="A label: it is accepted, and changes nothing")]
ModelName = Annotated[str, Field(description="Any name, unless there are adapters: then the model's or an adapter's")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


def _pass_ids(value: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic would copy millions of token ids without once freeing the interpreter."""
    is_batch = isinstance(value, list) and value and isinstance(value[0], list)
    lists = value if is_batch else [value]
    are_ids = all(isinstance(ids, list) and all(type(token) is int for token in ids) for ids in lists)
    return value if are_ids else validate(value)


MAY_BE_IDS = WrapValidator(_pass_ids)  # for a field that takes a list of token ids, or a list of those


class Sampling(Body):
    """The fields that have the names of `SamplingParams` on every route."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Json | None = Field(default=None, description="From token ids to numbers")
    stop: str | List[str] | None = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    priority: int | None = Field(default=None, description="A lower one goes first")
    cache_salt: str | None = None
    lora_path: str | None = Field(default=None, description="The name of a LoRA adapter")
    custom_params: Json | None = Field(default=None, description="Numbers for the engine's named logit processors")


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Label = None
    prompt_cache_breakpoint: Label = None


class StructuredOutputs(Body):
    """vLLM's way to ask for a grammar."""

    json_: str | Json | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[List[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    def grammars(self) -> list[tuple[str, Any]]:
        named = [
            ("json_schema", self.json_),
            ("regex", self.regex),
            ("ebnf", self.grammar),
            ("structural_tag", self.structural_tag),
        ]
        if self.json_object:
            named.append(("json_schema", {"type": "object"}))
        if self.choice:
            named.append(("ebnf", "start: " + " | ".join(json.dumps(text, ensure_ascii=False) for text in self.choice)))
        return [(name, value) for name, value in named if value is not None]


class Prediction(Body):
    type: Literal["content"]
    content: str | List[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class PromptCacheOptions(Body):
    NOT_BUILT: ClassVar = {"prewarm": False}
    mode: Label = None
    ttl: Label = None
    comparison_response_id: Label = None


class Generation(Sampling):
    """What the generating routes under `/v1` take, whatever their protocol."""

    model: ModelName | None = None
    stream: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    min_tokens: Count | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None
    user: Label = None
    service_tier: Label = None
    safety_identifier: Label = None
    session_id: Label = None
    prompt_cache_key: Label = None
    prompt_cache_retention: Label = None
    prompt_cache_options: PromptCacheOptions | None = None
    cache_control: Label = None

    def sampling_params(self) -> dict[str, Any]:
        """What the body asks for, by the names of `SamplingParams`."""
        params = self.given(*Sampling.model_fields)
        if self.seed is not None:
            params["sampling_seed"] = self.seed
        if self.min_tokens is not None:
            params["min_new_tokens"] = self.min_tokens
        if self.include_stop_str_in_output:
            params["no_stop_trim"] = True
        if self.prediction:
            params["prediction"] = self.prediction.text
        grammars = [(name, params[name]) for name in GRAMMARS if name in params]
        grammars += self.format_grammars()
        if self.structured_outputs:
            grammars += self.structured_outputs.grammars()
        if len(grammars) > 1:
            raise RequestError("give only one of a response format, regex, ebnf and the fields of structured_outputs")
        return params | dict(grammars)

    def format_grammars(self) -> list[tuple[str, Any]]:
        """The grammar that the protocol's own field for a format asks for, if any, with its name in `GRAMMARS`."""
        return []


class Function(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Thinking(Body):
    """Anthropic's switch for reasoning, which some clients of the chat route send too."""

    NOT_BUILT: ClassVar = {"clear_thinking": True}
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None
    block_binding: Label = None  # what to do at a wrong signature, but none is checked

    @property
    def is_on(self) -> bool:
        """`between_tools` asks for no reasoning before the reply, which is the only place where these models reason."""
        return self.type in ("enabled", "adaptive")

    @property
    def is_hidden(self) -> bool:
        """Updates and titles would stand in place of the reasoning, and no model here writes any."""
        return self.display not in (None, "summarized")
