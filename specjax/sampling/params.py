"""What a request may ask for."""

import dataclasses
import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

from specjax.errors import RequestError
from specjax.limits import (
    MAX_ARGUMENTS,
    MAX_BIASES,
    MAX_CHOICES,
    MAX_GRAMMAR,
    MAX_LOGPROB_IDS,
    MAX_LOGPROBS,
    MAX_PREDICTION,
    MAX_SALT,
    MAX_STOP_IDS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

GREEDY_BELOW = 1e-5  # a temperature at which float32 logits leave the noise nothing to decide
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int | None = 128  # None: as many as fit
    min_new_tokens: int = 0
    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1  # -1 and 0 are off
    min_p: float = 0.0
    sampling_seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_after: str | None = None  # stop strings count only after this text, such as the end of reasoning
    stop_after_opener: str | None = None  # if given, they wait only in an output that begins with this text
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False  # the model's own end tokens; `stop_token_ids` still count
    no_stop_trim: bool = False  # keep the stop string or token in the text
    skip_special_tokens: bool = True

    priority: int = 0  # a lower value is admitted sooner and preempted later
    cache_salt: str | None = None  # requests share cached pages only under the same salt
    lora_path: str | None = None  # the name of one of the engine's adapters
    prediction: str | tuple[int, ...] | None = None  # what much of the output is expected to be: a source of drafts

    frequency_penalty: float = 0.0  # this and the next count the output
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    custom_params: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # by the processor's name

    json_schema: str | None = None  # this and a structural tag may also be given as a dict
    regex: str | None = None
    ebnf: str | None = None  # GBNF or Lark
    structural_tag: str | None = None
    grammar_after: str | None = None  # the grammar starts once the output holds this text

    return_hidden_states: bool | Literal["last"] = False
    return_logprob: bool = False  # the options below count only with this one
    logprob_start_len: int = -1  # the first prompt token to score; -1 for none
    top_logprobs_num: int = 0
    token_ids_logprob: tuple[int, ...] = ()
    return_text_in_logprobs: bool = False
    original_logprobs: bool | None = None  # None: as the setting return_original_logprob says

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Reads `sampling_params`. Null leaves a field at its default, except that it lifts `max_new_tokens`."""
        if not isinstance(values, Mapping):
            raise RequestError("sampling_params must be an object")
        names = {field.name for field in dataclasses.fields(cls)}
        for key, value in values.items():
            if key == "stop_regex" and value not in (None, "", []):
                raise RequestError("stop_regex is not supported: use stop, or regex")
            if key not in names and key != "stop_regex":
                raise RequestError(f"unknown sampling parameter {key!r}")
        return cls(**{k: v for k, v in values.items() if k in names and (v is not None or k == "max_new_tokens")})

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            if getattr(self, name) is not None or name not in ("max_new_tokens", "sampling_seed"):
                allowed.check(name, getattr(self, name))
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise RequestError(f"min_new_tokens {self.min_new_tokens} is above max_new_tokens {self.max_new_tokens}")
        switches = ["ignore_eos", "no_stop_trim", "skip_special_tokens", "return_logprob", "return_text_in_logprobs"]
        if self.original_logprobs is not None:
            switches.append("original_logprobs")
        for name in switches:
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, got {getattr(self, name)!r}")
        if not isinstance(self.return_hidden_states, bool) and self.return_hidden_states != "last":
            raise RequestError(f'return_hidden_states must be true, false or "last", got {self.return_hidden_states!r}')
        if self.return_hidden_states and self.max_new_tokens == 0:
            raise RequestError("return_hidden_states needs max_new_tokens of at least 1")

        tidied = {
            "stop": _stops(self.stop),
            "stop_token_ids": tuple(token_ids(self.stop_token_ids, "stop_token_ids", most=MAX_STOP_IDS)),
            "token_ids_logprob": tuple(token_ids(self.token_ids_logprob, "token_ids_logprob", most=MAX_LOGPROB_IDS)),
            "prediction": _prediction(self.prediction),
            "logit_bias": _biases(self.logit_bias),
            "custom_params": _arguments(self.custom_params),
            **{name: _grammar(name, getattr(self, name)) for name in GRAMMARS},
        }
        for name, value in tidied.items():
            object.__setattr__(self, name, value)
        given = [name for name in GRAMMARS if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"give only one of {' and '.join(given)}")
        if given and self.ignore_eos:
            raise RequestError(f"ignore_eos cannot go with {given[0]}: a finished grammar allows only an end token")
        for name, longest in _SHORT_TEXTS.items():
            text = getattr(self, name)
            if text is not None and not (isinstance(text, str) and 0 < len(text) <= longest):
                raise RequestError(f"{name} must be text of 1 to {longest} characters")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0

    @property
    def cache_scope(self) -> Hashable:
        """Requests share cached pages only if this is equal."""
        return self.cache_salt, self.lora_path

    @property
    def grammar(self) -> str | None:
        """The name of the field that holds the grammar, if one does."""
        return next((name for name in GRAMMARS if getattr(self, name) is not None), None)


class _Range(NamedTuple):
    kind: type
    low: float
    high: float

    def check(self, name: str, value: Any) -> None:
        is_number = isinstance(value, self.kind) and not isinstance(value, bool)
        if not is_number or not self.low <= value <= self.high:
            what = "an integer" if self.kind is Integral else "a number"
            raise RequestError(f"{name} must be {what} from {self.low} to {self.high}, got {value!r}")


_MAX_INT32 = 2**31 - 1
_SHORT_TEXTS = {
    "grammar_after": MAX_STOP_LENGTH,
    "stop_after": MAX_STOP_LENGTH,
    "stop_after_opener": MAX_STOP_LENGTH,
    "cache_salt": MAX_SALT,
    "lora_path": 4096,
}
_RANGES = {
    "priority": _Range(Integral, -(2**63), 2**63 - 1),
    "max_new_tokens": _Range(Integral, 0, _MAX_INT32),
    "min_new_tokens": _Range(Integral, 0, _MAX_INT32),
    "n": _Range(Integral, 1, MAX_CHOICES),
    "sampling_seed": _Range(Integral, -(2**63), 2**64 - 1),
    "top_k": _Range(Integral, -1, _MAX_INT32),
    "temperature": _Range(Real, 0, 10**6),
    "min_p": _Range(Real, 0, 1),
    "top_p": _Range(Real, 0, 1),
    "frequency_penalty": _Range(Real, -2, 2),
    "presence_penalty": _Range(Real, -2, 2),
    "repetition_penalty": _Range(Real, 0.01, 100),
    "logprob_start_len": _Range(Integral, -1, _MAX_INT32),
    "top_logprobs_num": _Range(Integral, 0, MAX_LOGPROBS),
}


def _stops(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
        raise RequestError("stop must be a non-empty string or a list of them")
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    return tuple(stops)


def _prediction(value: Any) -> str | tuple[int, ...] | None:
    if value is None:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, str | list | tuple) or len(value) > MAX_PREDICTION:
        raise RequestError(f"prediction must be text or a list of token ids, at most {MAX_PREDICTION} long")
    if not isinstance(value, str):
        return tuple(token_ids(value, "prediction"))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"prediction is not valid Unicode: {error}") from error
    return value


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASES:
        raise RequestError(f"logit_bias must map at most {MAX_BIASES} token ids to numbers")
    for bias in value.values():
        _Range(Real, -100, 100).check("a value of logit_bias", bias)
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 11 else key for key in value]
    return dict(zip(token_ids(keys, "logit_bias"), map(float, value.values()), strict=True))


def _arguments(value: Any) -> dict[str, tuple[float, ...]]:
    if not isinstance(value, Mapping):
        raise RequestError("custom_params must map names of logits processors to numbers")
    lists = {name: given if isinstance(given, list | tuple) else [given] for name, given in value.items()}
    for name, arguments in lists.items():
        if len(arguments) > MAX_ARGUMENTS:
            raise RequestError(f"custom_params takes at most {MAX_ARGUMENTS} numbers for {name!r}")
        for argument in arguments:
            _Range(Real, -1e38, 1e38).check(f"custom_params {name!r}", argument)
    return {name: tuple(map(float, arguments)) for name, arguments in lists.items()}


def _grammar(name: str, value: Any) -> str | None:
    if value is None:
        return None
    try:
        if isinstance(value, Mapping) and name in ("json_schema", "structural_tag"):
            value = json.dumps(dict(value), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        size = len(value.encode()) if isinstance(value, str) else None
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is invalid: {error}") from error
    if size is None or size > MAX_GRAMMAR:
        raise RequestError(f"{name} must be text of at most {MAX_GRAMMAR} bytes")
    return value


def token_ids(values: Any, name: str, vocab_size: int = 2**31, *, most: int | None = None) -> list[int]:
    """A checked list of ids, from a list, a tuple or an array."""
    ids = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(ids, list | tuple):
        raise RequestError(f"{name} must be a list of token ids")
    if most is not None and len(ids) > most:
        raise RequestError(f"{name} takes at most {most} ids")
    if all(type(token) is int and 0 <= token < vocab_size for token in ids):  # as is usual, and ten times as quick
        return list(ids)
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < vocab_size:
            raise RequestError(f"{name} holds {token!r}, which is no token id from 0 to {vocab_size - 1}")
    return [int(token) for token in ids]
